"""The kernels for CuPy arrays on NVIDIA GPUs. ``plain`` says what each one does.

CuPy compiles each array operation at its first use, in about a quarter of a second. So the
launchers use few of them, and plan on the host.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, ceil_div, get_array_module, to_host
from ccl_session.graph._kernels import plain
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._kernels.block import Communities, CsrBlock, Direction, Owned
from ccl_session.graph._kernels.plain import hash_edges, merge_keys, pair_keys, pull, tally

__all__ = [
    "Peeling",
    "Relaxation",
    "apply_moves",
    "best_moves",
    "block_keys",
    "column_sums",
    "compress",
    "find_roots",
    "hash_edges",
    "intersect",
    "merge_keys",
    "pagerank_update",
    "pair_keys",
    "product",
    "pull",
    "reciprocals",
    "tally",
]

_THREADS = 1024
MACROS = {"THREADS": _THREADS, "LONGEST_SHARED_LIST": 2048, "LONGEST_SHORT_ROW": 128}
# A row of a product gets another thread for each so many edges: up to a warp, and beyond it.
_EDGES_PER_LANE = 8
_EDGES_PER_THREAD = 64
# The shared memory for the product's vector. What a multiprocessor has besides is its L1 cache.
_MAX_CACHE_BYTES = 160_000
_MAX_BLOCKS = 1024
# One thread block takes a frontier by itself if it can't have more edges than this.
_SMALL_FRONTIER_EDGES = 2**15


class _Phase(enum.IntEnum):
    COLLECT = 0
    LOWER = 1
    SET_PARENTS = 2
    ADMIT = 3
    LOOP = 4


def _load(name: str) -> Any:
    if name.startswith(("product", "weighted", "pagerank", "reciprocals", "sum", "column")):
        part = "PRODUCTS"
    else:
        part = "LISTS" if "moves" in name or name == "intersect" else "SEARCHES"
    return cuda.load_kernel(__package__, name, **MACROS, **{part: 1})


def _device_limits(xp: Any) -> tuple[int, int]:
    """Return the number of multiprocessors, and the most shared memory of a thread block."""
    attributes = xp.cuda.Device().attributes
    return attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"]


def _launch(name: str, blocks: int, threads: int, *arguments: Any) -> None:
    """Launch a kernel. Integers become int64, floats float64, and None a null pointer."""
    _load(name)((max(blocks, 1),), (threads,), tuple(map(_argument, arguments)))


def _argument(value: Any) -> Any:
    if value is None or isinstance(value, int):
        return np.int64(value or 0)
    return np.float64(value) if isinstance(value, float) else value


def _for_each(name: str, count: int, *arguments: Any) -> None:
    """Launch a kernel with a thread for each of ``count`` items, or enough to fill the GPU.

    The number of threads is a power of two, so they divide evenly among a frontier's rows.
    """
    blocks = 1 << max(ceil_div(count, 256) - 1, 0).bit_length()
    _launch(name, min(blocks, _MAX_BLOCKS), 256, *arguments)


def _contiguous(*arrays: Array) -> list[Array]:
    return [get_array_module(array).ascontiguousarray(array) for array in arrays]


def block_keys(
    block: CsrBlock, rows: Array, columns: Array, width: int, direction: Direction, loops: bool
) -> tuple[Array, Array | None]:
    xp, edges = block.xp, len(block.indices)
    keys = xp.empty(edges, "int64")
    weights = None if block.weights is None else xp.empty(edges)
    count = None if loops and direction != Direction.IF_DESCENDING else xp.zeros(1, "int64")
    inputs = block.indptr, block.indices, block.weights, block.height, rows, columns, width
    _for_each("block_keys", edges, *inputs, direction, loops, keys, weights, count)
    kept = edges if count is None else int(to_host(count)[0])
    return keys[:kept], None if weights is None else weights[:kept]


def compress(keys: Array, weights: Array | None, height: int, width: int, first: int) -> CsrBlock:
    xp = get_array_module(keys)
    indptr, indices = xp.empty(height + 1, "int64"), xp.empty(len(keys), "int32")
    arguments = keys, len(keys), height, width, first, indptr, indices
    _for_each("compress", max(len(keys), height), *arguments)
    return CsrBlock(indptr, indices, weights, width)


def _plan_product(block: CsrBlock) -> tuple[Array, Array]:
    """Return the thread blocks' tasks and rows. Longer rows get more threads, and start first."""
    widest = _THREADS.bit_length() - 1
    lengths = np.diff(to_host(block.indptr))
    narrowing = np.full(block.height, widest, "uint8")
    for shift in range(widest):
        narrowing -= lengths > (_EDGES_PER_LANE if shift < 5 else _EDGES_PER_THREAD) << shift
    rows = np.argsort(narrowing, kind="stable").astype("int32")
    ends = np.searchsorted(narrowing[rows], np.arange(widest + 1, dtype="uint8"), "right").tolist()
    tasks = []
    for shift, start, end in zip(range(widest, -1, -1), [0, *ends], ends, strict=False):
        firsts = np.arange(start, end, _THREADS >> shift)
        tasks.append(np.stack(np.broadcast_arrays(firsts, end, shift), axis=1))
    table = np.ascontiguousarray(np.concatenate(tasks), "int32")
    return block.xp.asarray(table), block.xp.asarray(rows)


def product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    if "product" not in block.plans:
        block.plans["product"] = *_plan_product(block), *_device_limits(block.xp)
    tasks, rows, processors, shared_bytes = block.plans["product"]
    weights = None if block.weights is None else block.weights.astype(dtype, copy=False)
    kernel = _load(f"product_{dtype}" if weights is None else f"weighted_product_{dtype}")
    result = block.xp.empty(block.height, dtype)
    room = min(shared_bytes - 1024, _MAX_CACHE_BYTES)  # The kernel has other uses for the rest.
    kernel.max_dynamic_shared_size_bytes = room
    cached = min(room // result.itemsize, block.width)
    arguments = tasks, len(tasks), cached, rows, block.indptr, block.indices, weights
    fixed, blocks = tuple(map(_argument, arguments)), min(len(tasks), processors)

    def multiply(x: Array) -> Array:
        kernel((blocks,), (_THREADS,), (*fixed, x, result), shared_mem=cached * result.itemsize)
        return result

    return multiply


def column_sums(block: CsrBlock) -> Array:
    sums, edges = block.xp.zeros(block.width), len(block.indices)
    _for_each("column_sums", edges, block.indices, block.weights, edges, sums)
    return sums


def reciprocals(values: Array, dtype: str) -> Array:
    result = get_array_module(values).empty(len(values), dtype)
    _for_each(f"reciprocals_{dtype}", len(values), values, len(values), result)
    return result


def pagerank_update(
    alpha: float, restart: Array, fraction: Array, scores: Array, contributions: Array
) -> Callable[[Array, Array], Array]:
    xp = get_array_module(scores)
    kernel, sum_parts = _load(f"pagerank_update_{scores.dtype.name}"), _load("sum_parts")
    blocks = min(ceil_div(len(scores), _THREADS), _THREADS)
    parts = xp.empty((2, blocks))
    fixed = np.float64(alpha), np.int64(len(scores)), scores, contributions, parts

    def update(received: Array, last_totals: Array) -> Array:
        totals = xp.empty(2)
        kernel((blocks,), (_THREADS,), (received, restart, fraction, last_totals, *fixed))
        sum_parts((2,), (_THREADS,), (parts, np.int64(blocks), totals))
        return totals

    return update


def _frontier_shape(block: CsrBlock) -> tuple[int, int]:
    """Return log2 of the fewest threads for a row, and the most rows for one thread block."""
    longest = max(block.longest_row, 1)
    return 5 if longest > 64 else 0, max(_SMALL_FRONTIER_EDGES // longest, 2)


def _least(name: str, values: Array, mask: Array) -> Array | None:
    """Run one of the kernels that find a least value, and return its bits as a uint64 array."""
    complement = get_array_module(values).zeros(1, "uint64")
    _for_each(name, len(values), values, mask, len(values), complement)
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
        offers = *_contiguous(slots, distances, parents), len(slots)
        state = [a[self._own] for a in (self.distance, self.parent, self._lowered, self._stamp)]
        for phase in _Phase.LOWER, _Phase.SET_PARENTS:
            _for_each("offer_distances", len(slots), phase, self._step, *offers, *state)
        self._step += 1

    def nearest(self) -> float:
        bits = _least("least_distance", self.distance[self._own], self._lowered[self._own])
        return math.inf if bits is None else float(bits.view("float64")[0])

    def advance(self, limit: float) -> int:
        frontier = self._rows, self._starts, float(limit)
        self._counters.fill(0)
        _for_each("relax", self._owned.slots, _Phase.COLLECT, 0, 0, *frontier, *self._fixed)
        visits, size = 0, int(to_host(self._counters)[0])
        while size:
            if size > self._small:
                self._relax(size, *frontier)
                visits, size = visits + size, int(to_host(self._counters)[0])
                continue
            self._counters.fill(0)
            _launch("relax", 1, _THREADS, _Phase.LOOP, self._step, size, *frontier, *self._fixed)
            size, _, steps, visited = to_host(self._counters).tolist()
            self._step, visits = self._step + steps, visits + visited
        return visits

    def expand(self, majors: Array, distances: Array) -> None:
        if len(majors):
            # No distance is within this limit, so the kernel writes nothing to these arrays.
            majors, distances = _contiguous(majors, distances)
            self._relax(len(majors), majors, distances, -1.0)

    def _relax(self, size: int, rows: Array, starts: Array, limit: float) -> None:
        self._counters.fill(0)
        arguments = self._step, size, rows, starts, limit, *self._fixed
        for phase in _Phase.LOWER, _Phase.SET_PARENTS, _Phase.ADMIT:
            _for_each("relax", size * self._block.longest_row, phase, *arguments)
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
        _for_each("peel", self._owned.slots, _Phase.COLLECT, 0, 0, *rest)
        head, tail = 0, int(to_host(self._counters)[0])
        while head < tail:
            if tail - head > self._small:
                edges = (tail - head) * self._block.longest_row
                _for_each("peel", edges, _Phase.LOWER, head, tail, *rest)
                head, tail = tail, int(to_host(self._counters)[0])
            else:
                _launch("peel", 1, _THREADS, _Phase.LOOP, head, tail, *rest)
                tail, _, _, head = to_host(self._counters).tolist()
        return tail

    def expand(self, majors: Array) -> None:
        if len(majors):
            # No degree falls to this limit, so the kernel adds nothing to ``majors``.
            arguments = _Phase.LOWER, 0, len(majors), *_contiguous(majors), -1, *self._fixed
            _for_each("peel", len(majors) * self._block.longest_row, *arguments)


def find_roots(block: CsrBlock, row_nodes: Array, numbers: Array) -> Array:
    xp, nodes = block.xp, len(numbers)
    parent, roots = xp.arange(nodes, dtype="int32"), xp.empty(nodes, "int32")
    graph = block.indptr, block.indices, block.height
    _for_each("join_ends", len(block.indices), *graph, row_nodes, numbers, parent)
    _for_each("find_roots", nodes, parent, nodes, roots)
    return roots


def intersect(
    lists: CsrBlock, first: int, others: CsrBlock, others_first: int, counts: Array
) -> None:
    own = lists.indptr, lists.indices, first, lists.height
    theirs = others.indptr, others.indices, others_first, others.height
    _launch("intersect", min(lists.height, 64 * _MAX_BLOCKS), 128, *own, *theirs, counts)


def best_moves(block: CsrBlock, state: Communities) -> Callable[[Array], tuple[Array, float]]:
    xp, short = block.xp, MACROS["LONGEST_SHORT_ROW"]
    spare = 2 * len(block.indices) if block.longest_row > 8 * short else 0
    graph = block.indptr, block.indices, block.weights, state.first
    vertices = state.labels, state.strengths, state.totals, state.penalty, state.scale
    fixed = *graph, *vertices, xp.empty(spare, "int32"), xp.empty(spare), state.disturbed

    def search(rows: Array) -> tuple[Array, float]:
        moves, counters = xp.empty((len(rows), 2), "int32"), xp.zeros(2, "int64")
        arguments = *_contiguous(rows), len(rows), *fixed, moves, counters
        if block.longest_row > short:
            _launch("best_moves_of_long_rows", min(len(rows), 4 * _MAX_BLOCKS), 512, *arguments)
        _launch("best_moves_of_short_rows", min(len(rows), 16 * _MAX_BLOCKS), 32, *arguments)
        found = to_host(counters)
        return moves[: int(found[0])], float(found.view("float64")[1])

    return search


def apply_moves(state: Communities, moves: Array) -> None:
    arguments = *_contiguous(moves), len(moves), state.strengths, state.labels, state.totals
    _for_each("apply_moves", len(moves), *arguments)
