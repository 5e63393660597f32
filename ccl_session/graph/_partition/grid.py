"""Where vertices live on the grid of ranks, and how their values travel.

A vertex has three names inside the package:

- Its *slot* at its owner. Slots are in order of falling degree, which keeps the most used
  values in cache. Every rank has ``slots`` of them; the unused ones are isolated vertices.
- Its *number*, ``slot * size + owner``, the same on all ranks.
- Its *index* along a grid row or column, ``member * slots + slot``.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ccl_session import Communicator, Handle
from ccl_session._common.arrays import Array, get_array_module, to_host


def _pack(columns: Sequence[Array]) -> Array:
    """Integer and float64 columns as one message, since each call costs a round of latency."""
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
    """``alltoallv`` of several columns."""
    if comm.size == 1:
        return list(columns), counts
    received, received_counts = comm.alltoallv(_pack(columns), counts)
    return _unpack(received, columns), received_counts


def counts_per_span(ordered: Array, span: int, parts: int) -> list[int]:
    """How many of the ascending values lie in each of ``parts`` ranges of length ``span``."""
    xp = get_array_module(ordered)
    bounds = xp.searchsorted(ordered, xp.arange(parts + 1, dtype=ordered.dtype) * span)
    return list(to_host(bounds[1:] - bounds[:-1]).tolist())


@dataclass(frozen=True)
class Axis:
    """The vertices that the members of this rank's grid row, or column, own."""

    comm: Communicator
    slots: int
    stride: int  # From one member's world rank to the next.
    world_size: int

    @property
    def span(self) -> int:
        return self.comm.size * self.slots

    def numbers(self, indices: Array) -> Array:
        members = indices // self.slots
        owners = members * self.stride + self.comm.ranks[0]
        return ((indices - members * self.slots) * self.world_size + owners).astype("int32")

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        """For any vertices: the first rank of the row or column they are in, and their index."""
        slots = numbers // self.world_size
        owners = numbers - slots * self.world_size
        members = owners // self.stride % self.comm.size
        return owners - members * self.stride, members * self.slots + slots

    def gather(self, owned: Array) -> Array:
        """From a value for each slot to a value for each index."""
        return owned if self.comm.size == 1 else self.comm.allgather(owned)

    def reduce(self, partial: Array, op: str = "sum") -> Array:
        """From every member's value for each index to one value for each slot."""
        return partial if self.comm.size == 1 else self.comm.reduce_scatter(partial, op)

    def share(self, slots: Array, *values: Array) -> list[Array]:
        """The sparse ``gather``: the indices of every member's ``slots``, and their values."""
        columns = [slots.astype("int64") + self.comm.rank * self.slots, *values]
        if self.comm.size == 1:
            return columns
        return _unpack(self.comm.allgatherv(_pack(columns)), columns)

    def deliver(self, indices: Array, *values: Array) -> list[Array]:
        """Sends values for ascending indices to the owners. Gives the slots and their values."""
        counts = counts_per_span(indices, self.slots, self.comm.size)
        (indices, *arrived), _ = exchange(self.comm, counts, indices.astype("int64"), *values)
        return [indices - self.comm.rank * self.slots, *arrived]


class Grid:
    """One job's view of the ranks. It is never stored, as communicators may be rebuilt."""

    def __init__(self, handle: Handle, slots: int) -> None:
        self.handle = handle
        self.slots = slots
        self.xp = handle.xp
        self.world = handle.world
        self.row = Axis(handle.row, slots, 1, handle.size)
        self.col = Axis(handle.col, slots, handle.shape[1], handle.size)
        self.everyone = Axis(handle.world, slots, 1, handle.size)

    def own_numbers(self) -> Array:
        return self.xp.arange(self.slots, dtype="int32") * self.world.size + self.world.rank

    def sum(self, *values: Array) -> Array:
        """The sums of these arrays over all ranks, left on the device."""
        return self.world.allreduce(self.xp.stack([v.sum(dtype="float64") for v in values]))

    def send(self, numbers: Array, *values: Array) -> list[Array]:
        """Sends values to the owners of any vertices. Gives the slots and their values."""
        _, indices = self.everyone.locate(numbers)
        order = self.xp.argsort(indices)
        return self.everyone.deliver(indices[order], *(column[order] for column in values))

    def ask(self, numbers: Array) -> tuple[Array, Sequence[int], Array]:
        """Tells owners which vertices this rank wants to know of, each only once.

        Gives the slots asked of this rank, how many by each rank, and where each of ``numbers``
        will be among the answers.
        """
        indices, places = self.xp.unique(self.everyone.locate(numbers)[1], return_inverse=True)
        counts = counts_per_span(indices, self.slots, self.world.size)
        (asked,), asked_counts = exchange(self.world, counts, indices)
        return asked - self.world.rank * self.slots, asked_counts, places

    def fetch(self, numbers: Array, *owned: Array) -> list[Array]:
        """The owners' values for any vertices."""
        asked, counts, places = self.ask(numbers)
        answers, _ = exchange(self.world, counts, *(column[asked] for column in owned))
        return [column[places] for column in answers]

    def count_off(self, chosen: Array) -> Array:
        """For each chosen slot, its place among the chosen of all ranks."""
        counts = self.world.allgather(self.xp.full(1, int(chosen.sum()), "int64"))
        return self.xp.cumsum(chosen) - 1 + counts[: self.world.rank].sum()
