"""The collectives that move data without computing, in their even and uneven forms.

A call whose sizes every rank knows has a cached plan. In the others, a first round tells them.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from ccl_session.backends.protocol import Message, messages_of
from ccl_session.backends.work import Schedule
from ccl_session.collectives import objects
from ccl_session.collectives.buffers import Form, Source, Target
from ccl_session.collectives.caller import Caller, Layout, rows_of
from ccl_session.collectives.dispatch import NO_INPUT, Plan
from ccl_session.collectives.recorder import Call, Signature
from ccl_session.errors import CollectiveMismatchError

Counts = Iterable[int] | None
Rows = tuple[int, ...]


def plan_barrier(caller: Caller, *_: None) -> Plan:
    return Plan(caller.signature("barrier"), caller.group.barrier(), 0)


def broadcast(caller: Caller, blocking: bool, x: Any, root: int, out: Any, dtype: Any) -> Any:
    root = caller.peer("root", root)
    if root != caller.rank:
        x = NO_INPUT
    elif x is None:
        x = _given_at_root(out)
    if out is not None:
        return caller.call(_plan_broadcast, blocking, x, out, dtype, root)
    buffers, group = caller.buffers, caller.group
    source = None if x is NO_INPUT else buffers.read(x, dtype)

    def rounds(call: Call) -> Target:
        target = buffers.new(*_share_layout(caller, call, source, root))
        call.add_bytes(len(target.data))
        schedule = caller.schedule(group.broadcast, len(target.data), root)
        schedule.run(call, source and source.data, target.data)
        return target

    deliver = buffers.releasing(buffers.deliver, source)
    return caller.perform(caller.signature("broadcast", root=root), rounds, blocking, deliver)


def _plan_broadcast(caller: Caller, x: Layout | None, out: Layout, root: int, *_: None) -> Plan:
    (x or out).require_fit(out)
    signature = caller.signature("broadcast", dtype=out.dtype, shape=out.shape, root=root)
    schedule = caller.group.broadcast(out.nbytes, root)
    return Plan(signature, schedule, out.nbytes, out.shape, works_in_place=True)


def scatter(
    caller: Caller,
    blocking: bool,
    name: str,
    x: Any,
    counts: Counts,
    root: int,
    out: Any,
    dtype: Any,
) -> Any:
    root = caller.peer("root", root)
    x = _given_at_root(x) if root == caller.rank else NO_INPUT
    rows = None if counts is None else caller.counts(counts)
    if rows is None and name == "scatterv":
        if root == caller.rank:
            raise TypeError("counts must be given at the root, not None")
        if out is not None:
            raise TypeError("with out=, counts must be given on every rank, not None")
    if out is not None:
        return caller.call(_plan_scatter, blocking, x, out, dtype, root, rows)
    buffers = caller.buffers
    source = None if x is NO_INPUT else buffers.read(x, dtype)
    if source is not None:
        rows = _rows_to_scatter(caller, source.shape, rows)

    def rounds(call: Call) -> Target:
        shape, form, rows_at_root = _share_layout(caller, call, source, root, rows)
        if rows not in (None, rows_at_root):
            raise CollectiveMismatchError(
                f"ranks disagree on {name} on {caller.name}: rank {caller.rank} has "
                f"counts={list(rows or ())}, and the root has counts={list(rows_at_root)}"
            )
        part = Layout(form.dtype, shape).with_rows(rows_at_root[caller.rank])
        target = buffers.new(part.shape, form)
        call.add_bytes(len(source.data) if source else 0)
        schedule = _scatter_schedule(caller, part.sizes(rows_at_root), root)
        schedule.run(call, source and source.data, target.data)
        return target

    deliver = buffers.releasing(buffers.deliver, source)
    return caller.perform(caller.signature(name, root=root), rounds, blocking, deliver)


def _plan_scatter(
    caller: Caller, x: Layout | None, out: Layout, root: int, counts: Rows | None, _: None
) -> Plan:
    if x is None:
        rows = counts or (rows_of(out.shape),) * caller.size
    else:
        rows = _rows_to_scatter(caller, x.shape, counts)
    part = (x or out).with_rows(rows[caller.rank])
    part.require_fit(out)
    signature = _signature(caller, "scatter", part, counts, root=root)
    schedule = _scatter_schedule(caller, part.sizes(rows), root)
    return Plan(signature, schedule, x.nbytes if x else 0, part.shape)


def _rows_to_scatter(caller: Caller, shape: tuple[int, ...], counts: Rows | None) -> Rows:
    return caller.even_counts(shape) if counts is None else caller.counts(counts, rows_of(shape))


def _scatter_schedule(caller: Caller, sizes: Sequence[int], root: int) -> Schedule:
    sends = messages_of(sizes) if caller.rank == root else ()
    return caller.schedule(caller.group.exchange, sends, _whole(root, sizes[caller.rank]))


def gatherv(
    caller: Caller, blocking: bool, x: Any, counts: Counts, root: int | None, out: Any, dtype: Any
) -> Any:
    """To every rank if ``root`` is None."""
    gets_result = root in (None, caller.rank)
    out = out if gets_result else None
    if counts is not None:
        return caller.call(plan_gather, blocking, x, out, dtype, root, caller.counts(counts))
    source = caller.buffers.read(x, dtype)
    part, result = Layout.of(source), _LateResult(caller, source, out, dtype)

    def rounds(call: Call) -> None:
        rows = objects.gather_integers(caller, call, [part.rows])[:, 0].tolist()
        call.add_bytes(part.nbytes)
        dst = result.make(sum(rows)).data if gets_result else None
        _gather_schedule(caller, part.sizes(rows), root).run(call, result.src, dst)

    name, where = ("allgatherv", {}) if root is None else ("gatherv", {"root": root})
    signature = caller.signature(name, dtype=part.dtype, rows_of=part.shape[1:], **where)
    deliver = caller.buffers.releasing(lambda _: result.deliver(), source, result.given)
    return caller.perform(signature, rounds, blocking, deliver)


def plan_gather(
    caller: Caller, x: Layout, out: Layout | None, root: int | None, counts: Rows | None, _: None
) -> Plan:
    rows = counts or (x.rows,) * caller.size
    if rows[caller.rank] != x.rows:
        raise ValueError(f"counts[{caller.rank}] is {rows[caller.rank]}, but x has {x.rows} rows")
    result = x.with_rows(sum(rows))
    result.require_fit(out)
    name, where = ("allgather", {}) if root is None else ("gather", {"root": root})
    signature = _signature(caller, name, x.with_rows(x.rows), counts, **where)
    shape = result.shape if root in (None, caller.rank) else None
    return Plan(signature, _gather_schedule(caller, x.sizes(rows), root), x.nbytes, shape)


def _gather_schedule(caller: Caller, sizes: Sequence[int], root: int | None) -> Schedule:
    if root is None:
        return caller.schedule(caller.group.allgather, sizes)
    receives = messages_of(sizes) if caller.rank == root else ()
    return caller.schedule(caller.group.exchange, _whole(root, sizes[caller.rank]), receives)


def plan_alltoall(caller: Caller, x: Layout, out: Layout | None, *_: None) -> Plan:
    parts = messages_of(x.sizes(caller.even_counts(x.shape)))
    x.require_fit(out)
    signature = caller.signature("alltoall", dtype=x.dtype, shape=x.shape)
    return Plan(signature, caller.group.exchange(parts, parts), x.nbytes, x.shape)


def alltoallv(
    caller: Caller, blocking: bool, x: Any, counts: Iterable[int], out: Any, dtype: Any
) -> Any:
    exchange, source = caller.group.exchange, caller.buffers.read(x, dtype)
    outgoing = caller.counts(counts, rows_of(source.shape))
    whole, result = Layout.of(source), _LateResult(caller, source, out, dtype)

    def rounds(call: Call) -> list[int]:
        each = messages_of([8] * caller.size)
        swap_counts = caller.schedule(exchange, each, each)
        mine = np.array(outgoing, np.int64)
        incoming: list[int] = objects.run_on_host(
            caller, call, swap_counts, mine, len(mine)
        ).tolist()
        call.add_bytes(whole.nbytes)
        parts = (messages_of(whole.sizes(rows)) for rows in (outgoing, incoming))
        caller.schedule(exchange, *parts).run(call, result.src, result.make(sum(incoming)).data)
        return incoming

    signature = caller.signature("alltoallv", dtype=whole.dtype, rows_of=whole.shape[1:])
    deliver = caller.buffers.releasing(lambda rows: (result.deliver(), rows), source, result.given)
    return caller.perform(signature, rounds, blocking, deliver)


class _LateResult:
    """A result whose rows are counted during the call.

    If ``out`` turns out not to fit, the data goes elsewhere and ``deliver`` raises, so that the
    other ranks are not left waiting.
    """

    def __init__(self, caller: Caller, source: Source, out: Any, dtype: Any) -> None:
        self._buffers, self._source = caller.buffers, source
        self.given = None if out is None else self._buffers.open(out, dtype)
        self._target: Target | None = None
        self.src = self._buffers.apart(source, self.given)

    def make(self, rows: int) -> Target:
        given, form, shape = self.given, self._source.form, (rows, *self._source.shape[1:])
        if given is not None and Layout.of(given) == (form.dtype, shape):
            self._target = given
        else:
            self._target = self._buffers.new(shape, form)
        return self._target

    def deliver(self) -> Any:
        if self._target is None:
            return None
        Layout.of(self._target).require_fit(Layout.of(self.given) if self.given else None)
        return self._buffers.deliver(self._target)


def _whole(peer: int, nbytes: int) -> tuple[Message, ...]:
    return (Message(peer, 0, nbytes),) if nbytes else ()


def _given_at_root(x: Any) -> Any:
    if x is None:
        raise TypeError("x must be given at the root, not None")
    return x


def _share_layout(caller: Caller, call: Call, source: Source | None, root: int, *more: Any) -> Any:
    layout = cloudpickle.dumps((source.shape, tuple(source.form), *more)) if source else b""
    shape, form, *more_at_root = pickle.loads(objects.broadcast_bytes(caller, call, layout, root))
    return shape, Form(*form), *more_at_root


def _signature(
    caller: Caller, name: str, part: Layout, counts: Rows | None, **more: int
) -> Signature:
    if counts is None:
        return caller.signature(name, dtype=part.dtype, shape=part.shape, **more)
    terms = {"dtype": part.dtype, "rows_of": part.shape[1:], "counts": counts}
    return caller.signature(f"{name}v", **terms, **more)
