"""The update half of a k-means step: each centre's weighted sum of ``[x - origin, 1]``."""

from __future__ import annotations

import numpy as np
import scipy.sparse

from ccl_session._common.arrays import Array
from ccl_session.ml._kmeans import kernels, sparse
from ccl_session.ml._rows import HOST_BLOCK, Rows, batches


def sum_by_label(rows: Rows, labels: Array, weights: Array | None, count: int) -> Array:
    if rows.is_sparse:
        return sparse.sum_by_label(rows, labels, weights, count)
    if kernels.supports(rows):
        return kernels.sum_by_label(rows, labels, weights, count)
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
    """A rank's sums for each centre. On a CPU, a step reads only the rows whose label changed.

    A GPU sums all rows again, since counting the changed ones would synchronise with the host. So
    do sparse rows, and weighted fits, since weights would not cancel exactly in a cluster that has
    become empty.
    """

    def __init__(self, rows: Rows, weights: Array | None, count: int) -> None:
        self._rows, self._weights, self._count = rows, weights, count
        self._labels = rows.xp.full(len(rows), -1, np.int32)
        self._sums: Array = None

    def update(self, labels: Array) -> tuple[Array, Array]:
        """Return the sums for these labels, and whether any label has changed."""
        rows, previous, self._labels = self._rows, self._labels, labels
        changed = labels != previous
        adjustable = rows.xp is np and self._weights is None and self._sums is not None
        if (
            adjustable
            and not rows.is_sparse
            and len(moved := np.flatnonzero(changed)) < len(rows) // 2
        ):
            for batch in batches(len(moved), max(HOST_BLOCK // rows.width, self._count)):
                chosen = moved[batch]
                ends = np.column_stack([labels[chosen], previous[chosen]])
                _add(self._sums, rows.block(chosen), ends, np.tile([1.0, -1.0], (len(ends), 1)))
        else:
            self._sums = sum_by_label(rows, labels, self._weights, self._count)
        return self._sums, changed.any()
