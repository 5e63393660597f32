"""One level of the hierarchy: a graph whose vertices are the communities of the level below.

A community's label is a vertex number, and that number's owner keeps the community's weights.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ccl_session._common.arrays import Array
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.arrays import scatter_sum, sorted_unique
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.shuffle import shuffle

# Weights are scaled and rounded to integers that sum to about 2**50. Their sums are exact in any
# order, so a GPU's atomic additions can't change the communities from run to run.
_TOTAL_BITS = 50


@dataclass(frozen=True)
class Communities:
    """An assignment of vertices to communities, and its modularity.

    ``out_weights`` and ``in_weights`` are the communities' totals, indexed by slot.
    """

    labels: Array
    minor_labels: Array
    out_weights: Array
    in_weights: Array
    modularity: float


@dataclass(frozen=True)
class Level:
    """A rank's part of one level.

    ``adjacency`` has no loops, and its weight for two vertices is the sum over both directions.
    """

    grid: Grid
    adjacency: Adjacency
    out_weights: Array
    in_weights: Array
    total: float
    loops: float
    resolution: float

    @classmethod
    def from_graph(cls, graph: LocalGraph, resolution: float) -> Level:
        xp, grid, edges = graph.xp, graph.grid, graph.incoming
        targets, sources = edges.endpoints()
        weights = xp.ones(len(targets)) if edges.block.weights is None else edges.block.weights
        _, bits = math.frexp(float(grid.sum(weights)[0]))
        weights = xp.rint(xp.ldexp(weights, _TOTAL_BITS - bits))
        if not graph.partition.directed:
            weights *= 1 + (sources == targets)
        in_weights = edges.major.reduce_scatter(
            scatter_sum(edges.block.majors(), weights, edges.block.height)
        )
        out_weights = edges.minor_sums(weights)
        total, loops = grid.sum(weights, weights[sources == targets]).tolist()
        if graph.partition.directed:
            sources, targets = (xp.concatenate(e) for e in ([sources, targets], [targets, sources]))
            weights = xp.concatenate([weights, weights])
        else:
            weights = 2 * weights
        adjacency = build_adjacency(grid, sources, targets, weights)
        return cls(grid, adjacency, out_weights, in_weights, total, loops, resolution)

    def evaluate(self, labels: Array) -> Communities:
        """Compute the communities' weights and the modularity.

        On a coarsened level the modularity is off by a constant, so use it only for comparison.
        """
        grid, block = self.grid, self.adjacency.block
        out_weights, in_weights = self._community_weights(grid, labels)
        minor_labels = self.adjacency.minor.allgather(labels)
        major_labels = self.adjacency.repeat_per_edge(self.adjacency.major.allgather(labels))
        within = self.weights[major_labels == minor_labels[block.indices]]
        inside, expected = grid.sum(within, out_weights * in_weights).tolist()
        total = self.total or math.inf
        modularity = (inside / 2 + self.loops - self.resolution * expected / total) / total
        return Communities(labels, minor_labels, out_weights, in_weights, modularity)

    def coarsen(self, labels: Array) -> tuple[Level, Array]:
        """Return the next level, and the vertex number that each vertex's community has there."""
        grid, adjacency = self.grid, self.adjacency
        used = self.used(labels)
        coarse = Grid(grid.handle, grid.world.allreduce(int(used.sum()), "max"))
        numbers = (grid.xp.cumsum(used) - 1) * grid.world.size + grid.world.rank
        (merged_into,) = grid.fetch(labels, numbers.astype("int32"))
        majors = adjacency.repeat_per_edge(adjacency.major.allgather(merged_into))
        minors = adjacency.minor.allgather(merged_into)[adjacency.block.indices]
        out_weights, in_weights = self._community_weights(coarse, merged_into)
        adjacency = build_adjacency(coarse, majors, minors, self.weights)
        level = Level(coarse, adjacency, out_weights, in_weights, self.total, 0, self.resolution)
        return level, merged_into

    def used(self, labels: Array) -> Array:
        """Return, for each slot, whether its number is among any rank's ``labels``."""
        used = self.grid.xp.zeros(self.grid.slots, bool)
        used[self.grid.send_to_owners(sorted_unique(labels))[0]] = True
        return used

    @property
    def weights(self) -> Array:
        return self.adjacency.block.weights

    def _community_weights(self, grid: Grid, labels: Array) -> list[Array]:
        communities, codes = grid.xp.unique(labels, return_inverse=True)
        parts = (
            scatter_sum(codes, w, len(communities)) for w in (self.out_weights, self.in_weights)
        )
        slots, *arrived = grid.send_to_owners(communities, *parts)
        return [scatter_sum(slots, weights, grid.slots) for weights in arrived]


def build_adjacency(grid: Grid, majors: Array, minors: Array, weights: Array) -> Adjacency:
    """Distribute the edges between the given vertex numbers, without the loops."""
    not_loop = majors != minors
    return Adjacency(grid, shuffle(grid, majors[not_loop], minors[not_loop], weights[not_loop]))
