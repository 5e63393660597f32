"""The update half of a k-means step: each centre's weighted sum of ``[x - origin, 1]``."""

from __future__ import annotations

import numpy as np
import scipy.sparse

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cuda import kmeans as kernels
from ccl_session.ml._kmeans import sparse
from ccl_session.ml._kmeans.assign import has_kmeans_kernels
from ccl_session.ml._rows import HOST_BLOCK, Rows, batches, squared_norms


def sum_by_label(rows: Rows, labels: Array, weights: Array | None, count: int) -> Array:
    """Return a row of sums for each of ``count`` labels, by array operations."""
    if rows.is_sparse:
        return sparse.sum_by_label(rows, labels, weights, count)
    xp, sums = rows.xp, rows.xp.zeros((count, rows.width + 1))
    for batch in rows.batches(1 if xp is np else count, min_rows=count if xp is np else 1):
        factors = xp.ones(batch.stop - batch.start) if weights is None else weights[batch]
        if xp is np:
            _add(sums, rows.block(batch), labels[batch, None], factors[:, None])
        else:
            # A dense product, because atomic sums would differ from run to run.
            members = (labels[batch] == xp.arange(count)[:, None]) * factors
            sums[:, :-1] += members @ rows.block(batch)
            sums[:, -1] += members.sum(axis=1)
    return sums


def _add(sums: Array, block: Array, labels: Array, factors: Array) -> None:
    """Add ``factors[i, j] * block[i]`` to the sum for ``labels[i, j]``, on the host."""
    pointers = np.arange(0, labels.size + 1, labels.shape[1], dtype=np.int32)
    entries = factors.ravel(), labels.ravel(), pointers
    sums[:, :-1] += scipy.sparse.csc_array(entries, shape=(len(sums), len(block))) @ block
    sums[:, -1] += np.bincount(labels.ravel(), factors.ravel(), len(sums))


class RunningSums:
    """A rank's sums for each centre. A step reads only the rows whose label has changed.

    Weighted fits sum all rows again, since weights would not cancel exactly in a cluster that has
    become empty. So do sparse rows, and a GPU's array operations, for which counting the changed
    rows would synchronise with the host.
    """

    def __init__(self, rows: Rows, weights: Array | None, count: int) -> None:
        self._rows, self._weights, self._count = rows, weights, count
        self._labels: Array = None
        self._totals: Array = None

    def update(self, labels: Array) -> Array:
        """Return the flattened sums, followed by the number of labels that have changed."""
        rows, previous, self._labels = self._rows, self._labels, labels
        before = self._totals if self._weights is None else None
        if has_kmeans_kernels(rows):
            self._totals = kernels.sum_by_label(
                rows.data, rows.origin, self._weights, labels, self._count, previous, before
            )
            return self._totals
        xp, changed = rows.xp, labels != (-1 if previous is None else previous)
        adjustable = xp is np and before is not None and not rows.is_sparse
        if adjustable and len(moved := np.flatnonzero(changed)) < len(rows) // 2:
            sums = self._totals[:-1].reshape(self._count, -1)
            for batch in batches(len(moved), max(HOST_BLOCK // rows.width, self._count)):
                chosen = moved[batch]
                ends = np.column_stack([labels[chosen], previous[chosen]])
                _add(sums, rows.block(chosen), ends, np.tile([1.0, -1.0], (len(ends), 1)))
        else:
            self._totals = xp.empty(self._count * (rows.width + 1) + 1)
            self._totals[:-1] = sum_by_label(rows, labels, self._weights, self._count).ravel()
        self._totals[-1] = xp.count_nonzero(changed)
        return self._totals


def move_centres(rows: Rows, totals: Array, centres: Array) -> tuple[Array, float | None, bool]:
    """Return the means, their total squared shift, and whether any label has changed.

    ``totals`` is the sum of all ranks' ``RunningSums``. If a cluster is empty, the shift is None.
    """
    xp = rows.xp
    # Whichever rows they have, ranks must round alike, so that they stop at the same step.
    if cuda.kernels_available(xp):
        moved, status = kernels.move_centres(rows.dtype, totals, centres)
    else:
        sums = totals[:-1].reshape(len(centres), -1)
        is_empty = sums[:, -1] == 0
        moved = sums[:, :-1] / (sums[:, -1] + is_empty)[:, None]
        shifts = xp.where(is_empty, -1.0, squared_norms(xp, moved - centres))
        status = to_host(xp.concatenate([shifts, totals[-1:]]))
    return moved, None if status[:-1].min() < 0 else status[:-1].sum(), bool(status[-1])
