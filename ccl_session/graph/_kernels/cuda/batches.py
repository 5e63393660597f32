"""Launches the kernels of ``batches.cu``."""

from __future__ import annotations

from ccl_session._common.arrays import Array, ceil_div, get_array_module, to_host
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cuda.launch import source
from ccl_session.graph._kernels.plain import batches as plain

_KERNELS = source("batches.cu")
_EDGES_PER_WARP = 64
# If no row has more parts, all get as many, which saves counting them at every level.
_MOST_EQUAL_PARTS = 8


def bit_starts(masks: Array) -> Array:
    xp = get_array_module(masks)
    counts = xp.zeros(len(masks) + 1, "int64")
    _KERNELS.for_each("count_bits", len(masks), masks, len(masks), counts[1:])
    return xp.cumsum(counts)


def count_by_source(cells: Array, masks: Array, counts: Array) -> None:
    arguments = cells, masks, len(cells), len(counts) // 64, counts
    _KERNELS.for_each("count_by_source", 64 * len(cells), *arguments)


def add_runs(totals: Array, places: Array, starts: Array, values: Array) -> None:
    _KERNELS.for_each("add_runs", len(places), totals, places, len(places), starts, values)


def _parts(block: CsrBlock, words: int, cells: Array, length: int) -> tuple[Array | None, int, int]:
    """Cut the cells' rows into parts of ``length`` edges. Return the fields of ``Parts``."""
    if (each := ceil_div(block.longest_row, length)) <= _MOST_EQUAL_PARTS:
        return None, each, len(cells)
    parts = block.xp.empty(len(cells), "int64")
    arguments = block.indptr, words, cells, len(cells), length, parts
    _KERNELS.for_each("count_parts", len(cells), *arguments)
    return block.xp.cumsum(parts), 0, len(cells)


class BitSearch(plain.BitSearch):
    def __init__(self, block: CsrBlock, words: int) -> None:
        super().__init__(block, words)
        self._reached = block.xp.empty(block.width * words, "int64")

    def expand(self, cells: Array, masks: Array) -> tuple[Array, Array]:
        if not len(cells):
            return cells, masks
        block, words, count = self._block, self._words, self._block.xp.zeros(1, "int64")
        graph = block.indptr, block.indices, words
        frontier = cells, masks, *_parts(block, words, cells, 1)
        state = self.seen, self._fresh, self._reached, count
        _KERNELS.for_each("expand_bits", len(cells) * block.longest_row, *graph, *frontier, *state)
        return self._take(block.xp.sort(self._reached[: int(to_host(count)[0])]))


class LevelProduct(plain.LevelProduct):
    def multiply(
        self,
        rows: plain.Layout,
        columns: plain.Layout,
        values: Array,
        factors: Array | None = None,
        flows: Array | None = None,
    ) -> Array:
        block, words, length = self._block, self._words, _EDGES_PER_WARP
        (cells, _, starts), (minors, _, minor_starts) = rows, columns
        sums, table = block.xp.zeros(int(starts[-1])), (self._masks, self._starts)
        if not len(cells):
            return sums
        _KERNELS.for_each("set_columns", len(minors), *columns, len(minors), *table)
        _KERNELS.for_each(
            "multiply_levels",
            32 * len(cells) * ceil_div(block.longest_row, length),
            *(block.indptr, block.indices, words),
            *(*rows, *_parts(block, words, cells, length), length),
            *(*table, values, sums, factors, flows),
        )
        cleared = minors, None, minor_starts, len(minors)
        _KERNELS.for_each("set_columns", len(minors), *cleared, *table)
        return sums
