"""Launches the kernels of ``dags.cu``."""

from __future__ import annotations

import enum
import math

from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cuda.launch import contiguous, source
from ccl_session.graph._kernels.plain import dags as plain

_KERNELS = source("dags.cu")
# The threads that share a row of an acyclic graph, as a power of two. Few rows are long.
_LEAST_SHIFT = 3


class _Phase(enum.IntEnum):
    START = 0
    FIND_GREATEST = 1
    ADD_RATIOS = 2
    FINISH = 3


def _for_each_lane(name: str, block: CsrBlock, starts: Array, *arguments: object) -> None:
    table = block.indptr, block.indices, block.weights, *starts.shape, starts
    _KERNELS.for_each(name, len(block.indices) * starts.shape[1], *table, *arguments)


def min_plus(block: CsrBlock, x: Array) -> Array:
    lowest = block.xp.full((block.width, x.shape[1]), math.inf)
    _for_each_lane("min_plus", block, x, lowest)
    return lowest


def tight_edges(block: CsrBlock, starts: Array, ends: Array) -> tuple[Array, Array]:
    xp, room = block.xp, 2 * ends.size  # Without ties, one edge leads to each cell.
    while True:
        keys, count = xp.empty(room, "int64"), xp.zeros(1, "int64")
        _for_each_lane("tight_edges", block, starts, ends, keys, room, count)
        if (room := int(to_host(count)[0])) <= len(keys):
            return plain.by_cell(keys[:room], starts.size, len(block.indices))


class PathSums(plain.PathSums):
    """The queue has the rows that are ready, of which those before its head have been visited."""

    def _start(self, degrees: Array) -> None:
        xp, block, owned, terms = self._xp, self._block, self._owned, self._terms
        width = block.width
        self._queue, self._passed_on = xp.empty(owned.slots, "int64"), xp.empty(owned.slots)
        self._counters, self._reported, self._head = xp.zeros(2, "int64"), 0, 0
        scratch = (xp.empty(width, dtype) for dtype in ("int64", "float64", "float64", "int32"))
        self._fixed = (
            *(block.indptr, block.indices, *owned, _LEAST_SHIFT, terms, self._sums, self._waiting),
            *(*scratch, self._queue, self._passed_on, self._counters),
        )
        _KERNELS.for_each(
            "add_path_sums", width, _Phase.START, None, None, None, width, *self._fixed
        )

    def offer(self, slots: Array, sums: Array, edges: Array) -> None:
        self._launch(*contiguous(slots.astype("int64") + self._owned.first_minor, sums, edges))

    def advance(self, limit: float) -> int:
        before = self._head
        while (tail := int(to_host(self._counters)[0])) > self._head:
            ready, self._head = slice(self._head, tail), tail
            self._launch(self._queue[ready], self._passed_on[ready])
        return self._head - before

    def take_visited(self) -> tuple[Array, Array]:
        visited, self._reported = slice(self._reported, self._head), self._head
        return self._queue[visited] - self._owned.first_major, self._passed_on[visited]

    def expand(self, majors: Array, totals: Array) -> None:
        self._launch(*contiguous(majors, totals))

    def _launch(self, rows: Array, logs: Array, counts: Array | None = None) -> None:
        if not len(rows):
            return
        self._counters[1:].fill(0)
        arguments = rows, logs, counts, len(rows), *self._fixed
        for phase in _Phase.FIND_GREATEST, _Phase.ADD_RATIOS, _Phase.FINISH:
            _KERNELS.for_each("add_path_sums", 32 * len(rows), phase, *arguments)
