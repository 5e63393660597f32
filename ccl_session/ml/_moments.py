"""Means and variances of columns over all ranks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ccl_session._common.arrays import Array, ceil_div, to_host
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._rows import Rows

_SAMPLE_ROWS = 31
# Centring on a point that is within this many variances of the mean costs less than a digit.
_NEAR = 8


class Moments(NamedTuple):
    """Float64 host values, the same on every rank."""

    weight: float
    mean: Array
    variance: Array


def moments(local: LocalMatrix, rows: Rows | None = None) -> Moments:
    """Return the weighted moments of ``local.rows``, or of other ``rows`` aligned with them.

    One pass is enough if it is centred near the mean, so it starts from a sample's median. If that
    proves too far away, the rows are centred on their mean. So a large offset costs no accuracy,
    and the mean of a constant column is exact.
    """
    rows, world = local.rows if rows is None else rows, local.handle.world
    if rows.is_sparse:
        return _sparse_moments(local, rows)
    weights = local.weights
    weight = float(local.total) if weights is None else world.allreduce(float(weights.sum()))

    def around(origin: Array) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            sums = to_host(rows.centred_at(origin).power_sums(weights))
            return world.allreduce(sums) / weight

    origin = world.allreduce(_local_median(rows), "max")
    correction, squares = around(origin)
    is_near = abs(correction) <= np.sqrt(squares * (_NEAR / (_NEAR + 1)))
    if not (is_near & np.isfinite(squares)).all():
        origin = around(np.zeros(rows.width))[0]
        correction, squares = around(origin)
    return _corrected(weight, origin, correction, squares)


def _local_median(rows: Rows) -> Array:
    """Return a value of each column that is likely to be central, or -inf if there are no rows."""
    if not len(rows):
        return np.full(rows.width, -np.inf)
    sample = rows.take(np.arange(0, len(rows), ceil_div(len(rows), _SAMPLE_ROWS)))
    return np.sort(sample, axis=0)[len(sample) // 2]


def _sparse_moments(local: LocalMatrix, rows: Rows) -> Moments:
    """Find the mean and then centre the stored values on it. Zeros count by their weight."""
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
