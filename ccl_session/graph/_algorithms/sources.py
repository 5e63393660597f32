"""Chooses the sources of many searches, and splits them into batches that fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session._common.splitmix import mix
from ccl_session._common.validation import check_bool
from ccl_session.graph._algorithms.sssp import relax_until_settled
from ccl_session.graph._kernels.arrays import indptr_of, repeat
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.batches import Batch, widened
from ccl_session.graph._partition.grid import count_before
from ccl_session.graph._partition.ids import as_uint64
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.requests import mask_of
from ccl_session.graph._proxy import ByVertex, GraphProxy

# A rank's bounds on a batch. They are for a CPU, and a GPU's are this many times as high.
_DEVICE_FACTOR = 16
_MAX_CELLS = 2**18  # Beyond a vertex's first word, more cells than this would leave the cache.
_MAX_PAIRS = 2**24  # Of a vertex and a source, if each pair has a value.
_MAX_COPIED_EDGES = 2**20


def listed_vertices(proxy: GraphProxy, vertices: Any) -> ByVertex | dd.Series | None:
    """Check an optional argument that is an ID or a collection of IDs."""
    return None if vertices is None else proxy.spread_ids("the", vertices)


def listed_slots(graph: LocalGraph, ids: pd.Series | None) -> Array:
    """Return this rank's distinct, ascending slots of ``listed_vertices``, or all for None."""
    return graph.xp.flatnonzero(mask_of(graph, ids))


def uses_weights(proxy: GraphProxy, name: str, weighted: bool) -> bool:
    """Check the argument ``weighted`` of the algorithm ``name``, and return whether it matters."""
    if check_bool("weighted", weighted):
        proxy.check_non_negative_weights(name)
    return bool(weighted) and proxy.spec.weighted


def sampled_slots(graph: LocalGraph, count: int, seed: int) -> Array:
    """Return this rank's slots of the ``count`` vertices whose IDs have the least seeded hashes."""
    ids = graph.partition.id_type.to_array(graph.partition.ids, np)
    hashes = mix(mix(as_uint64(ids)) + np.random.SeedSequence(seed).generate_state(1, "uint64"))
    least = np.sort(graph.world.allgatherv(np.sort(hashes)[:count]))
    return graph.xp.asarray(np.flatnonzero(hashes <= least[count - 1]))


def bit_batches(graph: LocalGraph, slots: Array, with_values: bool) -> Iterator[Batch]:
    """Split all ranks' sources into batches for breadth-first searches."""
    grid, factor = graph.grid, 1 if graph.xp is np else _DEVICE_FACTOR
    span = max(grid.row.span, grid.col.span, 1)
    size = 64 * max(factor * _MAX_CELLS // span, 1)
    if with_values:
        size = min(size, max(factor * _MAX_PAIRS // span, 1))
    return _batches(graph, slots, size)


def copied_batches(
    graph: LocalGraph, edges: Adjacency, slots: Array
) -> Iterator[tuple[Copies, Batch]]:
    """Split all ranks' sources into batches, and give enough copies of the edges for each."""
    grid, factor = graph.grid, 1 if graph.xp is np else _DEVICE_FACTOR
    per_copy = graph.partition.stored_edges // graph.world.size + grid.row.span + grid.col.span
    copies = None
    for batch in _batches(graph, slots, max(factor * _MAX_COPIED_EDGES // max(per_copy, 1), 1)):
        copies = copies or Copies(graph, edges, batch.size)
        yield copies, batch


def _batches(graph: LocalGraph, slots: Array, size: int) -> Iterator[Batch]:
    first, total = count_before(graph.world, len(slots)), int(graph.world.allreduce(len(slots)))
    for start in range(0, total, size):
        stop = min(start + size, total)
        own = slots[max(start - first, 0) : max(stop - first, 0)]
        yield Batch(own, graph.xp.arange(len(own)) + max(first - start, 0), stop - start)
        progress(graph.grid.handle, stop, total)


class Copies:
    """Disjoint copies of a graph, in which one search by weight serves a source in each copy.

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

    def distances(self, batch: Batch) -> Array:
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
