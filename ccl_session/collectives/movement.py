"""The collectives that move data without reducing it, with equal or variable counts.

If every rank knows the sizes, a ``plan_`` function makes a plan, which is cached. Otherwise the
call is composite: its first round exchanges the sizes, and its second moves the data.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from ccl_session.backends.protocol import Array, Group, Message, messages_of
from ccl_session.backends.work import Schedule
from ccl_session.collectives import objects
from ccl_session.collectives.buffers import ArrayFormat, RecvBuffer, SendBuffer
from ccl_session.collectives.communicator_core import ArraySpec, CommunicatorCore, rows_of
from ccl_session.collectives.dispatch import NO_INPUT, Plan
from ccl_session.collectives.recorder import Call, Signature
from ccl_session.errors import CollectiveMismatchError

Counts = Iterable[int] | None
Rows = tuple[int, ...]


def plan_barrier(core: CommunicatorCore, *_: None) -> Plan:
    return Plan(core.signature("barrier"), core.group.barrier(), 0)


def broadcast(
    core: CommunicatorCore, blocking: bool, x: Any, root: int, out: Any, dtype: Any
) -> Any:
    root = core.parse_rank("root", root)
    if root != core.rank:
        x = NO_INPUT
    elif x is None:
        x = _given_at_root(out)
    if out is not None:
        return core.call(_plan_broadcast, blocking, x, out, dtype, root)
    buffers, group = core.buffers, core.group
    source = None if x is NO_INPUT else buffers.send_buffer(x, dtype)

    def rounds(call: Call) -> RecvBuffer:
        target = buffers.allocate(*_broadcast_spec(core, call, source, root))
        call.add_bytes(len(target.data))
        schedule = core.schedule(group.broadcast, len(target.data), root)
        schedule.run(call, source and source.data, target.data)
        return target

    deliver = buffers.with_release(buffers.deliver, source)
    return core.call_composite(core.signature("broadcast", root=root), rounds, blocking, deliver)


def _plan_broadcast(
    core: CommunicatorCore, x: ArraySpec | None, out: ArraySpec, root: int, *_: None
) -> Plan:
    (x or out).require_fit(out)
    signature = core.signature("broadcast", dtype=out.dtype, shape=out.shape, root=root)
    schedule = core.group.broadcast(out.nbytes, root)
    return Plan(signature, schedule, out.nbytes, out.shape, works_in_place=True)


def scatter(
    core: CommunicatorCore,
    blocking: bool,
    name: str,
    x: Any,
    counts: Counts,
    root: int,
    out: Any,
    dtype: Any,
) -> Any:
    root = core.parse_rank("root", root)
    x = _given_at_root(x) if root == core.rank else NO_INPUT
    rows = None if counts is None else core.parse_counts(counts)
    if rows is None and name == "scatterv":
        if root == core.rank:
            raise TypeError("counts must be given at the root, not None")
        if out is not None:
            raise TypeError("with out=, counts must be given on every rank, not None")
    if out is not None:
        return core.call(_plan_scatter, blocking, x, out, dtype, root, rows)
    buffers = core.buffers
    source = None if x is NO_INPUT else buffers.send_buffer(x, dtype)
    if source is not None:
        rows = _rows_to_scatter(core, source.shape, rows)

    def rounds(call: Call) -> RecvBuffer:
        shape, array_format, rows_at_root = _broadcast_spec(core, call, source, root, rows)
        if rows not in (None, rows_at_root):
            raise CollectiveMismatchError(
                f"ranks disagree on {name} on {core.name}: rank {core.rank} has "
                f"counts={list(rows or ())}, and the root has counts={list(rows_at_root)}"
            )
        part = ArraySpec(array_format.dtype, shape).with_rows(rows_at_root[core.rank])
        target = buffers.allocate(part.shape, array_format)
        call.add_bytes(len(source.data) if source else 0)
        schedule = _scatter_schedule(core, part.sizes(rows_at_root), root)
        schedule.run(call, source and source.data, target.data)
        return target

    deliver = buffers.with_release(buffers.deliver, source)
    return core.call_composite(core.signature(name, root=root), rounds, blocking, deliver)


def _plan_scatter(
    core: CommunicatorCore,
    x: ArraySpec | None,
    out: ArraySpec,
    root: int,
    counts: Rows | None,
    _: None,
) -> Plan:
    if x is None:
        rows = counts or (rows_of(out.shape),) * core.size
    else:
        rows = _rows_to_scatter(core, x.shape, counts)
    part = (x or out).with_rows(rows[core.rank])
    part.require_fit(out)
    signature = _signature(core, "scatter", part, counts, root=root)
    schedule = _scatter_schedule(core, part.sizes(rows), root)
    return Plan(signature, schedule, x.nbytes if x else 0, part.shape)


def _rows_to_scatter(core: CommunicatorCore, shape: tuple[int, ...], counts: Rows | None) -> Rows:
    return core.even_counts(shape) if counts is None else core.parse_counts(counts, rows_of(shape))


def _scatter_schedule(core: CommunicatorCore, sizes: Sequence[int], root: int) -> Schedule:
    sends = messages_of(sizes) if core.rank == root else ()
    return core.schedule(core.group.exchange, sends, _single_message(root, sizes[core.rank]))


def gatherv(
    core: CommunicatorCore,
    blocking: bool,
    x: Any,
    counts: Counts,
    root: int | None,
    out: Any,
    dtype: Any,
) -> Any:
    """Gather any number of rows at the root, or on every rank if ``root`` is None."""
    gets_result = root in (None, core.rank)
    out = out if gets_result else None
    if counts is not None or not gets_result:
        planner = plan_gather if root is None else _plan_gatherv
        given = None if counts is None else core.parse_counts(counts)
        return core.call(planner, blocking, x, out, dtype, root, given)
    source = core.buffers.send_buffer(x, dtype)
    part, result = ArraySpec.of(source), _VariableSizeResult(core, source, out, dtype)

    def rounds(call: Call) -> None:
        if root is None:
            rows = objects.gather_integers(core, call, [part.rows])[:, 0].tolist()
        else:
            rows = _gather_rows(core, part.rows, root)(call)
        call.add_bytes(part.nbytes)
        schedule = _gather_schedule(core, core.group, part.sizes(rows), root)
        schedule.run(call, result.src, result.make(sum(rows)).data)

    name, where = ("allgatherv", {}) if root is None else ("gatherv", {"root": root})
    signature = core.signature(name, dtype=part.dtype, row_shape=part.shape[1:], **where)
    deliver = core.buffers.with_release(lambda _: result.deliver(), source, result.given)
    return core.call_composite(signature, rounds, blocking, deliver)


def _plan_gatherv(
    core: CommunicatorCore,
    x: ArraySpec,
    out: ArraySpec | None,
    root: int,
    counts: Rows | None,
    _: None,
) -> Plan:
    """Plan for a rank that knows enough: any but a root without counts.

    No rank can tell whether the others have counts. So each always tells the root its number of
    rows, without waiting, and a root with counts checks them.
    """
    rows = counts or tuple(x.rows if rank == core.rank else 0 for rank in range(core.size))
    result = _gathered(core, x, out, rows)
    gather_rows = _gather_rows(core, x.rows, root)
    data = _gather_schedule(core, core.group, x.sizes(rows), root)
    expected = list(rows) if core.rank == root else []

    def rounds(call: Call, src: Array, dst: Array) -> None:
        if (found := gather_rows(call)) != expected:
            raise CollectiveMismatchError(
                f"ranks disagree on gatherv on {core.name}: the root has counts={expected}, "
                f"but the ranks have {found} rows"
            )
        data.run(call, src, dst)

    signature = core.signature("gatherv", dtype=x.dtype, row_shape=x.shape[1:], root=root)
    shape = result.shape if core.rank == root else None
    return Plan(signature, core.group.composite(rounds), x.nbytes, shape)


def _gather_rows(core: CommunicatorCore, rows: int, root: int) -> Callable[[Call], list[int]]:
    """Return a round that gives the root each rank's number of rows. It waits for no GPU."""
    schedule = _gather_schedule(core, core.group.on_host, (8,) * core.size, root)
    mine, length = np.array([rows], np.int64), core.size if core.rank == root else 0

    def run(call: Call) -> list[int]:
        everyone = np.empty(length, np.int64)
        schedule.run(call, mine, everyone)
        found: list[int] = everyone.tolist()
        return found

    return run


def plan_gather(
    core: CommunicatorCore,
    x: ArraySpec,
    out: ArraySpec | None,
    root: int | None,
    counts: Rows | None,
    _: None,
) -> Plan:
    rows = counts or (x.rows,) * core.size
    result = _gathered(core, x, out, rows)
    name, where = ("allgather", {}) if root is None else ("gather", {"root": root})
    signature = _signature(core, name, x.with_rows(x.rows), counts, **where)
    shape = result.shape if root in (None, core.rank) else None
    return Plan(signature, _gather_schedule(core, core.group, x.sizes(rows), root), x.nbytes, shape)


def _gathered(core: CommunicatorCore, x: ArraySpec, out: ArraySpec | None, rows: Rows) -> ArraySpec:
    if rows[core.rank] != x.rows:
        raise ValueError(f"counts[{core.rank}] is {rows[core.rank]}, but x has {x.rows} rows")
    result = x.with_rows(sum(rows))
    result.require_fit(out)
    return result


def _gather_schedule(
    core: CommunicatorCore, group: Group, sizes: Sequence[int], root: int | None
) -> Schedule:
    if root is None:
        return core.schedule(group.allgather, sizes)
    receives = messages_of(sizes) if core.rank == root else ()
    return core.schedule(group.exchange, _single_message(root, sizes[core.rank]), receives)


def plan_alltoall(core: CommunicatorCore, x: ArraySpec, out: ArraySpec | None, *_: None) -> Plan:
    parts = messages_of(x.sizes(core.even_counts(x.shape)))
    x.require_fit(out)
    signature = core.signature("alltoall", dtype=x.dtype, shape=x.shape)
    return Plan(signature, core.group.exchange(parts, parts), x.nbytes, x.shape)


def alltoallv(
    core: CommunicatorCore, blocking: bool, x: Any, counts: Iterable[int], out: Any, dtype: Any
) -> Any:
    exchange, source = core.group.exchange, core.buffers.send_buffer(x, dtype)
    outgoing = core.parse_counts(counts, rows_of(source.shape))
    whole, result = ArraySpec.of(source), _VariableSizeResult(core, source, out, dtype)

    def rounds(call: Call) -> list[int]:
        each = messages_of([8] * core.size)
        swap_counts = core.schedule(exchange, each, each)
        mine = np.array(outgoing, np.int64)
        incoming: list[int] = objects.run_on_host(core, call, swap_counts, mine, len(mine)).tolist()
        call.add_bytes(whole.nbytes)
        parts = (messages_of(whole.sizes(rows)) for rows in (outgoing, incoming))
        core.schedule(exchange, *parts).run(call, result.src, result.make(sum(incoming)).data)
        return incoming

    signature = core.signature("alltoallv", dtype=whole.dtype, row_shape=whole.shape[1:])
    deliver = core.buffers.with_release(lambda rows: (result.deliver(), rows), source, result.given)
    return core.call_composite(signature, rounds, blocking, deliver)


class _VariableSizeResult:
    """A result whose number of rows becomes known only during the call.

    If ``out`` turns out not to fit, the data is received into a temporary and ``deliver`` raises,
    so that the other ranks are not left waiting.
    """

    def __init__(self, core: CommunicatorCore, source: SendBuffer, out: Any, dtype: Any) -> None:
        self._buffers, self._source = core.buffers, source
        self.given = None if out is None else self._buffers.recv_buffer(out, dtype)
        self._target: RecvBuffer | None = None
        self.src = self._buffers.unaliased(source, self.given)

    def make(self, rows: int) -> RecvBuffer:
        given, array_format, shape = (
            self.given,
            self._source.array_format,
            (rows, *self._source.shape[1:]),
        )
        if given is not None and ArraySpec.of(given) == (array_format.dtype, shape):
            self._target = given
        else:
            self._target = self._buffers.allocate(shape, array_format)
        return self._target

    def deliver(self) -> Any:
        assert self._target is not None
        ArraySpec.of(self._target).require_fit(ArraySpec.of(self.given) if self.given else None)
        return self._buffers.deliver(self._target)


def _single_message(peer: int, nbytes: int) -> tuple[Message, ...]:
    return (Message(peer, 0, nbytes),) if nbytes else ()


def _given_at_root(x: Any) -> Any:
    if x is None:
        raise TypeError("x must be given at the root, not None")
    return x


def _broadcast_spec(
    core: CommunicatorCore, call: Call, source: SendBuffer | None, root: int, *more: Any
) -> Any:
    """Return the shape and format of the root's array, followed by the root's ``more``."""
    spec = cloudpickle.dumps((source.shape, tuple(source.array_format), *more)) if source else b""
    shape, array_format, *more_at_root = pickle.loads(
        objects.broadcast_bytes(core, call, spec, root)
    )
    return shape, ArrayFormat(*array_format), *more_at_root


def _signature(
    core: CommunicatorCore, name: str, part: ArraySpec, counts: Rows | None, **more: int
) -> Signature:
    if counts is None:
        return core.signature(name, dtype=part.dtype, shape=part.shape, **more)
    terms = {"dtype": part.dtype, "row_shape": part.shape[1:], "counts": counts}
    return core.signature(f"{name}v", **terms, **more)
