"""The parts of a k-means step for sparse rows, whose origin is always zero."""

from __future__ import annotations

import numpy as np
import scipy.sparse

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._rows import Rows, squared_norms


def scores(rows: Rows, centres: Array) -> Array:
    """Return each row's squared distance to each centre, minus the row's squared norm."""
    table = rows.centred_at(None).matmul(rows.xp.ascontiguousarray(-2 * centres.T))
    table += squared_norms(rows.xp, centres)
    return table


def row_sums(rows: Rows, values: Array) -> Array:
    """Sum, for each row, host values that correspond to its stored entries."""
    data = rows.data
    return scipy.sparse.csr_array((values, data.indices, data.indptr), data.shape).sum(axis=1)


def squared_distances(rows: Rows, centres: Array, labels: Array) -> Array:
    data, centres, labels = rows.data, to_host(centres).astype(np.float64), to_host(labels)
    facing = centres[np.repeat(labels, np.diff(data.indptr)), data.indices]
    # A centre's entries that face zeros count in full. Where there are none, that is exactly 0.
    rest = np.maximum(squared_norms(np, centres)[labels] - row_sums(rows, facing**2), 0)
    rest *= row_sums(rows, facing != 0) < np.count_nonzero(centres, axis=1)[labels]
    return rows.xp.asarray((row_sums(rows, (data.data - facing) ** 2) + rest).astype(rows.dtype))


def sum_by_label(rows: Rows, labels: Array, weights: Array | None, count: int) -> Array:
    labels = to_host(labels)
    factors = np.ones(len(rows)) if weights is None else to_host(weights)
    members = scipy.sparse.csr_array((factors, (labels, np.arange(len(rows)))), (count, len(rows)))
    sums = (members @ rows.data).toarray()
    return rows.xp.asarray(np.column_stack([sums, np.bincount(labels, factors, count)]))
