"""Singular value decompositions of a matrix whose rows are spread over the ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ccl_session import Handle
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cholesky import r_from_gram
from ccl_session.ml._gram import WeightedRows
from ccl_session.ml._params import draw_seed
from ccl_session.ml._rows import Rows

METHODS = "auto", "full", "randomized"
# The exact method makes a dense factor of min(rows, columns) x columns. Beyond these sizes, a few
# components are found by the randomized method.
EXACT_COLUMNS, EXACT_ROWS, EXACT_ELEMENTS = 1000, 500, 1 << 24
POWER_ITERATIONS, OVERSAMPLES = 7, 10
# Blocks of a QR are this many times taller than wide, so stacking R on each one costs little.
QR_ASPECT = 4


class Factorizable(Protocol):
    """What a QR needs of a rank's rows, as in ``WeightedRows``. All ranks make the same calls."""

    @property
    def width(self) -> int: ...
    def dense_blocks(self, min_rows: int) -> Iterator[Array]: ...
    def gram(self) -> Array: ...


class RowAccess(Factorizable, Protocol):
    """What the SVD needs of rows that are not ``Rows``."""

    @property
    def xp(self) -> Any: ...
    def matmul(self, right: Array) -> Array: ...
    def transposed_matmul(self, right: Array) -> Array: ...


class RandomizedParams(NamedTuple):
    """The parameters of a randomized SVD."""

    steps: int
    seed: int


def choose_solver(
    method: str, shape: tuple[int, int], count: int, steps: int, random_state: Any
) -> RandomizedParams | None:
    """Return the parameters of the randomized solver, or None to use the exact one."""
    length, width = shape
    large = width > EXACT_COLUMNS and (length > EXACT_ROWS or length * width > EXACT_ELEMENTS)
    if method == "randomized" or (method == "auto" and large and count < 0.8 * min(shape)):
        return RandomizedParams(steps, draw_seed(random_state))
    return None


def tsqr(handle: Handle, rows: Factorizable) -> Array:
    """Reduce all ranks' rows by tall-skinny QR, to no more rows than columns, on the host.

    The result has the same Gram matrix as the rows, but unlike that matrix it doesn't square the
    condition number. Factors are combined along grid rows and then along grid columns, so no rank
    holds more than those of one row or column.
    """
    xp, width = handle.xp, rows.width

    def reduced(matrix: Array) -> Array:
        return xp.linalg.qr(matrix, mode="r") if len(matrix) > width else matrix

    factor = xp.empty((0, width))
    for block in rows.dense_blocks(QR_ASPECT * width):
        factor = reduced(xp.concatenate([factor, block]))
    for comm in (handle.row, handle.col):
        factor = reduced(comm.allgatherv(factor))
    return to_host(factor)


def gram_matrix(handle: Handle, rows: Factorizable) -> Array:
    """Return the Gram matrix of all ranks' rows, on the host."""
    gram = rows.gram()
    return to_host(handle.world.allreduce(gram, out=gram))


def r_factor(handle: Handle, rows: Factorizable, length: int) -> Array:
    """Return on rank 0 what ``tsqr`` does, by the much faster Cholesky QR if that is accurate.

    ``length`` is the number of all ranks' rows.
    """
    if length > rows.width:
        with np.errstate(over="ignore", invalid="ignore"):
            gram = gram_matrix(handle, rows)
        factor = r_from_gram(gram) if handle.rank == 0 else None
        if handle.world.allreduce(int(factor is not None)):
            return factor
    return tsqr(handle, rows)


def decompose(
    handle: Handle,
    rows: Rows | RowAccess,
    length: int,
    count: int,
    randomized: RandomizedParams | None,
) -> tuple[Array, Array]:
    """Return singular values and the first ``count`` right vectors, equal on all ranks.

    ``length`` is the number of all ranks' rows. Both results are host arrays. The exact method
    gives all values, and the randomized one ``count``.
    """
    basis = None
    if randomized is not None:
        basis = _leading_subspace(handle, rows, count, randomized)
        rows = Rows(rows.matmul(basis), rows.xp, np.dtype(np.float64))
    factor = r_factor(handle, WeightedRows(rows) if isinstance(rows, Rows) else rows, length)

    result = None
    if handle.rank == 0:
        # Unlike SciPy's, NumPy's SVD releases the GIL.
        _, values, vectors = np.linalg.svd(factor, full_matrices=False)
        values = np.pad(values, (0, max(count - len(values), 0)))
        if basis is not None:
            values, vectors = values[:count], vectors[:count] @ to_host(basis).T
        result = values, _make_deterministic(values[:count], vectors[:count])
    values, vectors = handle.world.broadcast_object(result)
    return values, vectors


def _leading_subspace(
    handle: Handle, rows: Rows | RowAccess, count: int, randomized: RandomizedParams
) -> Array:
    """Run subspace iteration from a random start (Halko, Martinsson and Tropp, 2011)."""
    xp, shape = rows.xp, (rows.width, min(count + OVERSAMPLES, rows.width))
    basis = xp.asarray(np.random.default_rng(randomized.seed).standard_normal(shape))
    for _ in range(randomized.steps + 1):
        basis, _ = xp.linalg.qr(handle.world.allreduce(rows.transposed_matmul(rows.matmul(basis))))
    return basis


def _make_deterministic(values: Array, vectors: Array) -> Array:
    """Fix the signs and the null-space basis, which would otherwise depend on rounding."""
    count, width = len(values), vectors.shape[1]
    rank = int((values > values[0] * np.finfo(np.float64).eps * max(width, 256)).sum())
    if rank < count:
        # Any basis of the null space would do, so derive one from fixed vectors.
        fixed = np.random.default_rng(0).standard_normal((count - rank, width))
        completed, _ = np.linalg.qr(np.concatenate([vectors[:rank], fixed]).T)
        vectors = np.concatenate([vectors[:rank], completed.T[rank:]])
    # The largest entry is positive, as in scikit-learn. Of entries that tie, the first counts.
    sizes = np.abs(vectors)
    leading = (sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-6)).argmax(axis=1)
    return vectors * np.sign(vectors[np.arange(count), leading])[:, None]
