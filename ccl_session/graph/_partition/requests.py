"""Questions to the owners of any vertices, whose answers come back in the order of asking."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from ccl_session._common.arrays import Array, to_host
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._partition.grid import Grid, counts_per_span, exchange
from ccl_session.graph._partition.local import LocalGraph, missing_vertex_message
from ccl_session.graph._partition.ownership import split_by_owner


def ask(
    grid: Grid, answer: Callable[..., Sequence[Array]], numbers: Array, *columns: Array
) -> Sequence[Array]:
    """Have the owners of ``numbers`` run ``answer(slots, *columns)``, and return its columns.

    All ranks run ``answer`` once and together, so it may ask in its turn.
    """
    xp, world = grid.xp, grid.world
    if world.size == 1:
        return answer(numbers, *columns)
    owners = (numbers % world.size).astype(np.min_scalar_type(world.size))
    order = xp.argsort(owners, kind="stable")
    counts = counts_per_span(owners[order], 1, world.size)
    sent = (column[order] for column in (numbers // world.size, *columns))
    asked, asked_counts = exchange(world, counts, *sent)
    replies, _ = exchange(world, asked_counts, *answer(*asked))
    places = xp.empty_like(order)
    places[order] = xp.arange(len(order))
    return [column[places] for column in replies]


def numbers_of(graph: LocalGraph, ids: pd.Series, role: str) -> Array:
    """Return the numbers of the user's IDs, which may repeat. If one is absent, all ranks raise."""
    world, id_type = graph.world, graph.partition.id_type
    codes, distinct = pd.factorize(ids, use_na_sentinel=False)
    is_typed = isinstance(ids.dtype, np.dtype) and ids.dtype.kind in "iu"
    invalid = [] if is_typed and ids.dtype == id_type.dtype else id_type.invalid_ids(distinct)
    error = None
    if invalid:
        message = missing_vertex_message(role, invalid[0])
        error = ValueError(f"{message}, whose IDs are {id_type.dtype}")
    raise_on_all_ranks(world, error)

    places = pd.Series(np.arange(len(distinct)), distinct)
    parts = split_by_owner(places, id_type, graph.partition.ownership)
    asked = world.alltoall_object(parts)
    own_codes, own = pd.factorize(pd.concat(asked).index)
    slots = to_host(graph.slots_of(pd.Series(0, own), role))[own_codes]
    replies, _ = world.alltoallv(slots * world.size + world.rank, [len(part) for part in asked])
    numbers = np.empty(len(distinct), "int32")
    numbers[pd.concat(parts).to_numpy()] = replies
    return graph.xp.asarray(numbers[codes])


def mask_of(graph: LocalGraph, ids: pd.Series | None, role: str = "the") -> Array:
    """Return whether any rank has each slot's vertex in its ``ids``. None is all vertices."""
    mask = graph.full(ids is None, "bool")
    if ids is not None:
        (slots,) = graph.grid.send_to_owners(numbers_of(graph, ids, role))
        mask[slots] = True
    return mask
