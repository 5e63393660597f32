"""Renumbering: every vertex ID gets an owner and a number.

A rank only ever holds the IDs in its own input and those that it owns. Integers are renumbered
where their arrays are, on the host or the GPU.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccl_session import Communicator
from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._kernels.arrays import NO_VERTEX, pack_keys, scatter_sum
from ccl_session.graph._partition.grid import counts_per_span, exchange
from ccl_session.graph._partition.ids import Ids, as_uint64, exchange_ids
from ccl_session.graph._partition.ownership import Ownership, local_ranges

# Every rank pays for the slots of the rank with the most vertices.
_MAX_VERTEX_IMBALANCE = 1.5


class Codes(NamedTuple):
    """Columns of IDs as int64 positions in ``ids``, which are valid only on this rank."""

    sources: Array
    targets: Array
    vertices: Array
    ids: Ids


@dataclass(frozen=True)
class RenumberMap:
    """The result of renumbering on one rank."""

    numbers: Array  # By code.
    owned: pd.Series  # This rank's IDs, by slot.
    slots: int
    ownership: Ownership


def renumber(world: Communicator, codes: Codes) -> RenumberMap:
    sources, targets, vertices, ids = codes
    xp = get_array_module(sources)
    uses = xp.zeros(len(ids))
    for column in sources, targets:
        get_kernels(xp).tally(column, uses)
    is_seen = uses > 0
    is_seen[vertices] = True
    seen = xp.flatnonzero(is_seen)

    candidates = [Ownership(world.size)]
    may_have_ranges = world.size > 1 and not isinstance(ids, pd.Series)
    if may_have_ranges and (ranges := local_ranges(world, ids, uses, sources, targets)):
        candidates.insert(0, ranges)
    numbers = xp.zeros(len(ids), "int32")
    for ownership in candidates:
        numbers[seen], owned = _request_numbers(world, ownership, ids.take(seen), uses[seen])
        counts = world.allgather(np.array([len(owned)]))
        if counts.max() <= _MAX_VERTEX_IMBALANCE * counts.mean():
            break
    slots = max(1, int(counts.max()))
    if slots * world.size > NO_VERTEX:
        raise too_many_vertices()
    return RenumberMap(numbers, owned, slots, ownership)


def too_many_vertices() -> ValueError:
    return ValueError(f"the graph has too many vertices: the limit is about {NO_VERTEX:,}")


def encode(columns: list[Ids]) -> Codes:
    """Convert the columns of sources, targets and vertices to codes."""
    lengths = [len(column) for column in columns]
    if isinstance(columns[0], pd.Series):
        codes, index = pd.factorize(pd.concat(columns, ignore_index=True), size_hint=1)
        ids = pd.Series(index)
    else:
        # Small integers can be their own codes, which is several times faster than hashing.
        xp = get_array_module(columns[0])
        largest = max(
            (int(as_uint64(column).max()) for column in columns if len(column)), default=0
        )
        if largest <= sum(lengths):
            ids = xp.arange(largest + 1, dtype=columns[0].dtype)
            sources, targets, vertices = (column.view("int64") for column in columns)
            return Codes(sources, targets, vertices, ids)
        if xp is np:
            codes, ids = pd.factorize(np.concatenate(columns), size_hint=1)
        else:
            ids, codes = xp.unique(xp.concatenate(columns), return_inverse=True)
    first, second = lengths[0], lengths[0] + lengths[1]
    return Codes(codes[:first], codes[first:second], codes[second:], ids)


def _request_numbers(
    world: Communicator, ownership: Ownership, seen: Ids, uses: Array
) -> tuple[Array, pd.Series]:
    """Ask the owners for the numbers of the distinct IDs in this rank's input.

    ``uses`` counts each ID's occurrences. Return the IDs' numbers, and the IDs that this rank owns
    in slot order.
    """
    xp = get_array_module(uses)
    destinations = ownership.owners(seen)
    order = xp.argsort(destinations, kind="stable")
    counts = counts_per_span(destinations[order], 1, world.size)
    asked = exchange_ids(world, seen.take(order), counts)
    (asked_uses,), asked_counts = exchange(world, counts, uses[order])

    # Sorted first, so that slots don't depend on how the input was partitioned.
    if isinstance(asked, pd.Series):
        codes, owned = pd.factorize(asked, sort=True)
    else:
        owned, codes = xp.unique(asked, return_inverse=True)
    degrees = xp.minimum(scatter_sum(codes, asked_uses, len(owned)), NO_VERTEX)
    by_degree = xp.sort(pack_keys(NO_VERTEX - degrees, xp.arange(len(owned)))) & 0xFFFFFFFF
    own_numbers = xp.empty(len(owned), "int32")
    own_numbers[by_degree] = (xp.arange(len(owned)) * world.size + world.rank).astype("int32")

    numbers = xp.empty(len(seen), "int32")
    numbers[order] = exchange(world, asked_counts, own_numbers[codes])[0][0]
    owned = owned.take(by_degree)
    return numbers, pd.Series(owned if isinstance(owned, pd.Index) else to_host(owned))
