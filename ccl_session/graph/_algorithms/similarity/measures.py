"""Turns the intersection of two neighbour lists into a measure of similarity."""

from __future__ import annotations

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.arrays import isin_sorted, pack_keys
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.plain.intersections import sum_runs
from ccl_session.graph._partition.intersections import whole_lists
from ccl_session.graph._partition.local import LocalGraph


class Measure:
    """One of the five measures, as one job computes it. All ranks must make it together.

    As in NetworkX, a vertex with a loop is its own neighbour, but neither vertex of a pair is among
    the pair's common neighbours. Arrays here have a value for each index of ``all_ranks``.
    """

    def __init__(self, graph: LocalGraph, name: str) -> None:
        xp, everyone, loops = graph.xp, graph.grid.all_ranks, graph.partition.loops
        self.name, self._xp, self._first = name, xp, everyone.own.start
        self._sizes = everyone.allgather(graph.incoming.major_degrees().astype("int32"))
        self._loops = everyone.allgather(loops)
        #: What a common neighbour adds to a pair's sum, or None for 1.
        self.values: Array | None = None
        if name == "adamic_adar":
            # Sums of integers are the same in any order, so ties are ties on every grid.
            self._unit = 2.0 ** (int(self._sizes.max()).bit_length() - 62)
            degrees = xp.maximum(self._sizes.astype("float64") + self._loops, 2)
            self.values = xp.rint(1 / xp.log(degrees) / self._unit).astype("int64")
        self._edges_at_loops = None
        if bool(self._loops.any()):
            lists = whole_lists(graph.incoming, everyone, loops | has_neighbour_in(graph, loops))
            slots = lists.majors()
            at_loop = loops[slots] | self._loops[lists.indices]
            self._edges_at_loops = pack_keys(slots[at_loop], lists.indices[at_loop])

    def _common(self, slots: Array, indices: Array, sums: Array) -> Array:
        """Take the pairs' own vertices out of the ``sums`` over their lists' intersections."""
        if self._edges_at_loops is None:
            return sums
        own = slots + self._first
        pairs = self._xp.flatnonzero(self._loops[own] | self._loops[indices])
        pairs = pairs[isin_sorted(self._edges_at_loops, pack_keys(slots[pairs], indices[pairs]))]
        u, v, common = own[pairs], indices[pairs], sums.copy()
        for end, is_counted in (u, self._loops[u]), (v, self._loops[v] & (u != v)):
            common[pairs] -= is_counted * (1 if self.values is None else self.values[end])
        return common

    def scores(self, slots: Array, indices: Array, sums: Array) -> Array:
        """Score pairs of a slot of this rank and any index, given their intersections' sums."""
        xp, common = self._xp, self._common(slots, indices, sums)
        if self.name == "adamic_adar":
            return common * self._unit
        a, b = self._sizes[self._first :][slots].astype("float64"), self._sizes[indices]
        if self.name == "jaccard":
            divisor = a + b - sums
        elif self.name == "sorensen":
            divisor = (a + b) / 2
        elif self.name == "overlap":
            divisor = xp.minimum(a, b)
        else:
            divisor = xp.sqrt(a * b)
        return common / xp.maximum(divisor, 1)

    def highest_scores(self, lists: CsrBlock) -> Array:
        """Return, for each of the whole ``lists``, a score that no pair with its vertex exceeds."""
        if self.values is None:
            return self._xp.ones(lists.height)
        return sum_runs(self.values[lists.indices], lists.row_lengths()) * self._unit


def has_neighbour_in(graph: LocalGraph, chosen: Array) -> Array:
    """Return, for each slot, whether it has a neighbour in the mask ``chosen``."""
    return graph.incoming.unweighted().product()(chosen.astype("float64")) > 0
