"""The distances by weight from many sources, a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ccl_session._common.arrays import Array, ceil_div
from ccl_session.graph._algorithms import sources
from ccl_session.graph._algorithms.sssp import relax_until_settled
from ccl_session.graph._kernels.arrays import indptr_of, repeat
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.batches import Batch, widened
from ccl_session.graph._partition.local import LocalGraph

# A rank's bound on the copies. It is for a CPU, like those in `sources`.
_MAX_COPIED_EDGES = 2**20
# Bellman-Ford gains by reading an edge once for this many sources, with vector instructions.
_LANES = 16
# Beyond this many rounds, a search for each source is faster. Sparser graphs seldom need fewer.
_MAX_ROUNDS, _MIN_DEGREE = 48, 5


class Copies:
    """Disjoint copies of a graph, in which one frontier serves a source in each copy.

    Copy ``c`` of slot or index ``i`` is ``i * count + c``.
    """

    def __init__(self, graph: LocalGraph, edges: Adjacency, count: int) -> None:
        self._graph, self._original, self.count = graph, edges.block, count
        block = edges.block
        if count > 1:
            rows = graph.xp.arange(block.height * count)
            lengths, places = block.edges_of(rows // count)
            block = CsrBlock(
                indptr_of(lengths),
                block.indices[places] * count + repeat((rows % count).astype("int32"), lengths),
                None if block.weights is None else block.weights[places],
                block.width * count,
            )
        self.edges = Adjacency(block, widened(edges.major, count), widened(edges.minor, count))

    def sources(self, batch: Batch) -> Array:
        """Return the slots of this rank's sources, each in a copy of its own."""
        return batch.slots * self.count + batch.places

    def search(self, batch: Batch) -> Array:
        """Return the distance of each slot from the source in its copy, or ``inf``."""
        partition, search = self._graph.partition, self.edges.shortest_paths()
        search.start(self.sources(batch))
        mean_degree = max(partition.stored_edges / partition.num_vertices, 1)
        weight = 1 if self.edges.block.weights is None else partition.mean_weight
        relax_until_settled(self._graph, search, weight / mean_degree**2, math.inf, None)
        return search.distance

    def original_edges(self, rows: Array, places: Array) -> Array:
        """Return the places in the original block of the edges at ``places``, in ``rows``."""
        return self._original.indptr[rows // self.count] + places - self.edges.block.indptr[rows]


def batches_with_distances(
    graph: LocalGraph, edges: Adjacency, slots: Array
) -> Iterator[tuple[Copies, Batch, Array]]:
    """Split all ranks' sources into batches. Yield each with copies, and their slots' distances."""
    grid, partition, copies = graph.grid, graph.partition, None
    per_copy = partition.stored_edges // graph.world.size + grid.row.span + grid.col.span
    count = max(sources.device_factor(graph) * _MAX_COPIED_EDGES // max(per_copy, 1), 1)
    width = ceil_div(_LANES, count) * count
    is_shallow = (
        graph.xp is np
        and edges.block.weights is not None
        and partition.stored_edges >= _MIN_DEGREE * partition.num_vertices
        and width <= sources.most_with_values(graph)
    )
    for wide in sources.batches(graph, slots, width if is_shallow else count):
        copies = copies or Copies(graph, edges, count := min(count, wide.size))
        columns = ceil_div(wide.size, count) * count
        table = _bellman_ford(graph, edges, wide, columns) if is_shallow else None
        is_shallow = table is not None
        for start in range(0, wide.size, count):
            batch = wide.part(start, start + count)
            found = copies.search(batch) if table is None else table[:, start:][:, :count].ravel()
            yield copies, batch, found


def _bellman_ford(graph: LocalGraph, edges: Adjacency, batch: Batch, columns: int) -> Array | None:
    """Return a column of distances for each source, or None if some path has too many edges."""
    distances = np.full((graph.grid.slots, columns), math.inf)
    distances[batch.slots, batch.places] = 0
    frontier = distances
    for _ in range(_MAX_ROUNDS):
        found = edges.min_plus(frontier)
        is_nearer = (found < distances).any(axis=1)
        if not graph.world.allreduce(int(is_nearer.any()), "max"):
            return distances
        np.minimum(distances, found, out=distances)
        frontier = np.where(is_nearer[:, None], distances, math.inf)
    return None
