"""The collectives as a job calls them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import Any, NoReturn, overload

from ccl_session.backends.protocol import Group
from ccl_session.collectives import messages, movement, reducing
from ccl_session.collectives.caller import Caller, whole_number
from ccl_session.collectives.context import Context
from ccl_session.collectives.journal import fingerprint
from ccl_session.collectives.ops import OpLike
from ccl_session.collectives.requests import Request

#: The ranks of each colour, in their new order.
_Table = tuple[tuple[int, tuple[int, ...]], ...]


class Communicator:
    """A group of ranks that call collectives together, in one order.

    Roots and peers are ranks of this communicator. Arrays are split and joined along axis 0, and
    counts are in rows. A call returns its result and leaves ``x`` alone; with ``out=`` it writes
    there, and ``out=x`` is allowed. ``dtype=`` says what a buffer of unsigned integers holds, for
    types such as fp8 of which CuPy has no arrays.
    """

    def __init__(self, context: Context, name: str, label: str, group: Group) -> None:
        self._caller = Caller(context, name, label, group)
        self._splits: dict[_Table, Communicator | None] = {}

    @property
    def rank(self) -> int:
        return self._caller.rank

    @property
    def size(self) -> int:
        return self._caller.size

    @property
    def ranks(self) -> list[int]:
        """The members' world ranks."""
        return list(self._caller.ranks)

    @property
    def native_handle(self) -> int | None:
        """The non-blocking ``ncclComm_t``, valid for this job. None on a host backend."""
        if self._caller.alarm.error is not None:
            self._caller.refuse()
        return self._caller.group.native_handle()

    def __repr__(self) -> str:
        return f"<Communicator {self._caller.name}: rank {self.rank} of {self.size}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator belongs to its rank, and cannot be pickled")

    def allreduce(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Any:
        """Combines everyone's ``x``, and gives each rank the same bits."""
        if dtype is None:
            result = self._caller.repeats.again("allreduce", op, x, out)
            if result is not None:
                return result
        return reducing.allreduce(self._caller, x, op, out, dtype, emulate)

    def reduce(
        self,
        x: Any,
        op: OpLike = "sum",
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Any:
        """Combines everyone's ``x`` at the root. Returns None elsewhere."""
        root = self._caller.peer("root", root)
        return reducing.reduce(self._caller, x, op, root, out, dtype, emulate)

    def reduce_scatter(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Any:
        """Combines everyone's ``x``, and gives each rank an equal share of the rows."""
        return reducing.reduce_scatter(self._caller, x, None, op, out, dtype, emulate)

    def reduce_scatterv(
        self,
        x: Any,
        counts: Iterable[int],
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Any:
        """Combines everyone's ``x``, and gives rank ``r`` the next ``counts[r]`` rows."""
        rows = self._caller.counts(counts)
        return reducing.reduce_scatter(self._caller, x, rows, op, out, dtype, emulate)

    def broadcast(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """The root's ``x``. Others may pass None; ``out=`` on every rank saves a round."""
        return movement.broadcast(self._caller, x, self._caller.peer("root", root), out, dtype)

    def scatter(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """An equal share of the rows of the root's ``x``. Others may pass None."""
        root = self._caller.peer("root", root)
        return movement.scatter(self._caller, "scatter", x, None, root, out, dtype)

    def scatterv(
        self,
        x: Any,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
    ) -> Any:
        """``counts[rank]`` rows of the root's ``x``. Others may pass None for ``x``."""
        root = self._caller.peer("root", root)
        return movement.scatter(self._caller, "scatterv", x, counts, root, out, dtype)

    def allgather(self, x: Any, *, out: Any = None, dtype: Any = None) -> Any:
        """Everyone's ``x``, of one shape, joined in rank order. A scalar is one row."""
        return movement.gather(self._caller, "allgather", x, None, None, out, dtype)

    def allgatherv(
        self, x: Any, counts: Iterable[int] | None = None, *, out: Any = None, dtype: Any = None
    ) -> Any:
        """Everyone's rows, however many. ``counts`` on every rank saves a round."""
        return movement.gather(self._caller, "allgatherv", x, counts, None, out, dtype)

    def gather(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """As ``allgather``, at the root. Returns None elsewhere."""
        root = self._caller.peer("root", root)
        return movement.gather(self._caller, "gather", x, None, root, out, dtype)

    def gatherv(
        self,
        x: Any,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
    ) -> Any:
        """As ``allgatherv``, at the root. Returns None elsewhere."""
        root = self._caller.peer("root", root)
        return movement.gather(self._caller, "gatherv", x, counts, root, out, dtype)

    def alltoall(self, x: Any, *, out: Any = None, dtype: Any = None) -> Any:
        """Sends each rank an equal share of the rows, and joins what arrives in rank order."""
        return movement.alltoall(self._caller, x, out, dtype)

    def alltoallv(
        self, x: Any, counts: Iterable[int], *, out: Any = None, dtype: Any = None
    ) -> tuple[Any, list[int]]:
        """Sends rank ``r`` the next ``counts[r]`` rows. Returns what arrived, and its counts."""
        return movement.alltoallv(self._caller, x, counts, out, dtype)

    def send(self, x: Any, dest: int, *, dtype: Any = None) -> None:
        """Sends to the ``recv`` or ``sendrecv`` of ``dest``. It may wait for that call."""
        messages.sendrecv(self._caller, x, self._caller.peer("dest", dest), None, None, dtype)

    def recv(self, out: Any, source: int, *, dtype: Any = None) -> Any:
        """Fills ``out`` with the next message of ``source``, of the same type and count."""
        source = self._caller.peer("source", source)
        return messages.sendrecv(self._caller, None, None, out, source, dtype)

    def sendrecv(self, x: Any, dest: int, out: Any, source: int, *, dtype: Any = None) -> Any:
        """Sends and receives at once, so that ranks in a ring do not wait for each other."""
        dest, source = self._caller.peer("dest", dest), self._caller.peer("source", source)
        return messages.sendrecv(self._caller, x, dest, out, source, dtype)

    def isend(self, x: Any, dest: int, tag: int = 0, *, dtype: Any = None) -> Request:
        """Starts sending to the ``irecv`` of ``dest`` with this tag."""
        return messages.isend(self._caller, x, self._caller.peer("dest", dest), tag, dtype)

    def irecv(self, out: Any, source: int, tag: int = 0, *, dtype: Any = None) -> Request:
        """Starts receiving from the ``isend`` of ``source`` with this tag."""
        return messages.irecv(self._caller, out, self._caller.peer("source", source), tag, dtype)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._caller.perform(self._caller.signature("barrier"), 0, self._caller.group.barrier)

    def broadcast_object(self, obj: Any, root: int = 0) -> Any:
        """The root's object, by pickle."""
        root = self._caller.peer("root", root)
        return movement.broadcast_object(self._caller, "broadcast_object", obj, root)

    def allgather_object(self, obj: Any) -> list[Any]:
        """Everyone's object, by pickle, in rank order."""
        return movement.allgather_object(self._caller, obj)

    @overload
    def split(self, color: int, key: int = 0) -> Communicator: ...

    @overload
    def split(self, color: int | None, key: int = 0) -> Communicator | None: ...

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """The ranks of my colour, ordered by key, then by rank. The colour None joins nothing.

        The same split again, in this job or a later one, builds nothing.
        """
        mine = [color is not None, 0 if color is None else whole_number("color", color)]
        entries = movement.allgather_integers(
            self._caller, "split.colors", [*mine, whole_number("key", key)]
        ).tolist()
        parts = defaultdict(list)
        for rank in sorted(range(self.size), key=lambda rank: entries[rank][2]):
            if entries[rank][0]:
                parts[entries[rank][1]].append(rank)
        table = tuple(sorted((color, tuple(ranks)) for color, ranks in parts.items()))
        if table not in self._splits:
            group = self._make_group([ranks for _, ranks in table])
            suffix = f".split{len(self._splits) + 1}"
            name, label = (
                f"{self._caller.name}{suffix}[{int(mine[1])}]",
                self._caller.label + suffix,
            )
            context = self._caller.context
            self._splits[table] = Communicator(context, name, label, group) if group else None
        return self._splits[table]

    def _make_group(self, parts: Sequence[Sequence[int]]) -> Group | None:
        caller = self._caller
        group: Group | None = caller.perform(
            caller.signature("split"), 0, caller.group.split, parts
        )
        return group

    def _rebind(self, group: Group) -> None:
        """Moves onto rebuilt connections, with the splits that all ranks had completed."""
        self._caller.bind(group)
        everyone = movement.allgather_object(self._caller, list(map(fingerprint, self._splits)))
        shared = takewhile(lambda prints: len(set(prints)) == 1, zip(*everyone, strict=False))
        # All at once, as this rebuild may itself be cut short.
        self._splits = dict(islice(self._splits.items(), len(list(shared))))
        for table, child in self._splits.items():
            new = self._make_group([ranks for _, ranks in table])
            if child is not None and new is not None:
                child._rebind(new)
