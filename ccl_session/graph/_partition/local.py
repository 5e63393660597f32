"""A graph as one rank keeps it, and as a job on that rank sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ccl_session import Handle
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.arrays import NO_VERTEX
from ccl_session.graph._partition.block import Block
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.ids import IdType, exchange_ids


@dataclass
class Part:
    """What stays in ``handle.state``. An undirected graph holds each edge both ways."""

    directed: bool
    id_type: IdType
    ids: pd.Series  # By slot.
    loops: Array  # By slot: whether the vertex has one.
    first_row: int  # Of this rank's vertices in a result.
    num_vertices: int
    incoming: Block
    outgoing: Block | None = None


class LocalGraph:
    """The first argument of an algorithm's job. Per-vertex arrays have a value for each slot."""

    def __init__(self, handle: Handle, part: Part) -> None:
        self.part = part
        self.xp = handle.xp
        self.world = handle.world
        self.grid = Grid(handle, len(part.loops))
        self.incoming = Adjacency(self.grid, part.incoming)

    @property
    def outgoing(self) -> Adjacency:
        """Made on first use, without communication, and kept."""
        if not self.part.directed:
            return self.incoming
        if self.part.outgoing is None:
            self.part.outgoing = self.part.incoming.transpose()
        return Adjacency(self.grid, self.part.outgoing)

    def full(self, value: float, dtype: str = "float64") -> Array:
        """``value`` for every vertex, and zero in the unused slots."""
        values = self.xp.zeros(self.grid.slots, dtype)
        values[: len(self.part.ids)] = value
        return values

    def slots_of(self, values: pd.Series, role: str) -> Array:
        """The slots of the IDs in the index. All ranks raise if one of them doesn't own an ID."""
        rows = values.index.get_indexer(self.part.ids)
        named = np.flatnonzero(rows >= 0)
        slots = np.full(len(values), -1)
        slots[rows[named]] = named
        absent = values.index[slots < 0][:1].tolist()
        raise_on_all_ranks(
            self.world, ValueError(absent_vertex(role, absent[0])) if absent else None
        )
        return self.xp.asarray(slots)

    def ids_of(self, numbers: Array) -> Any:
        """The IDs of any vertices, in nullable form: ``NO_VERTEX`` gives null."""
        present = numbers != NO_VERTEX
        asked, counts, places = self.grid.ask(numbers[present])
        answers = exchange_ids(self.world, self.part.ids.take(to_host(asked)), counts)
        rows = np.full(len(numbers), -1)
        rows[to_host(present)] = to_host(places)
        return self.part.id_type.show(answers, nullable=True).take(rows, allow_fill=True)

    def result(self, **columns: Any) -> pd.DataFrame:
        """This rank's rows of an algorithm's result."""
        ids, first = self.part.ids, self.part.first_row
        table = {"vertex": self.part.id_type.show(ids)}
        for name, values in columns.items():
            on_device = isinstance(values, self.xp.ndarray)
            table[name] = (to_host(values) if on_device else values)[: len(ids)]
        return pd.DataFrame(table, index=pd.RangeIndex(first, first + len(ids)))


def absent_vertex(role: str, vertex: object) -> str:
    return f"{role} vertex {vertex!r} is not in the graph"
