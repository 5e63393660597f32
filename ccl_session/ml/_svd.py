"""Singular value decompositions of a matrix whose rows are spread over the ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ccl_session import Handle
from ccl_session.ml._rows import Array, Rows, to_host

# Beyond this many rows and columns, a few components are found by sampling.
EXACT_LIMIT = 1000
# Blocks of a QR are this many times taller than wide, so that carrying R along costs little.
QR_ASPECT = 4


class Sampling(NamedTuple):
    """The settings of a randomized SVD."""

    steps: int
    oversamples: int
    seed: int


def prefers_sampling(shape: tuple[int, int], count: int) -> bool:
    return shape[1] > EXACT_LIMIT and count < 0.8 * min(shape) and shape[0] > EXACT_LIMIT // 2


def triangular_factor(handle: Handle, blocks: Iterable[Array], width: int) -> Array:
    """R of the QR decomposition of all ranks' float64 blocks (TSQR), on the host.

    Unlike the Gram matrix, it doesn't square the condition number. The ranks' factors meet along
    the grid's rows and then its columns, so no rank holds more than a grid line's.
    """
    xp = handle.xp

    def reduced(matrix: Array) -> Array:
        return xp.linalg.qr(matrix, mode="r") if len(matrix) > width else matrix

    factor = xp.empty((0, width))
    for block in blocks:
        factor = reduced(xp.concatenate([factor, block]))
    for line in (handle.row, handle.col):
        factor = reduced(line.allgatherv(factor))
    return to_host(factor)


def _factor_of(handle: Handle, rows: Rows) -> Array:
    blocks = (rows.block(span) for span in rows.spans(least=QR_ASPECT * rows.width))
    return triangular_factor(handle, blocks, rows.width)


def decompose(
    handle: Handle, rows: Rows, count: int, sampling: Sampling | None
) -> tuple[Array, Array]:
    """Singular values and the first ``count`` right vectors, as the same host arrays on all ranks.

    The exact method gives all values, and the randomized one ``count``.
    """
    basis = None
    if sampling is None:
        factor = _factor_of(handle, rows)
    else:
        basis = _leading_subspace(handle, rows, count, sampling)
        factor = _factor_of(handle, Rows(rows.times(basis), rows.xp, np.dtype(np.float64)))

    result = None
    if handle.rank == 0:
        _, values, vectors = scipy.linalg.svd(factor, full_matrices=False)
        values = np.pad(values, (0, max(count - len(values), 0)))
        if basis is not None:
            values, vectors = values[:count], vectors[:count] @ to_host(basis).T
        result = values, _canonical(values[:count], vectors[:count])
    values, vectors = handle.world.broadcast_object(result)
    return values, vectors


def _leading_subspace(handle: Handle, rows: Rows, count: int, sampling: Sampling) -> Array:
    """Subspace iteration from a random start (Halko, Martinsson and Tropp, 2011)."""
    xp, shape = rows.xp, (rows.width, min(count + sampling.oversamples, rows.width))
    basis = xp.asarray(np.random.default_rng(sampling.seed).standard_normal(shape))
    for _ in range(sampling.steps + 1):
        basis, _ = xp.linalg.qr(handle.world.allreduce(rows.transposed_times(rows.times(basis))))
    return basis


def _canonical(values: Array, vectors: Array) -> Array:
    """Takes from rounding the choices that it would make differently for each number of ranks."""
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
