"""The order of the vertices by ID, which unlike their numbers is the same on every grid."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from ccl_session import Communicator
from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._partition.grid import count_before
from ccl_session.graph._partition.local import LocalGraph

_SAMPLES_PER_RANK = 64


@dataclass(frozen=True)
class IdOrder:
    """A vertex's *ordinal* is its position among all the sorted IDs. Unused slots come last.

    Encoded IDs are sorted by their bytes.
    """

    ordinals: Array  # int32, by slot.
    numbers: Array  # int32, by ordinal.

    @classmethod
    def of(cls, graph: LocalGraph) -> IdOrder:
        """Sort the graph's IDs. All ranks must call this."""
        xp, everyone, partition = graph.xp, graph.grid.all_ranks, graph.partition
        ids = partition.id_type.to_array(partition.ids, xp)
        sort = _sample_sort if partition.id_type.is_text else _sort_integers
        used, unused = xp.asarray(sort(graph.world, ids)), everyone.slots - len(ids)
        last = partition.num_vertices + count_before(graph.world, unused) + xp.arange(unused)
        ordinals = xp.concatenate([used, last]).astype("int32")
        numbers = xp.empty(everyone.span, "int32")
        numbers[everyone.allgather(ordinals)] = everyone.all_numbers(xp)
        return cls(ordinals, numbers)

    def ids(self, graph: LocalGraph, ordinals: Array) -> Any:
        """Return a column of IDs, of the type that ``vertex`` has. All ranks must call this."""
        return graph.ids_of(self.numbers[ordinals]).astype(graph.partition.id_type.dtype)


def _sort_integers(world: Communicator, ids: Array) -> Array:
    """Like ``_sample_sort``, but every rank sorts them all, on its GPU if it has one."""
    xp, first = get_array_module(ids), count_before(world, len(ids))
    order = xp.argsort(world.allgatherv(ids))
    positions = xp.empty_like(order)
    positions[order] = xp.arange(len(order))
    return positions[first : first + len(ids)]


def _sample_sort(world: Communicator, ids: pd.Series) -> Array:
    """Return the position of each of this rank's IDs among those of all ranks."""
    order = ids.array.argsort()
    ids = ids.take(order).reset_index(drop=True)
    own_samples = ids.take(np.arange(0, len(ids), len(ids) // _SAMPLES_PER_RANK + 1))
    samples = pd.concat(world.allgather_object(own_samples), ignore_index=True)
    if samples.empty:
        return order
    chosen = np.arange(1, world.size) * len(samples) // world.size
    cuts = ids.searchsorted(samples.sort_values().take(chosen).array)
    parts = world.alltoall_object([ids.iloc[a:b] for a, b in pairwise([0, *cuts, len(ids)])])
    merged = pd.concat(parts, ignore_index=True).array.argsort()
    positions, found = np.empty(len(merged), "int64"), np.empty(len(ids), "int64")
    positions[merged] = count_before(world, len(merged)) + np.arange(len(merged))
    found[order] = world.alltoallv(positions, [len(part) for part in parts])[0]
    return found
