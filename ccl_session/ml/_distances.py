"""Distance metrics, each with a fast approximate form for all pairs and an exact form."""

from __future__ import annotations

import abc
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from ccl_session._common.arrays import Array
from ccl_session.ml._rows import squared_norms

EPSILON = float(np.finfo(np.float64).eps)


class Metric(abc.ABC):
    """Distances from prepared queries to a block of float64 points."""

    def __init__(self, xp: Any, points: Array) -> None:
        self.xp, self.points = xp, self.prepare(xp, points)

    @staticmethod
    def prepare(xp: Any, rows: Array) -> Array:
        return rows

    @staticmethod
    def finish(xp: Any, distances: Array) -> Array:
        """Convert the values that the search compares, such as squares, to true distances."""
        return distances

    @abc.abstractmethod
    def approximate(self, queries: Array) -> tuple[Array, Array]:
        """Return the distance from each query to each point, and each query's error bound."""

    @abc.abstractmethod
    def exact(self, differences: Array) -> Array:
        """Return the distance for each row of differences."""


class Euclidean(Metric):
    def __init__(self, xp: Any, points: Array) -> None:
        super().__init__(xp, points)
        self._origin = self.points.mean(axis=0)
        centred = self.points - self._origin
        norms = squared_norms(xp, centred)[:, None]
        self._largest_norm = norms.max()
        self._factor = xp.concatenate([-2 * centred, xp.ones_like(norms), norms], axis=1).T

    @staticmethod
    def finish(xp: Any, distances: Array) -> Array:
        return xp.sqrt(distances)

    def approximate(self, queries: Array) -> tuple[Array, Array]:
        xp, centred = self.xp, queries - self._origin
        norms = squared_norms(xp, centred)[:, None]
        table = xp.concatenate([centred, norms, xp.ones_like(norms)], axis=1) @ self._factor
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


class Manhattan(Metric):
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


METRICS: dict[str, type[Metric]] = {
    "euclidean": Euclidean,
    "cosine": Cosine,
    "manhattan": Manhattan,
}
