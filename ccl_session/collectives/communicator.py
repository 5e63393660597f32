"""The collectives as a job calls them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile
from typing import Any, NoReturn, cast, overload

from ccl_session.backends.protocol import Group
from ccl_session.collectives import movement, objects, point_to_point, reductions
from ccl_session.collectives.communicator_core import CommunicatorCore
from ccl_session.collectives.context import Context
from ccl_session.collectives.dispatch import NO_INPUT, as_integer
from ccl_session.collectives.flight_recorder import fingerprint
from ccl_session.collectives.ops import OpLike
from ccl_session.collectives.requests import Request

#: Whether a call blocks.
_WAIT, _START = True, False
#: The ranks of each colour, in their new order.
_Table = tuple[tuple[int, tuple[int, ...]], ...]


class Communicator:
    """A group of ranks that call collectives together, in one order.

    Roots and peers are ranks of this communicator. Arrays are split and joined along axis 0, and
    counts are in rows. A call returns its result and leaves ``x`` alone; with ``out=`` it writes
    there, and ``out=x`` is allowed. ``dtype=`` says what a buffer of unsigned integers holds, for
    types such as fp8 of which CuPy has no arrays.

    Each collective has a non-blocking twin, named with an ``i``, that takes the same arguments and
    returns a `Request`. It takes its place in the order when it is called, and matches the
    blocking form on other ranks.
    """

    def __init__(self, context: Context, name: str, label: str, group: Group) -> None:
        self._core = CommunicatorCore(context, name, label, group)
        self._splits: dict[_Table, Communicator | None] = {}

    @property
    def rank(self) -> int:
        return self._core.rank

    @property
    def size(self) -> int:
        return self._core.size

    @property
    def ranks(self) -> list[int]:
        """The members' world ranks."""
        return list(self._core.ranks)

    @property
    def native_handle(self) -> int | None:
        """The non-blocking ``ncclComm_t``, valid for this job. None on a host backend."""
        self._core.raise_if_aborted()
        return self._core.group.native_handle()

    def __repr__(self) -> str:
        return f"<Communicator {self._core.name}: rank {self.rank} of {self.size}>"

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
        return self._core.call(reductions.plan_allreduce, _WAIT, x, out, dtype, op, emulate)

    def iallreduce(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request:
        """Start `allreduce`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `allreduce`.
        """
        return cast(
            Request, self._core.call(reductions.plan_allreduce, _START, x, out, dtype, op, emulate)
        )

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
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return core.call(reductions.plan_reduce, _WAIT, x, out, dtype, op, emulate, root)

    def ireduce(
        self,
        x: Any,
        op: OpLike = "sum",
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request:
        """Start `reduce`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `reduce`.
        """
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return cast(
            Request, core.call(reductions.plan_reduce, _START, x, out, dtype, op, emulate, root)
        )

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
        return self._core.call(reductions.plan_reduce_scatter, _WAIT, x, out, dtype, op, emulate)

    def ireduce_scatter(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request:
        """Start `reduce_scatter`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `reduce_scatter`.
        """
        return cast(
            Request,
            self._core.call(reductions.plan_reduce_scatter, _START, x, out, dtype, op, emulate),
        )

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
        rows = self._core.parse_counts(counts)
        return self._core.call(
            reductions.plan_reduce_scatter, _WAIT, x, out, dtype, op, emulate, rows
        )

    def ireduce_scatterv(
        self,
        x: Any,
        counts: Iterable[int],
        op: OpLike = "sum",
        *,
        out: Any = None,
        dtype: Any = None,
        emulate: bool = False,
    ) -> Request:
        """Start `reduce_scatterv`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `reduce_scatterv`.
        """
        rows = self._core.parse_counts(counts)
        return cast(
            Request,
            self._core.call(
                reductions.plan_reduce_scatter, _START, x, out, dtype, op, emulate, rows
            ),
        )

    def broadcast(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """The root's ``x``. Others may pass None; ``out=`` on every rank saves a round."""
        return movement.broadcast(self._core, _WAIT, x, root, out, dtype)

    def ibroadcast(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Request:
        """Start `broadcast`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `broadcast`.
        """
        return cast(Request, movement.broadcast(self._core, _START, x, root, out, dtype))

    def scatter(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """An equal share of the rows of the root's ``x``. Others may pass None."""
        return movement.scatter(self._core, _WAIT, "scatter", x, None, root, out, dtype)

    def iscatter(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Request:
        """Start `scatter`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `scatter`.
        """
        return cast(
            Request, movement.scatter(self._core, _START, "scatter", x, None, root, out, dtype)
        )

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
        return movement.scatter(self._core, _WAIT, "scatterv", x, counts, root, out, dtype)

    def iscatterv(
        self,
        x: Any,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
    ) -> Request:
        """Start `scatterv`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `scatterv`.
        """
        return cast(
            Request, movement.scatter(self._core, _START, "scatterv", x, counts, root, out, dtype)
        )

    def allgather(self, x: Any, *, out: Any = None, dtype: Any = None) -> Any:
        """Everyone's ``x``, of one shape, joined in rank order. A scalar is one row."""
        return self._core.call(movement.plan_gather, _WAIT, x, out, dtype)

    def iallgather(self, x: Any, *, out: Any = None, dtype: Any = None) -> Request:
        """Start `allgather`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `allgather`.
        """
        return cast(Request, self._core.call(movement.plan_gather, _START, x, out, dtype))

    def allgatherv(
        self, x: Any, counts: Iterable[int] | None = None, *, out: Any = None, dtype: Any = None
    ) -> Any:
        """Everyone's rows, however many. ``counts`` on every rank saves a round."""
        return movement.gatherv(self._core, _WAIT, x, counts, None, out, dtype)

    def iallgatherv(
        self, x: Any, counts: Iterable[int] | None = None, *, out: Any = None, dtype: Any = None
    ) -> Request:
        """Start `allgatherv`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `allgatherv`.
        """
        return cast(Request, movement.gatherv(self._core, _START, x, counts, None, out, dtype))

    def gather(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Any:
        """As ``allgather``, at the root. Returns None elsewhere."""
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return core.call(movement.plan_gather, _WAIT, x, out, dtype, root)

    def igather(self, x: Any, root: int = 0, *, out: Any = None, dtype: Any = None) -> Request:
        """Start `gather`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `gather`.
        """
        core = self._core
        root = core.parse_rank("root", root)
        out = out if root == core.rank else None
        return cast(Request, core.call(movement.plan_gather, _START, x, out, dtype, root))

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
        root = self._core.parse_rank("root", root)
        return movement.gatherv(self._core, _WAIT, x, counts, root, out, dtype)

    def igatherv(
        self,
        x: Any,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: Any = None,
        dtype: Any = None,
    ) -> Request:
        """Start `gatherv`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `gatherv`.
        """
        root = self._core.parse_rank("root", root)
        return cast(Request, movement.gatherv(self._core, _START, x, counts, root, out, dtype))

    def alltoall(self, x: Any, *, out: Any = None, dtype: Any = None) -> Any:
        """Sends each rank an equal share of the rows, and joins what arrives in rank order."""
        return self._core.call(movement.plan_alltoall, _WAIT, x, out, dtype)

    def ialltoall(self, x: Any, *, out: Any = None, dtype: Any = None) -> Request:
        """Start `alltoall`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `alltoall`.
        """
        return cast(Request, self._core.call(movement.plan_alltoall, _START, x, out, dtype))

    def alltoallv(
        self, x: Any, counts: Iterable[int], *, out: Any = None, dtype: Any = None
    ) -> tuple[Any, list[int]]:
        """Sends rank ``r`` the next ``counts[r]`` rows. Returns what arrived, and its counts."""
        return cast(
            "tuple[Any, list[int]]", movement.alltoallv(self._core, _WAIT, x, counts, out, dtype)
        )

    def ialltoallv(
        self, x: Any, counts: Iterable[int], *, out: Any = None, dtype: Any = None
    ) -> Request:
        """Start `alltoallv`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `alltoallv`.
        """
        return cast(Request, movement.alltoallv(self._core, _START, x, counts, out, dtype))

    def send(self, x: Any, dest: int, *, dtype: Any = None) -> None:
        """Sends to the ``recv`` or ``sendrecv`` of ``dest``. It may wait for that call."""
        dest = self._core.parse_rank("dest", dest)
        self._core.call(point_to_point.plan_sendrecv, _WAIT, x, None, dtype, dest)

    def recv(self, out: Any, source: int, *, dtype: Any = None) -> Any:
        """Fills ``out`` with the next message of ``source``, of the same type and count."""
        source = self._core.parse_rank("source", source)
        return self._core.call(
            point_to_point.plan_sendrecv, _WAIT, NO_INPUT, out, dtype, None, source
        )

    def sendrecv(self, x: Any, dest: int, out: Any, source: int, *, dtype: Any = None) -> Any:
        """Sends and receives at once, so that ranks in a ring do not wait for each other."""
        dest, source = self._core.parse_rank("dest", dest), self._core.parse_rank("source", source)
        return self._core.call(point_to_point.plan_sendrecv, _WAIT, x, out, dtype, dest, source)

    def isend(self, x: Any, dest: int, tag: int = 0, *, dtype: Any = None) -> Request:
        """Starts sending to the ``irecv`` of ``dest`` with this tag."""
        return cast(Request, point_to_point.isend(self._core, x, dest, tag, dtype))

    def irecv(self, out: Any, source: int, tag: int = 0, *, dtype: Any = None) -> Request:
        """Starts receiving from the ``isend`` of ``source`` with this tag."""
        return cast(Request, point_to_point.irecv(self._core, out, source, tag, dtype))

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._core.call(movement.plan_barrier, _WAIT, NO_INPUT, None, None)

    def ibarrier(self) -> Request:
        """Start `barrier`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `barrier`.
        """
        return cast(Request, self._core.call(movement.plan_barrier, _START, NO_INPUT, None, None))

    def broadcast_object(self, obj: Any, root: int = 0) -> Any:
        """The root's object, by pickle."""
        return objects.broadcast_object(self._core, _WAIT, obj, root)

    def ibroadcast_object(self, obj: Any, root: int = 0) -> Request:
        """Start `broadcast_object`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `broadcast_object`.
        """
        return cast(Request, objects.broadcast_object(self._core, _START, obj, root))

    def allgather_object(self, obj: Any) -> list[Any]:
        """Everyone's object, by pickle, in rank order."""
        return cast("list[Any]", objects.allgather_object(self._core, _WAIT, obj))

    def iallgather_object(self, obj: Any) -> Request:
        """Start `allgather_object`, whose parameters it takes.

        Returns
        -------
        Request
            Its ``wait`` gives the result of `allgather_object`.
        """
        return cast(Request, objects.allgather_object(self._core, _START, obj))

    @overload
    def split(self, color: int, key: int = 0) -> Communicator: ...

    @overload
    def split(self, color: int | None, key: int = 0) -> Communicator | None: ...

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """The ranks of my colour, ordered by key, then by rank. The colour None joins nothing.

        The same split again, in this job or a later one, builds nothing.
        """
        mine = [color is not None, 0 if color is None else as_integer("color", color)]
        mine.append(as_integer("key", key))
        entries = self._core.call_composite(
            self._core.signature("split.colors"),
            lambda call: objects.gather_integers(self._core, call, mine).tolist(),
        )
        parts = defaultdict(list)
        for rank in sorted(range(self.size), key=lambda rank: entries[rank][2]):
            if entries[rank][0]:
                parts[entries[rank][1]].append(rank)
        table = tuple(sorted((color, tuple(ranks)) for color, ranks in parts.items()))
        if table not in self._splits:
            group = self._make_group([ranks for _, ranks in table])
            suffix = f".split{len(self._splits) + 1}"
            name, label = (
                f"{self._core.name}{suffix}[{int(mine[1])}]",
                self._core.label + suffix,
            )
            context = self._core.context
            self._splits[table] = Communicator(context, name, label, group) if group else None
        return self._splits[table]

    def _make_group(self, parts: Sequence[Sequence[int]]) -> Group | None:
        core = self._core
        group: Group | None = core.call_composite(
            core.signature("split"), lambda call: core.group.split(call, parts)
        )
        return group

    def _rebind(self, group: Group) -> None:
        """Moves onto rebuilt connections, with the splits that all ranks had completed."""
        self._core.bind(group)
        everyone = self.allgather_object(list(map(fingerprint, self._splits)))
        shared = takewhile(lambda prints: len(set(prints)) == 1, zip(*everyone, strict=False))
        # All at once, as this rebuild may itself be cut short.
        self._splits = dict(islice(self._splits.items(), len(list(shared))))
        for table, child in self._splits.items():
            new = self._make_group([ranks for _, ranks in table])
            if child is not None and new is not None:
                child._rebind(new)
