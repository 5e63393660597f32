"""Renumbering: every vertex ID gets an owner and a number.

A rank only ever holds the IDs in its own input and those that it owns.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccl_session import Communicator
from ccl_session._common.arrays import Array
from ccl_session.graph._partition.arrays import NO_VERTEX
from ccl_session.graph._partition.ids import exchange_ids, hash_ids, owners


@dataclass(frozen=True)
class RenumberMap:
    """The result of renumbering on one rank.

    ``sources``, ``targets`` and ``vertices`` hold codes, which are valid only on this rank.
    """

    sources: Array
    targets: Array
    vertices: Array
    numbers: Array  # By code.
    hashes: Array  # By code.
    owned: pd.Series  # This rank's IDs, by slot.
    slots: int


def renumber(
    world: Communicator, sources: pd.Series, targets: pd.Series, vertices: pd.Series
) -> RenumberMap:
    codes, ids = _encode([sources, targets, vertices])
    uses = np.bincount(codes[0], minlength=len(ids)) + np.bincount(codes[1], minlength=len(ids))
    seen = uses > 0
    seen[codes[2]] = True
    numbers, hashes = np.zeros(len(ids), "int32"), np.zeros(len(ids), "uint64")
    seen_ids = pd.Series(ids[seen])
    hashes[seen] = hash_ids(seen_ids)
    numbers[seen], owned, slots = _request_numbers(world, seen_ids, hashes[seen], uses[seen])
    return RenumberMap(codes[0], codes[1], codes[2], numbers, hashes, owned, slots)


def too_many_vertices() -> ValueError:
    return ValueError(f"the graph has too many vertices: the limit is about {NO_VERTEX:,}")


def _encode(columns: list[pd.Series]) -> tuple[list[Array], pd.Index]:
    """Return each column as integer codes, and the ID of each code."""
    lengths = [len(column) for column in columns]
    if columns[0].dtype == "int64":
        # Small integers can be their own codes, which is several times faster than hashing.
        arrays = [column.to_numpy() for column in columns]
        largest = max(int(array.view("uint64").max(initial=0)) for array in arrays)
        if largest < sum(lengths):
            return arrays, pd.RangeIndex(largest + 1)
    codes, ids = pd.factorize(pd.concat(columns, ignore_index=True), size_hint=1)
    return np.split(codes, np.cumsum(lengths[:-1])), ids


def _request_numbers(
    world: Communicator, seen: pd.Series, hashes: Array, uses: Array
) -> tuple[Array, pd.Series, int]:
    """Ask the owners for the numbers of the distinct IDs in this rank's input.

    ``uses`` counts each ID's occurrences. Return the IDs' numbers, the IDs that this rank owns in
    slot order, and the number of slots on each rank.
    """
    destinations = owners(hashes, world.size)
    order = np.argsort(destinations, kind="stable")
    counts = np.bincount(destinations, minlength=world.size).tolist()
    asked = exchange_ids(world, seen.take(order), counts)
    asked_uses, asked_counts = world.alltoallv(uses[order], counts)

    # Sorted first, so that slots don't depend on how the input was partitioned.
    codes, owned = pd.factorize(asked, sort=True)
    by_degree = np.argsort(-np.bincount(codes, asked_uses), kind="stable")
    slots = max(1, world.allreduce(len(owned), "max"))
    if slots * world.size > NO_VERTEX:
        raise too_many_vertices()
    own_numbers = np.empty(len(owned), "int32")
    own_numbers[by_degree] = np.arange(len(owned)) * world.size + world.rank

    numbers = np.empty(len(seen), "int32")
    numbers[order] = world.alltoallv(own_numbers[codes], asked_counts)[0]
    return numbers, pd.Series(owned.take(by_degree)), slots
