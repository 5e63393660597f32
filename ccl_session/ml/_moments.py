"""Means and variances of columns over all ranks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._rows import Rows
from ccl_session.ml._share import Share


class Moments(NamedTuple):
    """Float64 host values, the same on every rank."""

    weight: float
    mean: Array
    variance: Array


def moments(share: Share, rows: Rows | None = None) -> Moments:
    """Weighted moments of the share's rows, or of other ``rows`` that go with them.

    The second pass measures from the first one's mean and corrects it. So an offset costs no
    accuracy, and a constant column has exactly its value as its mean.
    """
    rows = share.rows if rows is None else rows
    xp, world = rows.xp, share.handle.world
    if rows.is_sparse:
        return _sparse_moments(share, rows)

    sums = xp.zeros(rows.width + 1)
    sums[-1] = len(rows) if share.weights is None else share.weights.sum()
    for span in rows.spans():
        sums[:-1] += share.weighted_sum(rows.data[span], span)
    sums = to_host(world.allreduce(sums))
    weight, rough = float(sums[-1]), sums[:-1] / sums[-1]

    centred, sums = rows.about(rough), xp.zeros((2, rows.width))
    for span in rows.spans():
        block = centred.block(span)
        sums[0] += share.weighted_sum(block, span)
        sums[1] += share.weighted_sum(xp.square(block, out=block), span)
    correction, squares = to_host(world.allreduce(sums)) / weight
    if not np.isfinite(squares).all():
        raise ValueError("the data's values are too large: their squares overflow float64")
    return Moments(weight, rough + correction, np.maximum(squares - correction**2, 0))


def _sparse_moments(share: Share, rows: Rows) -> Moments:
    """No estimator takes both sparse data and weights."""
    columns, values = rows.data.indices, rows.data.data

    def column_sums(terms: Array) -> Array:
        sums = np.bincount(columns, terms, rows.width).astype(np.float64)
        return share.handle.world.allreduce(sums)

    mean = column_sums(values) / share.total
    zeros = share.total - column_sums(None)
    squares = column_sums((values - mean[columns]) ** 2) + zeros * mean**2
    return Moments(share.total, mean, squares / share.total)
