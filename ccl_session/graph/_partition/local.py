"""The partition of a graph that a rank stores, and a job's interface to it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ccl_session import Handle
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.grid import Grid, count_before
from ccl_session.graph._partition.ids import Ids, IdType, exchange_ids
from ccl_session.graph._partition.ownership import Ownership, split_by_owner

# On so few ranks, each one needs so many of the IDs that asking for them by number is slower.
_MAX_RANKS_TO_GATHER_IDS = 4


@dataclass
class GraphPartition:
    """What a rank keeps in ``handle.state``. An undirected graph stores each edge both ways."""

    directed: bool
    id_type: IdType
    ownership: Ownership
    ids: pd.Series  # By slot.
    loops: Array  # By slot: whether the vertex has a loop.
    first_row: int  # The row label, in a result, of this rank's first vertex.
    num_vertices: int
    stored_edges: int  # On all ranks.
    mean_weight: float
    incoming: CsrBlock
    outgoing: CsrBlock | None = None
    out_lists: Any = None  # Sampling's copy of the edges, at their sources' owners.

    @cached_property
    def decoded_ids(self) -> Array:
        """The result of ``to_output`` for encoded IDs, which is too slow to repeat in each job."""
        return self.id_type.to_output(self.ids)


class LocalGraph:
    """The first argument of an algorithm's job.

    It is made for each job, on the job thread, and only borrows the rank's partition, so never
    store it. Per-vertex arrays have a value for each *slot*, which grid.py explains. ``incoming``
    and ``outgoing`` have the primitives on edges, and ``grid`` those on vertices. All ranks must
    call ``slots_of``, ``by_slot``, ``ids_of``, ``fetch_ids`` and ``row_labels`` together.
    """

    def __init__(self, handle: Handle, partition: GraphPartition) -> None:
        self.partition = partition
        self.xp = handle.xp
        self.world = handle.world
        self.grid = Grid(handle, len(partition.loops))
        self.incoming = Adjacency(partition.incoming, self.grid.col, self.grid.row)

    @property
    def outgoing(self) -> Adjacency:
        """The out-edges. The first use transposes the block locally, and keeps the result."""
        if not self.partition.directed:
            return self.incoming
        if self.partition.outgoing is None:
            self.partition.outgoing = self.incoming.transposed_block()
        return Adjacency(self.partition.outgoing, self.grid.row, self.grid.col)

    def full(self, value: float, dtype: str = "float64") -> Array:
        """Return an array with ``value`` for every vertex, and zero in the unused slots."""
        values = self.xp.zeros(self.grid.slots, dtype)
        values[: len(self.partition.ids)] = value
        return values

    def slots_of(self, values: pd.Series, role: str) -> Array:
        """Return the slots of the IDs in ``values.index``, which this rank should own.

        If any rank was given an ID that is not in the graph, all ranks raise.
        """
        slots = np.full(len(values), -1)
        if len(values) == 1:  # A comparison is many times faster than hashing every ID.
            slots[:] = np.flatnonzero(self.partition.ids == values.index[0]).max(initial=-1)
        elif len(values):
            rows = values.index.get_indexer(self.partition.ids)
            named = np.flatnonzero(rows >= 0)
            slots[rows[named]] = named
        absent = self.partition.id_type.to_objects(pd.Series(values.index[slots < 0][:1])).tolist()
        raise_on_all_ranks(
            self.world, ValueError(missing_vertex_message(role, absent[0])) if absent else None
        )
        return self.xp.asarray(slots)

    def by_id(self, values: Array) -> pd.Series:
        """Return this rank's values by vertex ID, a form that does not depend on the grid."""
        ids = self.partition.ids
        return pd.Series(to_host(values)[: len(ids)], pd.Index(ids), copy=False)

    def by_slot(self, parts: Iterable[pd.Series]) -> Array:
        """Undo ``by_id``, whichever ranks now have its results. All ranks must call this."""
        id_type, ownership = self.partition.id_type, self.partition.ownership
        splits = [split_by_owner(part, id_type, ownership) for part in parts]
        outgoing = ([split[rank] for split in splits] for rank in range(self.world.size))
        own = pd.concat(itertools.chain.from_iterable(self.world.alltoall_object(outgoing)))
        values = self.full(0, own.dtype.name)
        values[self.slots_of(own, "the checkpoint's")] = self.xp.asarray(own.to_numpy())
        return values

    def ids_of(self, numbers: Array) -> Any:
        """Return the IDs of any vertex numbers, as a nullable array: ``NO_VERTEX`` becomes null."""
        numbers, ids, id_type = to_host(numbers), self.partition.ids, self.partition.id_type
        absent, size = numbers == NO_VERTEX, self.world.size
        is_plain = isinstance(id_type.dtype, np.dtype) and not id_type.is_text
        if is_plain and size <= _MAX_RANKS_TO_GATHER_IDS:
            by_slot = np.zeros(self.grid.slots, id_type.dtype)
            by_slot[: len(ids)] = ids.to_numpy()
            by_number = self.grid.all_ranks.allgather(by_slot).reshape(size, -1).T.ravel()
            return pd.arrays.IntegerArray(by_number.take(numbers, mode="clip"), absent)
        answers, places = self.fetch_ids(numbers[~absent])
        rows = np.full(len(numbers), -1)
        rows[~absent] = places
        shown = id_type.to_output(pd.Series(answers), nullable=True)
        return shown.take(rows, allow_fill=True, fill_value=pd.NA if id_type.is_encoded else None)

    def fetch_ids(self, numbers: Array) -> tuple[Ids, Array]:
        """Return the distinct IDs of a host array of numbers, and each number's place in them."""
        asked, counts, places = self.grid.ask_owners(numbers)
        own = self.partition.id_type.to_array(self.partition.ids, np)
        return exchange_ids(self.world, own.take(asked), counts), places

    def row_labels(self, rows: int) -> pd.RangeIndex:
        """Return the positions of this rank's ``rows`` among those of all ranks."""
        first = count_before(self.world, rows)
        return pd.RangeIndex(first, first + rows)

    def result(self, **columns: Any) -> pd.DataFrame:
        """Return this rank's rows of an algorithm's result, which keep the given columns."""
        ids, first = self.partition.ids, self.partition.first_row
        id_type = self.partition.id_type
        shown = self.partition.decoded_ids if id_type.is_encoded else id_type.to_output(ids)
        table = {"vertex": shown.copy()}
        for name, values in columns.items():
            on_device = isinstance(values, self.xp.ndarray)
            table[name] = (to_host(values) if on_device else values)[: len(ids)]
        return as_frame(table, pd.RangeIndex(first, first + len(ids)))


def as_frame(columns: dict[str, Any], index: pd.Index) -> pd.DataFrame:
    """Make a frame whose objects stay objects, even if this rank's are all strings or dates."""
    series = {name: pd.Series(v, index, v.dtype, copy=False) for name, v in columns.items()}
    return pd.DataFrame(series, index, copy=False)


def missing_vertex_message(role: str, vertex: object) -> str:
    return f"{role} vertex {vertex!r} is not in the graph"
