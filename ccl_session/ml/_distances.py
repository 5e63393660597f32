"""Distance metrics, each with a fast approximate form for all pairs and an exact form."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import manhattan_distances

from ccl_session._common.arrays import Array
from ccl_session.ml._params import check_choice
from ccl_session.ml._rows import column_sums, squared_norms

EPSILON = float(np.finfo(np.float64).eps)
# The numbers of queries and of points in one table of distances on a GPU.
DEVICE_TILE = 1024, 16384
# With more columns, a k-d tree visits most of its points.
TREE_COLUMNS = 10


class Metric(abc.ABC):
    """Distances from prepared queries to a block of float64 points."""

    #: The norm of the differences between prepared rows that orders them as this metric does.
    minkowski_p = 2

    def __init__(self, xp: Any, points: Array) -> None:
        self.xp, self.points = xp, self.prepare(xp, points)

    @staticmethod
    def prepare(xp: Any, rows: Array) -> Array:
        return rows

    @staticmethod
    def finish(xp: Any, distances: Array) -> Array:
        """Convert the values that the search compares, such as squares, to true distances."""
        return distances

    @staticmethod
    def limit(radius: float) -> float:
        """Undo ``finish``."""
        return radius

    def row_size(self, queries: Array) -> int:
        """Return the number of values in a row of differences."""
        return int(queries.shape[1])

    @abc.abstractmethod
    def approximate(self, queries: Array) -> tuple[Array, Array]:
        """Return the distance from each query to each point, and each query's error bound."""

    @abc.abstractmethod
    def exact(self, differences: Array) -> Array:
        """Return the distance for each row of differences."""


class Euclidean(Metric):
    def __init__(self, xp: Any, points: Array) -> None:
        super().__init__(xp, points)
        self._origin = column_sums(xp, self.points) / len(self.points)
        centred = self.points - self._origin
        norms = squared_norms(xp, centred)[:, None]
        self._largest_norm = norms.max()
        self._factor = xp.concatenate([-2 * centred, xp.ones_like(norms), norms], axis=1).T

    @staticmethod
    def finish(xp: Any, distances: Array) -> Array:
        return xp.sqrt(distances)

    @staticmethod
    def limit(radius: float) -> float:
        return radius * radius

    def approximate(self, queries: Array) -> tuple[Array, Array]:
        xp, centred = self.xp, queries - self._origin
        norms = squared_norms(xp, centred)[:, None]
        extended = xp.concatenate([centred, norms, xp.ones_like(norms)], axis=1)
        table = extended @ self._factor
        return table, 4 * EPSILON * len(self._factor) * (norms[:, 0] + self._largest_norm)

    def exact(self, differences: Array) -> Array:
        return squared_norms(self.xp, differences)


class Cosine(Euclidean):
    """The cosine distance, computed as half the squared distance between unit vectors."""

    @staticmethod
    def prepare(xp: Any, rows: Array) -> Array:
        # A zero row becomes a unit vector on an extra axis, at distance 1 from all other rows.
        norms = xp.sqrt(squared_norms(xp, rows))[:, None]
        zero = (norms == 0).astype(np.float64)
        return xp.concatenate([rows / (norms + zero), zero], axis=1)

    @staticmethod
    def finish(xp: Any, distances: Array) -> Array:
        return distances / 2

    @staticmethod
    def limit(radius: float) -> float:
        return 2 * radius


class Manhattan(Metric):
    minkowski_p = 1

    def approximate(self, queries: Array) -> tuple[Array, Array]:
        if self.xp is np:
            table = cdist(queries, self.points, "cityblock")
        else:
            table = self.xp.zeros((len(queries), len(self.points)))
            for column in range(queries.shape[1]):
                table += abs(queries[:, column, None] - self.points[:, column])
        return table, 2 * EPSILON * queries.shape[1] * table.max(axis=1)

    def exact(self, differences: Array) -> Array:
        return abs(differences).sum(axis=1)


class _Sparse(Metric):
    """A metric for CSR queries and points, on the host."""

    def row_size(self, queries: Array) -> int:
        return 1 + sum(int(np.diff(each.indptr).max()) for each in (queries, self.points))


class SparseEuclidean(_Sparse):
    finish, limit = staticmethod(Euclidean.finish), staticmethod(Euclidean.limit)

    def __init__(self, xp: Any, points: Array) -> None:
        super().__init__(xp, points)
        self._norms, self._factor = self.exact(self.points), (-2 * self.points).T.tocsr()

    def approximate(self, queries: Array) -> tuple[Array, Array]:
        norms = self.exact(queries)
        table = (queries @ self._factor).toarray() + self._norms
        table += norms[:, None]
        return table, 4 * EPSILON * (self.row_size(queries) + 2) * (norms + self._norms.max())

    def exact(self, differences: Array) -> Array:
        return differences.power(2).sum(axis=1)


class SparseCosine(SparseEuclidean):
    finish, limit = staticmethod(Cosine.finish), staticmethod(Cosine.limit)

    @staticmethod
    def prepare(xp: Any, rows: Array) -> Array:
        norms = np.sqrt(rows.power(2).sum(axis=1))
        zero, unit = (norms == 0).astype(np.float64), rows.copy()
        unit.data /= np.repeat(norms + zero, np.diff(rows.indptr))
        return scipy.sparse.hstack([unit, scipy.sparse.csr_array(zero[:, None])], format="csr")


class SparseManhattan(_Sparse):
    def approximate(self, queries: Array) -> tuple[Array, Array]:
        table = manhattan_distances(*map(_with_32_bit_indices, (queries, self.points)))
        return table, 2 * EPSILON * self.row_size(queries) * table.max(axis=1)

    def exact(self, differences: Array) -> Array:
        return abs(differences).sum(axis=1)


def _with_32_bit_indices(rows: Any) -> Any:
    parts = rows.data, rows.indices.astype(np.int32), rows.indptr.astype(np.int32)
    return scipy.sparse.csr_array(parts, rows.shape)


METRICS: dict[str, type[Metric]] = {
    "euclidean": Euclidean,
    "cosine": Cosine,
    "manhattan": Manhattan,
}
_SPARSE_METRICS: dict[str, type[Metric]] = {
    "euclidean": SparseEuclidean,
    "cosine": SparseCosine,
    "manhattan": SparseManhattan,
}
_SYNONYMS = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}


def metric_for(name: str, is_sparse: bool) -> type[Metric]:
    return (_SPARSE_METRICS if is_sparse else METRICS)[name]


def choose_metric(metric: Any, p: Any = None, metric_params: Any = None) -> str:
    """Return the key of ``METRICS`` that scikit-learn's parameters describe."""
    check_choice("metric", metric, *METRICS, "minkowski", *_SYNONYMS)
    if metric_params:
        raise ValueError(f"metric_params must be None, got {metric_params!r}")
    if metric != "minkowski":
        return str(_SYNONYMS.get(metric, metric))
    if p not in (None, 1, 2):
        raise ValueError(f"p must be 1 or 2 for metric='minkowski', got {p!r}")
    return "manhattan" if p == 1 else "euclidean"
