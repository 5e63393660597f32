"""The distances by weight from many sources, a batch at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ccl_session._common.arrays import Array, ceil_div
from ccl_session._common.cuda import kernels_available
from ccl_session.graph._algorithms import sources
from ccl_session.graph._algorithms.sssp import relax_until_settled
from ccl_session.graph._kernels.arrays import indptr_of, repeat
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.batches import Batch, widened
from ccl_session.graph._partition.local import LocalGraph

# A rank's bound on its edges times a batch's sources. It is for a CPU, like those in `sources`.
_MAX_COPIED_EDGES = 2**20
# Bellman-Ford copies no edges, so a GPU, which needs large batches, gives it this many times more.
_UNCOPIED_FACTOR = 8
# Bellman-Ford gains by reading an edge once for this many sources, with vector instructions.
_LANES = 16
# Beyond this many rounds, a search for each source is faster. Sparser graphs seldom need fewer.
_MAX_ROUNDS, _MIN_DEGREE = 48, 5


class Copies:
    """Disjoint copies of a graph, in which one frontier serves a source in each copy.

    Copy ``c`` of slot or index ``i`` is ``i * count + c``.
    """

    def __init__(self, graph: LocalGraph, edges: Adjacency, count: int) -> None:
        self._graph, self._count = graph, count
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
        self._edges = Adjacency(block, widened(edges.major, count), widened(edges.minor, count))

    def search(self, batch: Batch) -> Array:
        """Return each slot's distances from the sources, each of which has a copy of its own."""
        partition, search = self._graph.partition, self._edges.shortest_paths()
        search.start(batch.slots * self._count + batch.places)
        mean_degree = max(partition.stored_edges / partition.num_vertices, 1)
        weight = 1 if self._edges.block.weights is None else partition.mean_weight
        relax_until_settled(self._graph, search, weight / mean_degree**2, math.inf, None)
        return search.distance.reshape(-1, self._count)


def batches_with_distances(
    graph: LocalGraph, edges: Adjacency, slots: Array
) -> Iterator[tuple[Batch, Array]]:
    """Split all ranks' sources into batches, and yield each with a table of distances or ``inf``.

    It has a row for each slot, and a column for each source. Further columns are all ``inf``.
    """
    xp, grid, partition, copies = graph.xp, graph.grid, graph.partition, None
    per_copy = max(partition.stored_edges // graph.world.size + grid.row.span + grid.col.span, 1)
    room = sources.device_factor(graph) * _MAX_COPIED_EDGES
    copied = max(room // per_copy, 1)
    uncopied = copied if xp is np else max(_UNCOPIED_FACTOR * room // per_copy, 1)
    width = ceil_div(_LANES, uncopied) * uncopied
    is_shallow = (
        (xp is np or kernels_available(xp))
        and edges.block.weights is not None
        and partition.stored_edges >= _MIN_DEGREE * partition.num_vertices
        and width <= sources.most_with_values(graph)
    )
    for wide in sources.batches(graph, slots, width if is_shallow else copied):
        table = _bellman_ford(graph, edges, wide) if is_shallow else None
        is_shallow = table is not None
        size = uncopied if is_shallow else copied
        for start in range(0, wide.size, size):
            batch = wide.part(start, start + size)
            if table is None:
                copies = copies or Copies(graph, edges, batch.size)
                yield batch, copies.search(batch)
            else:
                yield batch, xp.ascontiguousarray(table[:, start : start + size])


def _bellman_ford(graph: LocalGraph, edges: Adjacency, batch: Batch) -> Array | None:
    """Return a column of distances for each source, or None if some path has too many edges."""
    xp = graph.xp
    distances = xp.full((graph.grid.slots, batch.size), math.inf)
    distances[batch.slots, batch.places] = 0
    frontier = distances
    for _ in range(_MAX_ROUNDS):
        found = edges.min_plus(frontier)
        is_nearer = found < distances
        if not graph.world.allreduce(int(is_nearer.any()), "max"):
            return distances
        xp.minimum(distances, found, out=distances)
        frontier = xp.where(is_nearer, found, math.inf)
    return None
