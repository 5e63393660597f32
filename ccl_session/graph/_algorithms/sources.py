"""Chooses the sources of many searches, and splits them into batches that fit in memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session._common.splitmix import mix
from ccl_session._common.validation import check_bool
from ccl_session.graph._partition.batches import Batch
from ccl_session.graph._partition.grid import count_before
from ccl_session.graph._partition.ids import as_uint64
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.requests import mask_of
from ccl_session.graph._proxy import ByVertex, GraphProxy

# A rank's bounds on a batch. They are for a CPU, and a GPU's are this many times as high.
_DEVICE_FACTOR = 16
_MAX_CELLS = 2**18  # Beyond a vertex's first word, more cells than this would leave the cache.
_MAX_PAIRS = 2**24  # Of a vertex and a source, if each pair has a value.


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


def device_factor(graph: LocalGraph) -> int:
    return 1 if graph.xp is np else _DEVICE_FACTOR


def most_with_values(graph: LocalGraph) -> int:
    """Return the most sources in a batch that has a value for each vertex and source."""
    return max(device_factor(graph) * _MAX_PAIRS // _span(graph), 1)


def bit_batches(graph: LocalGraph, slots: Array, with_values: bool) -> Iterator[Batch]:
    """Split all ranks' sources into batches for breadth-first searches."""
    size = 64 * max(device_factor(graph) * _MAX_CELLS // _span(graph), 1)
    return batches(graph, slots, min(size, most_with_values(graph)) if with_values else size)


def batches(graph: LocalGraph, slots: Array, size: int) -> Iterator[Batch]:
    first, total = count_before(graph.world, len(slots)), int(graph.world.allreduce(len(slots)))
    for start in range(0, total, size):
        stop = min(start + size, total)
        own = slots[max(start - first, 0) : max(stop - first, 0)]
        yield Batch(own, graph.xp.arange(len(own)) + max(first - start, 0), stop - start)
        progress(graph.grid.handle, stop, total)


def _span(graph: LocalGraph) -> int:
    return max(graph.grid.row.span, graph.grid.col.span, 1)
