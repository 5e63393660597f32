"""Runs the loops of ``_intersections.pyx`` in the worker's threads."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.arrays import indptr_of, pack_keys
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


def edge_support(
    lists: CsrBlock, others: CsrBlock, others_first: int, gains: Array
) -> tuple[Array, Array]:
    threads = thread_count(len(lists.indices))
    ranges = split_rows(lists.indptr, threads * _RANGES_PER_THREAD)
    support, longest = np.zeros(len(lists.indices), "uint32"), others.longest_row

    def count(thread: int) -> Array:
        theirs = np.zeros(len(others.indices), "uint32")
        scratch = np.zeros(lists.width, "int32"), np.empty(longest, "int32")
        for rows in ranges[thread::threads]:
            _intersections.edge_support(
                lists, others, others_first, gains, support, theirs, *scratch, *rows
            )
        return theirs

    theirs, *more = in_threads(count, threads)
    for found in more:
        theirs += found
    return support, theirs


def sum_common(
    lists: CsrBlock, rows: Array, others: CsrBlock, other_rows: Array, values: Array | None
) -> Array:
    """Each pair reads its row of ``others``, so this is fastest if that is the shorter one."""
    keys, sums = pack_keys(rows, np.arange(len(rows))), np.empty(len(rows), "int64")
    keys.sort()
    threads = thread_count(len(keys))
    parts = np.array_split(keys, threads * _RANGES_PER_THREAD)

    def add_up(thread: int) -> None:
        marks = np.full(lists.width, -1, "int32")
        for part in parts[thread::threads]:
            _intersections.sum_common(lists, part, others, other_rows, values, marks, sums)

    in_threads(add_up, threads)
    return sums


def two_hops(lists: CsrBlock, others: CsrBlock, values: Array | None) -> tuple[Array, Array, Array]:
    lengths = others.indptr[lists.indices + 1] - others.indptr[lists.indices]
    paths = indptr_of(lengths)[lists.indptr]
    ranges = split_rows(paths, thread_count(int(paths[-1])))

    def follow(thread: int) -> list[Array]:
        start, stop = ranges[thread]
        room = min(paths[stop] - paths[start], (stop - start) * others.width) + 1
        found = np.empty(room, "int32"), np.empty(room, "int32"), np.empty(room, "int64")
        # A new table for each batch of a large graph would cost more than the batch.
        if (key := f"cells of thread {thread}") not in others.plans:
            others.plans[key] = np.zeros(others.width, "int64")
        count = _intersections.two_hops(
            lists, others, values, others.plans[key], *found, start, stop
        )
        return [column[:count] for column in found]

    parts = in_threads(follow, len(ranges))
    rows, columns, sums = map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
    return rows, columns, sums
