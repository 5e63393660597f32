"""One level of the hierarchy: a graph whose vertices are the communities of the level below.

A community is named by a vertex number, and its totals are kept by that number's owner.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ccl_session._common.arrays import Array
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.arrays import distinct, totals
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.shuffle import shuffle

# Weights are rounded to whole numbers with about this sum. Sums of them are then exact in any
# order, so a GPU's atomic additions can't change the communities from run to run.
_TOTAL_BITS = 50


@dataclass(frozen=True)
class Assessment:
    """``labels``, with what follows from them. The weights are those of communities, by slot."""

    labels: Array
    minor_labels: Array
    out_weights: Array
    in_weights: Array
    modularity: float


@dataclass(frozen=True)
class Level:
    """``links`` weighs the edges in both directions between two vertices, and has no loops."""

    grid: Grid
    links: Adjacency
    out_weights: Array
    in_weights: Array
    total: float
    loops: float
    resolution: float

    @classmethod
    def of_graph(cls, graph: LocalGraph, resolution: float) -> Level:
        xp, grid, edges = graph.xp, graph.grid, graph.incoming
        targets, sources = edges.ends()
        weights = xp.ones(len(targets)) if edges.block.weights is None else edges.block.weights
        _, bits = math.frexp(float(grid.sum(weights)[0]))
        weights = xp.rint(xp.ldexp(weights, _TOTAL_BITS - bits))
        if not graph.part.directed:
            weights *= 1 + (sources == targets)
        in_weights = edges.major.reduce(totals(edges.block.majors(), weights, edges.block.height))
        out_weights = edges.minor_totals(weights)
        total, loops = grid.sum(weights, weights[sources == targets]).tolist()
        if graph.part.directed:
            sources, targets = (xp.concatenate(e) for e in ([sources, targets], [targets, sources]))
            weights = xp.concatenate([weights, weights])
        else:
            weights = 2 * weights
        links = link(grid, sources, targets, weights)
        return cls(grid, links, out_weights, in_weights, total, loops, resolution)

    def assess(self, labels: Array) -> Assessment:
        """On a merged level, the modularity is off by a constant."""
        grid, block = self.grid, self.links.block
        out_weights, in_weights = self._community_weights(grid, labels)
        minor_labels = self.links.minor.gather(labels)
        major_labels = self.links.along_majors(self.links.major.gather(labels))
        within = self.weights[major_labels == minor_labels[block.minors]]
        inside, expected = grid.sum(within, out_weights * in_weights).tolist()
        total = self.total or math.inf
        modularity = (inside / 2 + self.loops - self.resolution * expected / total) / total
        return Assessment(labels, minor_labels, out_weights, in_weights, modularity)

    def merge(self, labels: Array) -> tuple[Level, Array]:
        """The next level, and the number there of each vertex's community."""
        grid, links = self.grid, self.links
        used = self.used(labels)
        coarse = Grid(grid.handle, grid.world.allreduce(int(used.sum()), "max"))
        numbers = (grid.xp.cumsum(used) - 1) * grid.world.size + grid.world.rank
        (merged_into,) = grid.fetch(labels, numbers.astype("int32"))
        majors = links.along_majors(links.major.gather(merged_into))
        minors = links.minor.gather(merged_into)[links.block.minors]
        out_weights, in_weights = self._community_weights(coarse, merged_into)
        links = link(coarse, majors, minors, self.weights)
        level = Level(coarse, links, out_weights, in_weights, self.total, 0, self.resolution)
        return level, merged_into

    def used(self, labels: Array) -> Array:
        """For each slot, whether its number is among any rank's ``labels``."""
        used = self.grid.xp.zeros(self.grid.slots, bool)
        used[self.grid.send(distinct(labels))[0]] = True
        return used

    @property
    def weights(self) -> Array:
        return self.links.block.weights

    def _community_weights(self, grid: Grid, labels: Array) -> list[Array]:
        communities, codes = grid.xp.unique(labels, return_inverse=True)
        parts = (totals(codes, w, len(communities)) for w in (self.out_weights, self.in_weights))
        slots, *arrived = grid.send(communities, *parts)
        return [totals(slots, weights, grid.slots) for weights in arrived]


def link(grid: Grid, majors: Array, minors: Array, weights: Array) -> Adjacency:
    proper = majors != minors
    return Adjacency(grid, shuffle(grid, majors[proper], minors[proper], weights[proper]))
