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
    for batch in rows.batches():
        sums[:-1] += local.weighted_sum(rows.data[batch], batch)
    sums = to_host(world.allreduce(sums))
    weight, first_mean = float(sums[-1]), sums[:-1] / sums[-1]

    centred, sums = rows.centred_at(first_mean), xp.zeros((2, rows.width))
    for batch in rows.batches():
        block = centred.block(batch)
        sums[0] += local.weighted_sum(block, batch)
        sums[1] += local.weighted_sum(xp.square(block, out=block), batch)
    correction, squares = to_host(world.allreduce(sums)) / weight
    if not np.isfinite(squares).all():
        raise ValueError("the data's values are too large: their squares overflow float64")
    return Moments(weight, first_mean + correction, np.maximum(squares - correction**2, 0))


def _sparse_moments(local: LocalMatrix, rows: Rows) -> Moments:
    """Return unweighted moments. No estimator takes both sparse data and weights."""
    columns, values = rows.data.indices, rows.data.data

    def column_sums(terms: Array) -> Array:
        sums = np.bincount(columns, terms, rows.width).astype(np.float64)
        return local.handle.world.allreduce(sums)

    mean = column_sums(values) / local.total
    zeros = local.total - column_sums(None)
    squares = column_sums((values - mean[columns]) ** 2) + zeros * mean**2
    return Moments(local.total, mean, squares / local.total)
