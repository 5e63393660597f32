"""Means and variances of columns over all ranks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._rows import Rows


class Moments(NamedTuple):
    """Float64 host values, the same on every rank."""

    weight: float
    mean: Array
    variance: Array


def moments(local: LocalMatrix, rows: Rows | None = None) -> Moments:
    """Return the weighted moments of ``local.rows``, or of other ``rows`` aligned with them.

    The second pass is centred on the first pass's mean, and corrects it. So a large offset costs no
    accuracy, and the mean of a constant column is exact.
    """
    rows = local.rows if rows is None else rows
    xp, world = rows.xp, local.handle.world
    if rows.is_sparse:
        return _sparse_moments(local, rows)

    sums = xp.zeros(rows.width + 1)
    sums[-1] = len(rows) if local.weights is None else local.weights.sum()
    for batch, block in rows.blocks():
        sums[:-1] += local.weighted_sum(block, batch)
    sums = to_host(world.allreduce(sums))
    weight, first_mean = float(sums[-1]), sums[:-1] / sums[-1]

    centred, sums = rows.centred_at(first_mean), xp.zeros((2, rows.width))
    for batch, block in centred.blocks():
        sums[0] += local.weighted_sum(block, batch)
        sums[1] += local.weighted_sum(xp.square(block, out=block), batch)
    correction, squares = to_host(world.allreduce(sums)) / weight
    return _corrected(weight, first_mean, correction, squares)


def _sparse_moments(local: LocalMatrix, rows: Rows) -> Moments:
    """Make the same two passes over the stored values, and count the zeros by their weight."""
    world, data = local.handle.world, rows.data
    weights = np.ones(len(rows)) if local.weights is None else to_host(local.weights)
    weight = world.allreduce(float(weights.sum()))
    factors = np.repeat(weights, np.diff(data.indptr))

    def column_sums(terms: Array) -> Array:
        return world.allreduce(np.bincount(data.indices, terms, rows.width).astype(np.float64))

    first_mean = column_sums(factors * data.data) / weight
    has_zeros = column_sums(factors > 0) < world.allreduce(int(np.count_nonzero(weights)))
    zeros = np.maximum(weight - column_sums(factors), 0) * has_zeros
    centred = data.data - first_mean[data.indices]
    correction = (column_sums(factors * centred) - zeros * first_mean) / weight
    squares = (column_sums(factors * centred**2) + zeros * first_mean**2) / weight
    return _corrected(weight, first_mean, correction, squares)


def _corrected(weight: float, first_mean: Array, correction: Array, squares: Array) -> Moments:
    if not np.isfinite(squares).all():
        raise ValueError("the data's values are too large: their squares overflow float64")
    return Moments(weight, first_mean + correction, np.maximum(squares - correction**2, 0))
