"""Frontiers that search or peel a block."""

from __future__ import annotations

import math

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.arrays import (
    NO_VERTEX,
    repeat,
    run_starts,
    scatter_reduce,
)
from ccl_session.graph._kernels.block import CsrBlock, Owned


def pull(block: CsrBlock, wanted: Array, in_frontier: Array) -> tuple[Array, Array, int]:
    """Find the first neighbour in the frontier of each wanted row. Both masks are bool.

    Return the rows that have one, those neighbours, and the number of edges up to them.
    """
    xp = block.xp
    rows = xp.flatnonzero(wanted)
    counts, positions = block.edges_of(rows)
    hits = xp.flatnonzero(in_frontier[block.indices[positions]])
    majors = repeat(rows, counts)[hits]
    first = run_starts(majors)
    found, places = majors[first], positions[hits[first]]
    skipped = int((block.indptr[found + 1] - places - 1).sum())
    return found.astype("int32"), block.indices[places], len(positions) - skipped


class Levels:
    """A breadth-first search that pulls: each row not yet reached looks for a parent.

    Sets of rows are bitmaps in uint64 words, on the host. ``numbers`` gives the vertex number of
    each minor index. ``parent`` has an entry for each row, and ``level``, ``unreached`` and
    ``frontier`` for each slot.
    """

    def __init__(self, block: CsrBlock, owned: Owned, numbers: Array) -> None:
        self._block, self._owned, self._numbers = block, owned, numbers
        self._wanted = to_bitmap(block.indptr[1:] > block.indptr[:-1])
        self.parent = np.full(block.height, NO_VERTEX, "int32")
        self.level = np.zeros(owned.slots, "int64")
        self.unreached, self.frontier = np.ones(owned.slots, bool), np.zeros(owned.slots, bool)

    def reach(self, found: Array, level: int) -> int:
        """Make these rows the given level. Return the number of own vertices among them."""
        self._wanted &= ~found
        self.frontier[:] = _to_mask(found)[self._owned.first_major :][: self._owned.slots]
        self.level[self.frontier], self.unreached[self.frontier] = level, False
        return int(self.frontier.sum())

    def pull(self, in_frontier: Array) -> tuple[Array, int]:
        """Return the rows that find a parent in a mask of minor indices, and the edges read."""
        wanted = _to_mask(self._wanted)[: self._block.height]
        rows, minors, scanned = pull(self._block, wanted, in_frontier)
        self.parent[rows] = self._numbers[minors]
        found = np.zeros(len(wanted), bool)
        found[rows] = True
        return to_bitmap(found), scanned if in_frontier.any() else 0


def to_bitmap(mask: Array) -> Array:
    packed = np.packbits(mask, bitorder="little")
    return np.pad(packed, (0, -len(packed) % 8)).view("<u8")


def _to_mask(bitmap: Array) -> Array:
    return np.unpackbits(bitmap.view("uint8"), bitorder="little").view(bool)


class Relaxation:
    """A frontier that lowers distances along edges, which weigh 1 if the block has no weights.

    ``distance`` and ``parent`` have an entry for each minor index. ``numbers`` gives the vertex
    number of each row. An own vertex is *pending* from when its distance falls until it is visited.
    """

    def __init__(self, block: CsrBlock, owned: Owned, numbers: Array) -> None:
        xp = self._xp = block.xp
        self._block, self._owned, self._numbers = block, owned, numbers
        self._own = slice(owned.first_minor, owned.first_minor + owned.slots)
        self.distance = xp.full(block.width, math.inf)
        self.parent = xp.full(block.width, NO_VERTEX, "int32")
        self._lowered = xp.zeros(block.width, bool)
        self._visited = xp.zeros(owned.slots, bool)

    def offer(self, slots: Array, distances: Array, parents: Array) -> None:
        """Give own vertices the distances that are less than theirs."""
        self._lower(slots + self._owned.first_minor, distances, parents)

    def nearest(self) -> float:
        """Return the least distance of a pending vertex."""
        own = self._own
        return float(self._xp.where(self._lowered[own], self.distance[own], math.inf).min())

    def advance(self, limit: float) -> int:
        """Visit pending vertices until none is within ``limit``. Return the number of visits."""
        pending, distance, visits = self._lowered[self._own], self.distance[self._own], 0
        while len(slots := self._xp.flatnonzero(pending & (distance <= limit))):
            pending[slots] = False
            self._visited[slots] = True
            self.expand(slots + self._owned.first_major, distance[slots])
            visits += len(slots)
        return visits

    def take_visited(self) -> tuple[Array, Array]:
        """Return the slots that were visited since the last call, and their distances."""
        slots = self._xp.flatnonzero(self._visited)
        self._visited.fill(0)
        return slots, self.distance[self._own][slots]

    def expand(self, majors: Array, distances: Array) -> None:
        """Follow the edges of rows that are at the given distances."""
        block = self._block
        counts, positions = block.edges_of(majors)
        steps = 1 if block.weights is None else block.weights[positions]
        parents = repeat(self._numbers[majors], counts)
        self._lower(block.indices[positions], repeat(distances, counts) + steps, parents)

    def take_updates(self) -> tuple[Array, Array, Array]:
        """Return other ranks' minor indices that were lowered, ascending, as ``offer`` needs."""
        foreign = self._lowered.copy()
        foreign[self._own] = False
        minors = self._xp.flatnonzero(foreign)
        self._lowered[minors] = False
        return minors, self.distance[minors], self.parent[minors]

    def _lower(self, minors: Array, candidates: Array, parents: Array) -> None:
        # An equal distance is no update, or edges of weight zero could make a cycle of parents.
        lower = self._xp.flatnonzero(candidates < self.distance[minors])
        minors, candidates, parents = minors[lower], candidates[lower], parents[lower]
        scatter_reduce(self.distance, minors, candidates, "min")
        won = candidates == self.distance[minors]
        self.parent[minors[won]] = parents[won]
        self._lowered[minors] = True


class Peeling:
    """A frontier that removes vertices of low degree, and lowers their neighbours' degrees.

    ``degrees`` has an entry for each slot. So has ``core``: the ``limit`` at which the vertex was
    removed, or -1. The limit must never fall.
    """

    def __init__(self, block: CsrBlock, owned: Owned, degrees: Array) -> None:
        xp = self._xp = block.xp
        self._block, self._owned = block, owned
        self._own = slice(owned.first_minor, owned.first_minor + owned.slots)
        self.core = xp.full(owned.slots, -1, "int32")
        # For another rank's vertex, this is the change that its owner has yet to hear of.
        self._degree = xp.zeros(block.width, "int32")
        self._degree[self._own] = degrees
        self._visited = xp.zeros(owned.slots, bool)

    def offer(self, slots: Array, changes: Array) -> None:
        """Add to the degrees of own vertices."""
        self._xp.add.at(self._degree, slots + self._owned.first_minor, changes)

    def nearest(self) -> int:
        """Return the least degree of a remaining vertex, or ``NO_VERTEX``."""
        return int(self._xp.where(self.core < 0, self._degree[self._own], NO_VERTEX).min())

    def advance(self, limit: int) -> int:
        """Remove vertices until all have a degree above ``limit``. Return how many."""
        degree, visits = self._degree[self._own], 0
        while len(slots := self._xp.flatnonzero((self.core < 0) & (degree <= limit))):
            self.core[slots] = limit
            self._visited[slots] = True
            self.expand(slots + self._owned.first_major)
            visits += len(slots)
        return visits

    def take_visited(self) -> tuple[Array]:
        """Return the slots that were removed since the last call."""
        slots = self._xp.flatnonzero(self._visited)
        self._visited.fill(0)
        return (slots,)

    def expand(self, majors: Array) -> None:
        """Take the given rows' edges from their neighbours' degrees."""
        minors = self._block.indices[self._block.edges_of(majors)[1]]
        self._xp.add.at(self._degree, minors, np.int32(-1))

    def take_updates(self) -> tuple[Array, Array]:
        """Return other ranks' minor indices whose degrees fell, ascending, as ``offer`` needs."""
        foreign = self._degree != 0
        foreign[self._own] = False
        minors = self._xp.flatnonzero(foreign)
        changes = self._degree[minors]
        self._degree[minors] = 0
        return minors, changes
