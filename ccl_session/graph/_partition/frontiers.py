"""Frontiers that advance over all ranks' edges.

In a round, each rank goes on from its own vertices for as long as its own edges lead to more of
them. It then tells the ranks that hold those vertices' other edges, and all ranks send what they
found for other ranks' vertices to the owners.

``Levels`` instead pulls, one level in a round, and its ranks exchange only masks until the end.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.plain.frontiers import to_bitmap
from ccl_session.graph._partition.grid import Axis


class Frontier:
    """One of the kernels' frontiers, and the exchanges between its rounds."""

    def __init__(self, local: Any, block: CsrBlock, major: Axis, minor: Axis) -> None:
        self._local, self._major, self._minor = local, major, minor
        if major.comm.size > 1:
            has_edges = block.indptr[1:] > block.indptr[:-1]
            has_edges[major.own] = False
            self._has_edges_elsewhere = major.reduce_scatter(has_edges.view("uint8"), "max") > 0

    def nearest(self) -> Any:
        """Return the least ``limit`` for which this rank has a vertex to visit."""
        return self._local.nearest()

    def advance(self, limit: float) -> int:
        """Run a round on all ranks, up to ``limit``. Return the number of this rank's visits."""
        local = self._local
        visits: int = local.advance(limit)
        if self._major.comm.size > 1:
            visited = local.take_visited()
            shared = self._has_edges_elsewhere[visited[0]]
            local.expand(*self._major.gather_from_others(*(column[shared] for column in visited)))
        if self._minor.comm.size > 1:
            local.offer(*self._minor.send_to_owners(*local.take_updates()))
        return visits


class ShortestPaths(Frontier):
    """Lowers distances along edges. A limit is a distance."""

    @property
    def distance(self) -> Array:
        """Each slot's least distance so far, or ``inf``."""
        return self._local.distance[self._minor.own]

    @property
    def parent(self) -> Array:
        """The vertex before each slot on its path, or ``NO_VERTEX``."""
        return self._local.parent[self._minor.own]

    def start(self, slots: Array) -> None:
        """Make sources of some of this rank's vertices."""
        xp, no_parents = get_array_module(slots), np.full(len(slots), NO_VERTEX, "int32")
        self.offer(slots, xp.zeros(len(slots)), xp.asarray(no_parents))

    def offer(self, slots: Array, distances: Array, parents: Array) -> None:
        """Go on from those of this rank's vertices for which these distances are new lows."""
        self._local.offer(slots.astype("int64", copy=False), distances, parents)


class Peeling(Frontier):
    """Removes vertices, which lowers their neighbours' degrees. A limit is a degree."""

    @property
    def core(self) -> Array:
        """The limit at which each slot was removed, or -1."""
        return self._local.core


class Levels:
    """A breadth-first search on the host, from minor to major ends."""

    def __init__(self, local: Any, major: Axis, minor: Axis, sources: Array) -> None:
        self._local, self._major, self._minor = local, major, minor
        #: By slot: the number of edges from a source, which is 0 where ``unreached``.
        self.level, self.unreached = local.level, local.unreached
        self.depth = 0
        rows = np.zeros(major.span, bool)
        rows[major.own][sources] = True
        self._reach(to_bitmap(rows))

    def advance(self) -> tuple[int, int]:
        """Find the next level. Return how many vertices this rank has in it, and edges it read."""
        found, scanned = self._local.pull(self._minor.allgather(self._local.frontier))
        self.depth += 1
        return self._reach(found), scanned

    def parents(self) -> Array:
        """Return the vertex before each slot on its path, or ``NO_VERTEX``."""
        return self._major.reduce_scatter(self._local.parent, "min")

    def _reach(self, found: Array) -> int:
        if self._major.comm.size > 1:
            found = self._major.comm.allreduce(found, "bor")
        count: int = self._local.reach(found, self.depth)
        return count
