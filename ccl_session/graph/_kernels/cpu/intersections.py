"""Runs the loops of ``_intersections.pyx`` in the worker's threads."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cpu import _intersections
from ccl_session.graph._kernels.cpu.threads import in_threads, split_rows, thread_count

# The cost of intersecting a row's lists is hard to foresee, so each thread takes many ranges.
_RANGES_PER_THREAD = 16


def intersect(
    lists: CsrBlock, first: int, others: CsrBlock, others_first: int, counts: Array
) -> None:
    threads = thread_count(len(lists.indices))
    ranges = split_rows(lists.indptr, threads * _RANGES_PER_THREAD)

    def count(thread: int) -> Array:
        found = np.zeros(len(counts), "int64") if thread else counts
        cells = np.zeros(lists.width, "uint32")
        for start, stop in ranges[thread::threads]:
            _intersections.intersect(lists, first, others, others_first, found, cells, start, stop)
        return found

    for found in in_threads(count, threads)[1:]:
        counts += found
