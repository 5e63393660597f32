"""Breadth-first searches from a batch of sources at once, with one bit for each source.

Each vertex has ``words`` uint64 masks. The int64 *cell* ``index * words + word`` names one of them,
and its bit ``b`` stands for source ``64 * word + b``. A frontier is a list of cells and their
masks. Its values, one for each set bit, are stored by cell and then by bit.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels.arrays import indptr_of, repeat, sorted_unique
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.plain.pieces import pieces

#: A frontier's cells, its masks, and their ``bit_starts``.
Layout = tuple[Array, Array, Array]


def bit_starts(masks: Array) -> Array:
    """Return the number of set bits before each mask, and then their total."""
    return indptr_of(_count_bits(masks))


def count_by_source(cells: Array, masks: Array, counts: Array) -> None:
    """Add 1 to the float64 ``counts`` at the source of each set bit. It has 64 for each word."""
    xp, words = get_array_module(cells), len(counts) // 64
    for piece in pieces(xp.full(len(cells), 64)):
        places, bits = _set_bits(masks[piece])
        xp.add.at(counts, cells[piece][places] % words * 64 + bits, 1.0)


def add_runs(totals: Array, places: Array, starts: Array, values: Array) -> None:
    """Add the sum of ``values[starts[i] : starts[i + 1]]`` to ``totals[places[i]]``."""
    get_array_module(totals).add.at(totals, repeat(places, starts[1:] - starts[:-1]), values)


class BitSearch:
    """Carries bits along a block's edges. ``seen`` has those that have reached each minor cell."""

    def __init__(self, block: CsrBlock, words: int) -> None:
        self._block, self._words = block, words
        self.seen = block.xp.zeros(block.width * words, "uint64")
        self._fresh = block.xp.zeros(block.width * words, "uint64")

    def expand(self, cells: Array, masks: Array) -> tuple[Array, Array]:
        """Follow the edges of major cells, which may repeat.

        Return the minor cells that see new bits, ascending, and those bits.
        """
        xp, reached = self._block.xp, [cells[:0]]
        for entries, _, targets in _edges(self._block, self._words, cells):
            places, bits = _set_bits(masks[entries] & ~self.seen[targets])
            pairs = sorted_unique(targets[places] * 64 + bits)
            reached.append(pairs >> 6)
            for table in self.seen, self._fresh:
                xp.add.at(table, reached[-1], _bit(pairs & 63))
        return self._take(sorted_unique(xp.concatenate(reached)))

    def _take(self, cells: Array) -> tuple[Array, Array]:
        masks = self._fresh[cells]
        self._fresh[cells] = 0
        return cells, masks


class LevelProduct:
    """Multiplies by the edges that join two frontiers, for each source apart."""

    def __init__(self, block: CsrBlock, words: int) -> None:
        self._block, self._words = block, words
        # The columns' masks and starts by cell. The masks are zero between calls.
        self._masks = block.xp.zeros(block.width * words, "uint64")
        self._starts = block.xp.zeros(block.width * words, "int64")

    def multiply(
        self,
        rows: Layout,
        columns: Layout,
        values: Array,
        factors: Array | None = None,
        flows: Array | None = None,
    ) -> Array:
        """For each bit of ``rows``, sum the ``values`` of that bit in the neighbouring ``columns``.

        If given, ``flows`` has an entry for each edge. To it are added that edge's terms of the
        sums, each times the entry of ``factors`` for the row's bit.
        """
        (cells, masks, starts), xp = rows, self._block.xp
        self._masks[columns[0]], self._starts[columns[0]] = columns[1], columns[2][:-1]
        sums = xp.zeros(int(starts[-1]))
        for entries, edges, targets in _edges(self._block, self._words, cells):
            places, bits = _set_bits(masks[entries] & self._masks[targets])
            entries, targets, below = entries[places], targets[places], _bit(bits) - np.uint64(1)
            terms = values[self._starts[targets] + _count_bits(self._masks[targets] & below)]
            into = starts[entries] + _count_bits(masks[entries] & below)
            xp.add.at(sums, into, terms)
            if factors is not None:
                xp.add.at(flows, edges[places], factors[into] * terms)
        self._masks[columns[0]] = 0
        return sums


def _edges(block: CsrBlock, words: int, cells: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Yield, in pieces, each edge's place in ``cells``, place in the block, and minor cell."""
    rows = cells // words
    for piece in pieces(64 * (block.indptr[rows + 1] - block.indptr[rows])):
        counts, edges = block.edges_of(rows[piece])
        entries = repeat(block.xp.arange(piece.start, piece.stop), counts)
        yield entries, edges, block.indices[edges].astype("int64") * words + cells[entries] % words


def _bit(bits: Array) -> Array:
    return get_array_module(bits).ones(len(bits), "uint64") << bits.astype("uint64")


def _set_bits(masks: Array) -> tuple[Array, Array]:
    """Return the place in ``masks`` and the number of each set bit."""
    xp = get_array_module(masks)
    used = xp.flatnonzero(masks)
    found = xp.flatnonzero(masks[used][:, None] & _bit(xp.arange(64)))
    return used[found >> 6], found & 63


def _count_bits(masks: Array) -> Array:
    """Like ``numpy.bitwise_count``, which older CuPy lacks. It adds ever wider fields in pairs."""
    for width in 1, 2, 4, 8, 16, 32:
        lower = np.uint64((2**64 - 1) // (2**width + 1))
        masks = (masks & lower) + (masks >> np.uint64(width) & lower)
    return masks.astype("int64")
