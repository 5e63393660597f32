"""One level of the hierarchy: a graph whose vertices are the communities of the level below.

Each rank has the neighbour lists of its own vertices, and the labels and strengths of all. Vertices
and labels are indices of the axis of all ranks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ccl_session._common.arrays import Array, ceil_div, get_array_module, to_host
from ccl_session.graph._kernels.arrays import indptr_of, scatter_sum
from ccl_session.graph._kernels.block import Communities, CsrBlock, Direction
from ccl_session.graph._partition.adjacency import Adjacency, NeighbourLists
from ccl_session.graph._partition.grid import ALONE, Axis
from ccl_session.graph._partition.local import LocalGraph

# Weights are scaled and rounded to integers that sum to about 2**50. Their sums are exact in any
# order, so a GPU's atomic additions can't change the communities from run to run.
_TOTAL_BITS = 50
#: Gains are counted in whole units of this much modularity.
GAIN_UNIT = 2.0**-_TOTAL_BITS


@dataclass(frozen=True)
class Level:
    """A rank's part of one level.

    ``lists`` is symmetric and has no loops. Its weights add up to ``copies`` times the weight that
    runs between different vertices, where ``total`` counts an undirected edge in both directions.
    """

    lists: NeighbourLists
    strengths: Array  # Each vertex's out-weight and in-weight.
    total: float
    copies: int
    resolution: float

    @classmethod
    def from_graph(cls, graph: LocalGraph, edges: Adjacency, resolution: float) -> Level:
        """Return the finest level. ``edges`` is ``graph.incoming``, with any weights."""
        xp, everyone, directed = graph.xp, graph.grid.all_ranks, graph.partition.directed
        edges = with_whole_weights(graph, edges)
        lists = edges.neighbour_lists(everyone, both_ways=directed)
        out_weights = edges.minor_sums()
        if directed:
            in_weights = edges.product()(xp.ones(everyone.slots))
        else:  # A loop counts twice, and is all that ``lists`` lacks.
            in_weights = out_weights = 2 * out_weights - lists.minor_sums()
        strengths = everyone.allgather(xp.stack([out_weights, in_weights], axis=1))
        return cls(lists, strengths, float(strengths[:, 0].sum()), 1 + directed, resolution)

    def count_edges(self) -> int:
        """Return the number of edges that all ranks store."""
        return int(self.lists.minor.comm.allreduce(len(self.lists.block.indices)))

    def singletons(self) -> Array:
        return self.lists.xp.arange(len(self.strengths), dtype="int32")

    def communities(self, labels: Array) -> Communities:
        """Return the state from which vertices move. It has a copy of ``labels``."""
        per_weight = 1 / (self.total or math.inf)
        return Communities(
            labels=labels.copy(),
            strengths=self.strengths,
            totals=self._totals(labels, len(labels)),
            disturbed=self.lists.xp.zeros(len(labels), "uint8"),
            first=self.lists.minor.own.start,
            penalty=self.resolution * per_weight * self.copies / 2,
            scale=2 / self.copies * per_weight / GAIN_UNIT,
        )

    def modularity(self, labels: Array) -> float:
        if not self.total:
            return 0.0
        everyone = self.lists.minor
        names = labels[everyone.own].astype("int64")
        keys, weights = self.lists.renamed_keys(names, everyone.span, Direction.FORWARD)
        cut = everyone.comm.allreduce(float(len(keys) if weights is None else weights.sum()))
        fractions = self._totals(labels, len(labels)) / self.total
        expected = float((fractions[:, 0] * fractions[:, 1]).sum())
        return float(1 - cut / self.copies / self.total - self.resolution * expected)

    def coarsen(self, labels: Array) -> tuple[Level, Array]:
        """Return the next level, and the vertex that each vertex's community is there."""
        everyone = self.lists.minor
        numbers, count = number_communities(labels, len(labels))
        coarse = replace(everyone, slots=ceil_div(count, everyone.comm.size))
        merged_into = coarse.locate(numbers[labels])[1]
        lists = _contract(self.lists, coarse, merged_into.astype("int64"))
        strengths = self._totals(merged_into, coarse.span)
        return replace(self, lists=lists, strengths=strengths), merged_into

    def _totals(self, labels: Array, size: int) -> Array:
        sums = [scatter_sum(labels, self.strengths[:, side], size) for side in range(self.copies)]
        return self.lists.xp.stack([sums[0], sums[-1]], axis=1)


def _contract(lists: NeighbourLists, coarse: Axis, names: Array) -> NeighbourLists:
    """Like ``lists.contract`` with sums, given all vertices' names, but the rows are not sorted."""
    xp, comm, span, merge_rows = lists.xp, coarse.comm, coarse.span, lists.kernels.merge_rows
    block = merge_rows(lists.block, names[lists.minor.own], names, slice(0, span), span)
    if comm.size > 1:
        counts = np.diff(to_host(block.indptr[:: coarse.slots])).tolist()
        lengths, _ = comm.alltoallv(block.row_lengths(), [coarse.slots] * comm.size)
        indptr = indptr_of(lengths)
        indices, weights = (comm.alltoallv(x, counts)[0] for x in (block.indices, block.weights))
        block, columns = CsrBlock(indptr, indices, weights, span), xp.arange(span)
        block = merge_rows(
            block, columns % coarse.slots + coarse.own.start, columns, coarse.own, span
        )
    return NeighbourLists(block, Axis(ALONE, coarse.slots, 1, 1), coarse)


def with_whole_weights(graph: LocalGraph, edges: Adjacency) -> Adjacency:
    xp, weights = graph.xp, edges.block.weights
    if weights is None:
        return edges
    _, bits = math.frexp(float(graph.grid.sum(weights)[0]))
    return edges.with_weights(xp.rint(xp.ldexp(weights, _TOTAL_BITS - bits)))


def number_communities(labels: Array, size: int) -> tuple[Array, int]:
    """Return a table that numbers the labels in use from 0, and their count."""
    xp = get_array_module(labels)
    used = xp.zeros(size, "int64")
    used[labels] = 1
    counts = xp.cumsum(used)
    return counts - 1, int(counts[-1])
