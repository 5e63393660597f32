"""Sparse products, and the rest of a PageRank step."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels.arrays import scatter_sum
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.plain.pieces import PIECE


def product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    """Plan ``x -> block @ x``. A call may overwrite the last one's result."""
    majors = block.majors()

    def multiply(x: Array) -> Array:
        result = block.xp.zeros(block.height)
        for start in range(0, len(majors), PIECE):
            piece = slice(start, start + PIECE)
            terms = x[block.indices[piece]].astype("float64", copy=False)
            if block.weights is not None:
                terms *= block.weights[piece]
            block.xp.add.at(result, majors[piece], terms)
        return result.astype(dtype, copy=False)

    return multiply


def column_sums(block: CsrBlock) -> Array:
    """Return the float64 sum of each column's weights, or its number of edges."""
    return scatter_sum(block.indices, block.weights, block.width)


def min_plus(block: CsrBlock, x: Array) -> Array:
    """Return the least ``x[row] + weight`` in each column of a weighted block, on the host.

    ``x`` has a row of float64 for each row of the block, and the result one for each column.
    """
    result, majors = np.full((block.width, x.shape[1]), np.inf), block.majors()
    for lane in range(x.shape[1]):
        np.minimum.at(result[:, lane], block.indices, x[majors, lane] + block.weights)
    return result


def reciprocals(values: Array, dtype: str) -> Array:
    """Return ``1 / values``, with 0 for 0."""
    return ((values != 0) / (values + (values == 0))).astype(dtype, copy=False)


def pagerank_update(
    alpha: float, restart: Array, fraction: Array, scores: Array, contributions: Array
) -> Callable[[Array, Array], Array]:
    """Return a function that finishes a step, by updating ``scores`` and ``contributions``.

    The function takes the product and the last step's totals. It returns this rank's part of the
    totals: the L1 change, and the score of the dangling vertices.
    """
    xp = get_array_module(scores)
    dangling = xp.flatnonzero(fraction == 0)

    def update(received: Array, last_totals: Array) -> Array:
        restarting = (alpha * last_totals[1] + (1 - alpha)).astype(scores.dtype)
        new = restart * restarting
        new += xp.multiply(received, alpha, out=contributions)
        change = xp.abs(xp.subtract(new, scores, out=contributions), out=contributions).sum(
            dtype="float64"
        )
        scores[:] = new
        xp.multiply(new, fraction, out=contributions)
        return xp.stack([change, new[dangling].sum(dtype="float64")])

    return update
