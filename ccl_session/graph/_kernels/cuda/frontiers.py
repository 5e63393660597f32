"""Launches the kernels of ``frontiers.cu``."""

from __future__ import annotations

import enum
import math

from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session.graph._kernels import plain
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._kernels.block import CsrBlock, Owned
from ccl_session.graph._kernels.cuda import launch
from ccl_session.graph._kernels.cuda.launch import contiguous, source

_KERNELS = source("frontiers.cu")
# One thread block takes a frontier by itself if it can't have more edges than this.
_SMALL_FRONTIER_EDGES = 2**15


class _Phase(enum.IntEnum):
    COLLECT = 0
    LOWER = 1
    SET_PARENTS = 2
    ADMIT = 3
    LOOP = 4


def _frontier_shape(block: CsrBlock) -> tuple[int, int]:
    """Return log2 of the fewest threads for a row, and the most rows for one thread block."""
    longest = max(block.longest_row, 1)
    return 5 if longest > 64 else 0, max(_SMALL_FRONTIER_EDGES // longest, 2)


def _least(name: str, values: Array, mask: Array) -> Array | None:
    """Run one of the kernels that find a least value, and return its bits as a uint64 array."""
    complement = get_array_module(values).zeros(1, "uint64")
    _KERNELS.for_each(name, len(values), values, mask, len(values), complement)
    found = to_host(complement)
    return ~found if found[0] else None


class Relaxation(plain.Relaxation):
    def __init__(self, block: CsrBlock, owned: Owned, numbers: Array) -> None:
        super().__init__(block, owned, numbers)
        xp = self._xp
        self._rows, self._starts = xp.empty(owned.slots, "int64"), xp.empty(owned.slots)
        self._stamp, self._counters = xp.zeros(block.width, "int32"), xp.zeros(4, "int64")
        self._step = 1
        least_shift, self._small = _frontier_shape(block)
        graph = block.indptr, block.indices, block.weights, numbers, *owned
        state = self.distance, self.parent, self._lowered, self._visited, self._stamp
        changed = xp.empty(block.width, "int32")
        self._fixed = *graph, least_shift, self._small, *state, changed, self._counters

    def offer(self, slots: Array, distances: Array, parents: Array) -> None:
        offers = *contiguous(slots, distances, parents), len(slots)
        state = [a[self._own] for a in (self.distance, self.parent, self._lowered, self._stamp)]
        for phase in _Phase.LOWER, _Phase.SET_PARENTS:
            _KERNELS.for_each("offer_distances", len(slots), phase, self._step, *offers, *state)
        self._step += 1

    def nearest(self) -> float:
        bits = _least("least_distance", self.distance[self._own], self._lowered[self._own])
        return math.inf if bits is None else float(bits.view("float64")[0])

    def advance(self, limit: float) -> int:
        frontier = self._rows, self._starts, float(limit)
        self._counters.fill(0)
        _KERNELS.for_each("relax", self._owned.slots, _Phase.COLLECT, 0, 0, *frontier, *self._fixed)
        visits, size = 0, int(to_host(self._counters)[0])
        while size:
            if size > self._small:
                self._relax(size, *frontier)
                visits, size = visits + size, int(to_host(self._counters)[0])
                continue
            self._counters.fill(0)
            _KERNELS.launch(
                "relax", 1, launch.THREADS, _Phase.LOOP, self._step, size, *frontier, *self._fixed
            )
            size, _, steps, visited = to_host(self._counters).tolist()
            self._step, visits = self._step + steps, visits + visited
        return visits

    def expand(self, majors: Array, distances: Array) -> None:
        if len(majors):
            # No distance is within this limit, so the kernel writes nothing to these arrays.
            majors, distances = contiguous(majors, distances)
            self._relax(len(majors), majors, distances, -1.0)

    def _relax(self, size: int, rows: Array, starts: Array, limit: float) -> None:
        self._counters.fill(0)
        arguments = self._step, size, rows, starts, limit, *self._fixed
        for phase in _Phase.LOWER, _Phase.SET_PARENTS, _Phase.ADMIT:
            _KERNELS.for_each("relax", size * self._block.longest_row, phase, *arguments)
        self._step += 1


class Peeling(plain.Peeling):
    def __init__(self, block: CsrBlock, owned: Owned, degrees: Array) -> None:
        super().__init__(block, owned, degrees)
        self._queue = self._xp.empty(owned.slots, "int64")
        self._counters = self._xp.zeros(4, "int64")
        least_shift, self._small = _frontier_shape(block)
        state = self._degree, self.core, self._visited, self._counters
        self._fixed = block.indptr, block.indices, *owned, least_shift, self._small, *state

    def nearest(self) -> int:
        least = _least("least_degree", self._degree[self._own], self.core)
        return NO_VERTEX if least is None else int(least[0])

    def advance(self, limit: int) -> int:
        rest = self._queue, limit, *self._fixed
        self._counters.fill(0)
        _KERNELS.for_each("peel", self._owned.slots, _Phase.COLLECT, 0, 0, *rest)
        head, tail = 0, int(to_host(self._counters)[0])
        while head < tail:
            if tail - head > self._small:
                edges = (tail - head) * self._block.longest_row
                _KERNELS.for_each("peel", edges, _Phase.LOWER, head, tail, *rest)
                head, tail = tail, int(to_host(self._counters)[0])
            else:
                _KERNELS.launch("peel", 1, launch.THREADS, _Phase.LOOP, head, tail, *rest)
                tail, _, _, head = to_host(self._counters).tolist()
        return tail

    def expand(self, majors: Array) -> None:
        if len(majors):
            # No degree falls to this limit, so the kernel adds nothing to ``majors``.
            arguments = _Phase.LOWER, 0, len(majors), *contiguous(majors), -1, *self._fixed
            _KERNELS.for_each("peel", len(majors) * self._block.longest_row, *arguments)
