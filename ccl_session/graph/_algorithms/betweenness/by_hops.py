"""Brandes's algorithm for a batch of sources, over the levels of their breadth-first searches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._partition.batches import Batch, BitFrontier, LevelProduct, levels
from ccl_session.graph._partition.local import LocalGraph

# Only ratios of path counts matter, so they are scaled to use float64's negative exponents too.
# The limits leave room to divide the number of vertices by a count.
_ONE_PATH = 2.0**-990
_MAX_PATHS = 2.0**1010


@dataclass(frozen=True)
class Totals:
    """Sums over the sources so far."""

    vertices: Array  # By slot.
    endpoints: bool  # Whether ``vertices`` counts the ends of a path.
    edges: Array | None  # For each edge of ``graph.outgoing.block``.


def add_by_hops(graph: LocalGraph, batch: Batch, totals: Totals) -> bool:
    """Add the batch's dependencies. If there are too many paths, add nothing and return False."""
    stack = _count_paths(graph, batch)
    if stack is None:
        return False
    xp, words, kernels = graph.xp, batch.words, graph.outgoing.kernels
    sum_successors = LevelProduct(graph.outgoing, words)
    after, shares = None, None
    while stack:
        cells, masks, paths = stack.pop()
        level, slots = BitFrontier(cells, masks), cells // words
        if after is None:
            sums = xp.zeros(len(paths))
        else:
            factors = None if totals.edges is None else paths
            sums = sum_successors(level, after, shares, factors, totals.edges)
        # A source's own dependency is the number of vertices that it reaches.
        if stack or totals.endpoints:
            kernels.add_runs(totals.vertices, slots, level.starts, paths * sums)
        if stack and totals.endpoints:
            xp.add.at(totals.vertices, slots, level.sizes().astype("float64"))
        # This is (1 + dependency) / paths, which a predecessor gets for each of its own paths.
        after, shares = level, sums + 1 / paths
    return True


def _count_paths(graph: LocalGraph, batch: Batch) -> list[tuple[Array, Array, Array]] | None:
    """Return each level's cells, masks and numbers of shortest paths, unless those overflow."""
    sum_predecessors = LevelProduct(graph.incoming, batch.words)
    search = levels(graph.world, graph.outgoing, batch)
    before, paths = next(search), graph.xp.full(len(batch.slots), _ONE_PATH)
    stack, most = [(before.cells, before.masks, paths)], 0.0
    for level in search:
        with np.errstate(over="ignore"):
            paths = sum_predecessors(level, before, paths)
        stack.append((level.cells, level.masks, paths))
        before, most = level, graph.xp.maximum(most, paths.max()) if len(paths) else most
    return stack if graph.world.allreduce(float(most), "max") <= _MAX_PATHS else None
