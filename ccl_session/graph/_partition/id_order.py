"""The order of the vertices by ID, which unlike their numbers is the same on every grid."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pandas as pd

from ccl_session import Communicator
from ccl_session._common.arrays import Array, get_array_module
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._partition.local import LocalGraph

_T = TypeVar("_T")

_SAMPLES_PER_RANK = 64


@dataclass(frozen=True)
class IdOrder:
    """A vertex's *ordinal* is its position among all the sorted IDs. Unused slots come last."""

    ordinals: Array  # int32, by slot.
    numbers: Array  # int32, by ordinal.

    @classmethod
    def of(cls, graph: LocalGraph, ids: pd.Series) -> IdOrder:
        """Sort by ``ids``, which has this rank's IDs in some form, by slot."""
        xp, everyone = graph.xp, graph.grid.all_ranks
        unused = everyone.slots - len(ids)
        before = graph.world.allgather(np.array([unused]))[: graph.world.rank].sum()
        last = graph.partition.num_vertices + before + np.arange(unused)
        if pd.api.types.is_integer_dtype(ids.dtype):
            used = _sort_integers(graph.world, graph.partition.id_type.to_array(ids, xp))
        else:
            used = xp.asarray(_sample_sort(graph.world, ids))
        ordinals = xp.concatenate([used, xp.asarray(last)]).astype("int32")
        numbers = xp.empty(everyone.span, "int32")
        numbers[everyone.allgather(ordinals)] = everyone.all_numbers(xp)
        return cls(ordinals, numbers)


def _sort_integers(world: Communicator, ids: Array) -> Array:
    """Like ``_sample_sort``, but every rank sorts them all, on its GPU if it has one."""
    xp, first = get_array_module(ids), world.allgather(np.array([len(ids)]))[: world.rank].sum()
    order = xp.argsort(world.allgatherv(ids))
    positions = xp.empty_like(order)
    positions[order] = xp.arange(len(order))
    return positions[first : first + len(ids)]


def _sample_sort(world: Communicator, ids: pd.Series) -> Array:
    """Return the position of each of this rank's IDs among those of all ranks."""

    def comparing(work: Callable[[], _T]) -> _T:
        error = None
        try:
            result = work()
        except TypeError as cause:
            error = TypeError(f"the vertex IDs must have an order, but {cause}")
        raise_on_all_ranks(world, error)
        return result

    def join(parts: list[pd.Series]) -> pd.Series:
        return pd.concat(parts, ignore_index=True)

    order = comparing(lambda: ids.array.argsort())
    ids = ids.take(order).reset_index(drop=True)
    samples = join(world.allgather_object(ids.iloc[:: len(ids) // _SAMPLES_PER_RANK + 1]))
    if samples.empty:
        return order
    chosen = np.arange(1, world.size) * len(samples) // world.size
    cuts = comparing(lambda: ids.searchsorted(samples.sort_values().take(chosen).array))
    parts = world.alltoall_object([ids.iloc[a:b] for a, b in pairwise([0, *cuts, len(ids)])])
    merged = comparing(lambda: join(parts).array.argsort(kind="stable"))
    first = world.allgather(np.array([len(merged)]))[: world.rank].sum()
    positions, found = np.empty(len(merged), "int64"), np.empty(len(ids), "int64")
    positions[merged] = first + np.arange(len(merged))
    found[order] = world.alltoallv(positions, [len(part) for part in parts])[0]
    return found
