"""How vertices are assigned to the grid of ranks, and how their values are exchanged.

One rank owns each vertex. Inside the package, a vertex is identified in three ways:

- Its *slot* is its position in its owner's arrays. Slots are in order of falling degree, which
  keeps the most used values in cache. All ranks have the same number of slots, and the unused
  ones act as isolated vertices.
- Its *number* is ``slot * size + owner``, and means the same on all ranks.
- Its *index* is its position among the vertices of a grid row or column:
  ``member * slots + slot``.

All three depend on the grid. What must not, such as a tie, goes by the order in id_order.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ccl_session import Communicator, Handle
from ccl_session._common.arrays import Array, get_array_module, to_host

# Requests that fill more than this fraction of all indices are marked in a table, not sorted.
_DENSE_FRACTION = 1 / 16

#: Stands in for a communicator of only this rank, so that no new one has to be built.
ALONE = cast(
    Communicator, SimpleNamespace(rank=0, size=1, ranks=[0], allreduce=lambda x, op="sum": x)
)


def _pack(columns: Sequence[Array]) -> Array:
    """Pack integer and float64 columns into one message, to pay a collective's latency once."""
    if len(columns) == 1:
        return columns[0]
    packed = get_array_module(columns[0]).empty((len(columns[0]), len(columns)), "int64")
    for i, column in enumerate(columns):
        (packed.view("float64") if column.dtype.kind == "f" else packed)[:, i] = column
    return packed


def _unpack(packed: Array, like: Sequence[Array]) -> list[Array]:
    if len(like) == 1:
        return [packed]
    return [
        (packed.view("float64") if column.dtype.kind == "f" else packed)[:, i].astype(column.dtype)
        for i, column in enumerate(like)
    ]


def exchange(
    comm: Communicator, counts: Sequence[int], *columns: Array
) -> tuple[list[Array], Sequence[int]]:
    """Run one ``alltoallv`` for several columns. Return the received columns and counts."""
    if comm.size == 1:
        return list(columns), counts
    received, received_counts = comm.alltoallv(_pack(columns), counts)
    return _unpack(received, columns), received_counts


def count_before(world: Communicator, count: int) -> int:
    """Return the sum of the counts of the ranks before this one."""
    return int(world.allgather(np.array([count]))[: world.rank].sum())


def counts_per_span(ordered: Array, span: int, parts: int) -> list[int]:
    """Count the ascending values in each of ``parts`` consecutive ranges of length ``span``."""
    xp = get_array_module(ordered)
    bounds = xp.searchsorted(ordered, xp.arange(parts + 1, dtype=ordered.dtype) * span)
    return list(to_host(bounds[1:] - bounds[:-1]).tolist())


@dataclass(frozen=True)
class Axis:
    """The vertices that are owned by the ranks of one communicator, such as a grid row."""

    comm: Communicator
    slots: int
    stride: int  # The difference between consecutive members' world ranks.
    world_size: int

    @property
    def span(self) -> int:
        """The number of indices."""
        return self.comm.size * self.slots

    @property
    def own(self) -> slice:
        """The indices of this rank's slots."""
        return slice(self.comm.rank * self.slots, (self.comm.rank + 1) * self.slots)

    def all_numbers(self, xp: Any) -> Array:
        """Return the vertex number of every index."""
        numbers = xp.arange(0, self.slots * self.world_size, self.world_size, dtype="int32")
        if self.world_size == 1:
            return numbers
        return xp.concatenate([numbers + np.int32(rank) for rank in self.comm.ranks])

    def numbers(self, indices: Array) -> Array:
        """Convert indices to vertex numbers."""
        # This is slot * size + owner. Products may wrap around, but their sum fits.
        indices = indices.astype("int32", copy=False)
        per_member = np.int32(self.stride - self.slots * self.world_size)
        return indices * self.world_size + indices // self.slots * per_member + self.comm.ranks[0]

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """Return, for any vertex numbers, the first rank of their row or column and their index."""
        slots = numbers // self.world_size
        owners = numbers - slots * self.world_size
        members = owners // self.stride % self.comm.size
        return owners - members * self.stride, members * self.slots + slots

    def allgather(self, owned: Array) -> Array:
        """Turn each member's value for each slot into a value for each index."""
        return owned if self.comm.size == 1 else self.comm.allgather(owned)

    def reduce_scatter(self, partial: Array, op: str = "sum") -> Array:
        """Reduce the members' values for each index, and return those of this rank's slots."""
        return partial if self.comm.size == 1 else self.comm.reduce_scatter(partial, op)

    def gather_from_others(self, slots: Array, *values: Array) -> list[Array]:
        """Return the indices of the other members' ``slots``, and the values that go with them."""
        columns = [slots.astype("int64") + self.comm.rank * self.slots, *values]
        gathered = _unpack(self.comm.allgatherv(_pack(columns)), columns)
        others = (gathered[0] < self.own.start) | (gathered[0] >= self.own.stop)
        return [column[others] for column in gathered]

    def send_to_owners(self, indices: Array, *values: Array) -> list[Array]:
        """Send values to the owners of ascending indices. Return the received slots and values."""
        if self.comm.size == 1:
            return [indices, *values]
        counts = counts_per_span(indices, self.slots, self.comm.size)
        (indices, *arrived), _ = exchange(self.comm, counts, indices.astype("int64"), *values)
        return [indices - self.comm.rank * self.slots, *arrived]


class Grid:
    """The grid as one job sees it. It is never stored, because communicators may be rebuilt."""

    def __init__(self, handle: Handle, slots: int, xp: Any = None) -> None:
        self.handle = handle
        self.slots = slots
        self.xp = xp or handle.xp
        self.world = handle.world
        self.row = Axis(handle.row, slots, 1, handle.size)
        self.col = Axis(handle.col, slots, handle.shape[1], handle.size)
        self.all_ranks = Axis(handle.world, slots, 1, handle.size)

    def own_numbers(self) -> Array:
        rank, size = self.world.rank, self.world.size
        return self.xp.arange(rank, self.slots * size, size, dtype="int32")

    def sum(self, *values: Array) -> Array:
        """Return the sum of each array over all ranks. The result stays on the device."""
        return self.world.allreduce(self.xp.stack([v.sum(dtype="float64") for v in values]))

    def indices(self, numbers: Array) -> Array:
        """Convert vertex numbers to indices of ``all_ranks``."""
        slots = numbers // self.world.size
        return (numbers - slots * self.world.size) * self.slots + slots

    def send_to_owners(self, numbers: Array, *values: Array) -> list[Array]:
        """Send values to the owners of any vertices. Return the received slots and values."""
        indices = self.indices(numbers)
        order = self.xp.argsort(indices)
        return self.all_ranks.send_to_owners(indices[order], *(column[order] for column in values))

    def ask_owners(self, numbers: Array) -> tuple[Array, Sequence[int], Array]:
        """Tell the owners which vertices this rank needs, naming each vertex once.

        Return the slots that were requested from this rank, how many of them each rank requested,
        and the position that each of ``numbers`` will have among the replies.
        """
        xp, indices = get_array_module(numbers), self.indices(numbers)
        if len(indices) < _DENSE_FRACTION * self.all_ranks.span:
            indices, places = xp.unique(indices, return_inverse=True)
        else:
            wanted = xp.zeros(self.all_ranks.span, bool)
            wanted[indices] = True
            distinct = xp.flatnonzero(wanted).astype("int32")
            place_of = xp.empty(len(wanted), "int32")
            place_of[distinct] = xp.arange(len(distinct), dtype="int32")
            indices, places = distinct, place_of[indices]
        counts = counts_per_span(indices, self.slots, self.world.size)
        (asked,), asked_counts = exchange(self.world, counts, indices)
        return asked - self.world.rank * self.slots, asked_counts, places

    def fetch(self, numbers: Array, *owned: Array) -> list[Array]:
        """Return the owners' values of the ``owned`` arrays for any vertices."""
        if self.world.size == 1:
            return [column[numbers] for column in owned]
        asked, counts, places = self.ask_owners(numbers)
        answers, _ = exchange(self.world, counts, *(column[asked] for column in owned))
        return [column[places] for column in answers]

    def enumerate_selected(self, chosen: Array) -> Array:
        """Number the chosen slots of all ranks consecutively from 0, in rank order."""
        return self.xp.cumsum(chosen) - 1 + count_before(self.world, int(chosen.sum()))
