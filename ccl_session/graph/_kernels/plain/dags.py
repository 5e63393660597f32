"""The directed acyclic graph of shortest paths, and sums over its paths."""

from __future__ import annotations

import math

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels.arrays import reduce_by_key, repeat, scatter_sum
from ccl_session.graph._kernels.block import CsrBlock, Owned


def tight_edges(block: CsrBlock, starts: Array, ends: Array) -> tuple[Array, Array]:
    """Find the edges that are on shortest paths, for each column of two tables of distances.

    Those lead from their row's distance in ``starts`` to their column's finite one in ``ends``.
    Return an ``indptr`` with a row for each cell of ``starts``, and the edges' places in the block.
    """
    xp, count, majors = block.xp, starts.shape[1], block.majors()
    reached = starts[majors] + (1 if block.weights is None else block.weights[:, None])
    found = xp.flatnonzero((reached == ends[block.indices]) & (reached < math.inf))
    cells = majors[found // count].astype("int64") * count + found % count
    return by_cell(cells * len(majors) + found // count, starts.size, len(majors))


def by_cell(keys: Array, cells: int, edges: int) -> tuple[Array, Array]:
    """Return the result of ``tight_edges``, given each ``cell * edges + place``."""
    xp, edges = get_array_module(keys), max(edges, 1)
    keys.sort()
    return xp.searchsorted(keys, xp.arange(cells + 1) * edges), keys % edges


class PathSums:
    """A frontier that visits an acyclic graph in topological order. All its values are log2.

    A visit adds the vertex's ``terms`` and ``sums`` to the ``sums`` of its neighbours, and comes
    when as many edges as ``degrees`` says have added to its own. All three are by slot.
    """

    def __init__(self, block: CsrBlock, owned: Owned, degrees: Array, terms: Array) -> None:
        xp = self._xp = block.xp
        self._block, self._owned, self._terms = block, owned, terms
        own = slice(owned.first_minor, owned.first_minor + owned.slots)
        self._sums = xp.full(block.width, -math.inf)
        self.sums = self._sums[own]
        # For another rank's vertex, this is minus the edges that its owner has yet to hear of.
        self._waiting = xp.zeros(block.width)
        self._waiting[own] = degrees
        self._start(degrees)

    def _start(self, degrees: Array) -> None:
        self._ready = self._xp.flatnonzero(degrees == 0)
        self._visited = [self._ready[:0]]

    def offer(self, slots: Array, sums: Array, edges: Array) -> None:
        """Add to own vertices the sums of the given numbers of edges."""
        self._add(slots + self._owned.first_minor, sums, edges)

    def advance(self, limit: float) -> int:
        """Visit vertices until none is ready, whatever the ``limit``. Return how many."""
        visits = 0
        while len(slots := self._ready):
            self._ready = slots[:0]
            self._visited.append(slots)
            self.expand(slots + self._owned.first_major, self._totals(slots))
            visits += len(slots)
        return visits

    def take_visited(self) -> tuple[Array, Array]:
        """Return the slots that were visited since the last call, and what they pass on."""
        slots = self._xp.concatenate(self._visited)
        del self._visited[1:]
        return slots, self._totals(slots)

    def expand(self, majors: Array, totals: Array) -> None:
        """Add the rows' totals to their neighbours."""
        counts, places = self._block.edges_of(majors)
        minors = self._block.indices[places].astype("int64")
        self._add(minors, repeat(totals, counts), self._xp.ones(len(places)))

    def take_updates(self) -> tuple[Array, Array, Array]:
        """Return other ranks' minor indices that were added to, ascending, as ``offer`` needs."""
        minors = self._xp.flatnonzero(self._waiting < 0)
        updates = minors, self._sums[minors], -self._waiting[minors]
        self._sums[minors], self._waiting[minors] = -math.inf, 0
        return updates

    def _totals(self, slots: Array) -> Array:
        return self._xp.logaddexp2(self._terms[slots], self.sums[slots])

    def _add(self, minors: Array, logs: Array, edges: Array) -> None:
        xp = self._xp
        distinct, greatest = reduce_by_key(minors, logs, "max")
        places = xp.searchsorted(distinct, minors)
        ratios = scatter_sum(places, xp.exp2(logs - greatest[places]), len(distinct))
        self._sums[distinct] = xp.logaddexp2(self._sums[distinct], greatest + xp.log2(ratios))
        self._waiting[distinct] -= scatter_sum(places, edges, len(distinct))
        ready = distinct[self._waiting[distinct] == 0] - self._owned.first_minor
        self._ready = xp.concatenate([self._ready, ready])
