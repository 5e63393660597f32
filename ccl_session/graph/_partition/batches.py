"""Breadth-first searches from a batch of sources, which share their rounds of communication.

``_kernels/plain/batches.py`` explains cells and masks. The cells of an axis are the indices of
that axis when it is widened by the number of words.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from ccl_session import Communicator
from ccl_session._common.arrays import Array, ceil_div, get_array_module, to_host
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.plain.batches import Layout
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.grid import Axis


@dataclass(frozen=True)
class Batch:
    """This rank's share of ``size`` sources: their ascending slots, and places among them all."""

    slots: Array
    places: Array
    size: int

    @property
    def words(self) -> int:
        return ceil_div(self.size, 64)

    def part(self, start: int, stop: int) -> Batch:
        """Return the sources with these places, as a batch."""
        if start == 0 and stop >= self.size:
            return self
        is_in = (self.places >= start) & (self.places < stop)
        return Batch(self.slots[is_in], self.places[is_in] - start, min(stop, self.size) - start)


def widened(axis: Axis, factor: int) -> Axis:
    """Return the axis in which each index has become ``factor`` consecutive ones."""
    return replace(axis, slots=axis.slots * factor)


class BitFrontier:
    """Cells and masks that say which vertices are at one distance from which sources.

    It keeps what it has gathered, so it is made anew for each pass over the levels.
    """

    def __init__(self, cells: Array, masks: Array) -> None:
        self.cells, self.masks = cells, masks
        self._gathered: dict[int, BitFrontier] = {}

    @cached_property
    def starts(self) -> Array:
        return get_kernels(get_array_module(self.masks)).bit_starts(self.masks)

    @property
    def layout(self) -> Layout:
        return self.cells, self.masks, self.starts

    def sizes(self) -> Array:
        """Return the number of sources in each cell."""
        return self.starts[1:] - self.starts[:-1]

    def bits_per_member(self, axis: Axis) -> list[int]:
        """Count the set bits of each member's cells, in a result of ``on``."""
        xp = get_array_module(self.cells)
        firsts = xp.searchsorted(self.cells, xp.arange(0, axis.span + 1, axis.slots))
        return [end - start for start, end in pairwise(to_host(self.starts[firsts]).tolist())]

    def on(self, axis: Axis) -> BitFrontier:
        """Return the level of all the members of a widened axis."""
        if axis.comm.size == 1:
            return self
        if id(axis.comm) not in self._gathered:
            pairs = get_array_module(self.cells).empty((len(self.cells), 2), "int64")
            pairs[:, 0], pairs[:, 1] = self.cells + axis.own.start, self.masks.view("int64")
            pairs = axis.comm.allgatherv(pairs)
            self._gathered[id(axis.comm)] = BitFrontier(
                pairs[:, 0].copy(), pairs[:, 1].astype("uint64")
            )
        return self._gathered[id(axis.comm)]


def levels(world: Communicator, edges: Adjacency, batch: Batch) -> Iterator[BitFrontier]:
    """Search from major to minor ends, and yield this rank's part of each level, from level 0."""
    xp, words, slots = edges.xp, batch.words, edges.major.slots
    major, minor = widened(edges.major, words), widened(edges.minor, words)
    cells = batch.slots * words + batch.places // 64
    masks = xp.ones(len(cells), "uint64") << (batch.places % 64).astype("uint64")
    search = edges.kernels.BitSearch(edges.block, words)
    search.seen[cells + minor.own.start] = masks
    if minor.comm.size > 1:
        # A search over nothing but loops merges what the ranks have found, and drops what is old.
        loops = CsrBlock(xp.arange(slots + 1), xp.arange(slots, dtype="int32"), None, slots)
        merge = edges.kernels.BitSearch(loops, words)
        merge.seen[cells] = masks
    while world.allreduce(len(cells)):
        level = BitFrontier(cells, masks)
        yield level
        rows = level.on(major)
        cells, masks = search.expand(rows.cells, rows.masks)
        if minor.comm.size > 1:
            cells, masks = merge.expand(*minor.send_to_owners(cells, masks))


class LevelProduct:
    """Sums values over each vertex's neighbours in another level, for each source apart."""

    def __init__(self, edges: Adjacency, words: int) -> None:
        self._local = edges.kernels.LevelProduct(edges.block, words)
        self._major, self._minor = widened(edges.major, words), widened(edges.minor, words)

    def __call__(
        self,
        majors: BitFrontier,
        minors: BitFrontier,
        values: Array,
        factors: Array | None = None,
        flows: Array | None = None,
    ) -> Array:
        """Return a sum for each bit of ``majors``, given a value for each bit of ``minors``.

        ``factors``, for the bits of ``majors``, and ``flows`` are as in the kernel.
        """
        major, minor = self._major, self._minor
        rows, columns = majors.on(major), minors.on(minor)
        if minor.comm.size > 1:
            values = minor.comm.allgatherv(values, columns.bits_per_member(minor))
        if major.comm.size == 1:
            return self._local.multiply(rows.layout, columns.layout, values, factors, flows)
        counts = rows.bits_per_member(major)
        if factors is not None:
            factors = major.comm.allgatherv(factors, counts)
        sums = self._local.multiply(rows.layout, columns.layout, values, factors, flows)
        return major.comm.reduce_scatterv(sums, counts)
