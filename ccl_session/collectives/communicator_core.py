"""The implementation behind a ``Communicator``: argument checks, signatures and staging."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ccl_session.backends.protocol import Array, Group
from ccl_session.backends.work import AbortSignal, Schedule
from ccl_session.collectives import tensors
from ccl_session.collectives.buffers import RecvBuffer, SendBuffer
from ccl_session.collectives.channels import Channel, ChannelEnd
from ccl_session.collectives.checking import with_tag_check
from ccl_session.collectives.context import Context
from ccl_session.collectives.dispatch import NO_INPUT, Dispatcher, Plan
from ccl_session.collectives.dtypes import DType
from ccl_session.collectives.flight_recorder import fingerprint
from ccl_session.collectives.ops import ON_PAIRS, CustomOp
from ccl_session.collectives.recorder import Call, Signature
from ccl_session.collectives.reduction_strategies import choose_reduction
from ccl_session.errors import StaleCommunicatorError

_MAX_CACHED = 256


class ArraySpec(NamedTuple):
    """The dtype and shape of an array, which is all that a plan may depend on."""

    dtype: DType
    shape: tuple[int, ...]

    @classmethod
    def of(cls, buffer: SendBuffer | RecvBuffer) -> ArraySpec:
        return cls(buffer.array_format.dtype, buffer.shape)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def with_rows(self, rows: int) -> ArraySpec:
        return ArraySpec(self.dtype, (rows, *self.shape[1:]))

    def sizes(self, rows: Iterable[int]) -> tuple[int, ...]:
        """Return the bytes in each of these numbers of rows."""
        row_bytes = self.row_bytes
        return tuple(count * row_bytes for count in rows)

    def require_fit(self, out: ArraySpec | None) -> None:
        """Raise if ``out`` is given and has another shape or dtype."""
        if out is not None and out.shape != self.shape:
            raise ValueError(f"out has shape {out.shape}, but the result has shape {self.shape}")
        if out is not None and out.dtype != self.dtype:
            raise TypeError(f"out has dtype {out.dtype}, but the result has {self.dtype}")


def _show(name: str, value: object) -> str:
    if name == "row_shape":
        return f"shape=({', '.join(['*', *map(str, value)])})"  # type: ignore[call-overload]
    return f"{name}={list(value) if name == 'counts' else value}"  # type: ignore[call-overload]


def _as_range(ranks: tuple[int, ...]) -> Sequence[int]:
    """Return evenly spaced ranks as a range, which is smaller to send to the scheduler."""
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return spaced if tuple(spaced) == ranks else ranks


class CommunicatorCore(Dispatcher):
    """The state of one communicator, and the Python half of its dispatcher.

    It owns the backend's group and the caches of signatures, reduction strategies and schedules.
    Planners receive it as ``core``. Every thread that makes calls uses it, and so does the helper
    thread that runs the rounds of non-blocking composite calls.
    """

    def __init__(self, context: Context, name: str, label: str, group: Group) -> None:
        """Bind the group. ``name`` is unique in the session, and statistics go under ``label``."""
        super().__init__(context, name, group.rank, group.size)
        self.label = label
        self.ranks = group.ranks
        self.parties = _as_range(self.ranks)
        #: ``signature(name, **terms)`` describes a collective. The terms are hashed into the call's
        #: tag and compared between ranks, so pass only what is equal on all of them.
        self.signature = lru_cache(_MAX_CACHED)(self._collective_signature)
        self.bind(group)

    def bind(self, group: Group) -> None:
        """Switch to a new group, and forget all that was planned for the old one."""
        self.reset()
        self.group = group
        self.buffers = self.context.buffers
        choose = partial(choose_reduction, self.context.fabric, self.context.backend)
        self.reduction = lru_cache(_MAX_CACHED)(choose)
        #: ``schedule(group.method, *args)`` caches the schedules of composite calls, whose sizes
        #: are known only after an earlier round.
        self.schedule: Callable[..., Schedule] = lru_cache(_MAX_CACHED)(operator.call)

    def retire(self, reason: str) -> None:
        """Make all later calls raise. Those that have been started go on."""
        self.reset()
        # Every call checks the abort signal anyway, so it needs no separate check for this.
        self.abort_signal = AbortSignal(lambda error: None)
        self.abort_signal.set(StaleCommunicatorError(f"{self.name} {reason}"))

    def even_counts(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if rows_of(shape) % self.size:
            raise ValueError(
                f"x has {shape[0]} rows, which {self.size} ranks cannot share equally; "
                "use the form of this call that takes counts"
            )
        return (shape[0] // self.size,) * self.size

    def message_signature(
        self, name: str, peer: int, tag: int | None, data: ArraySpec
    ) -> Signature:
        receiving = name == "recv"
        pair = self.ranks[self.rank], self.ranks[peer]
        channel = Channel(self.name, pair[::-1] if receiving else pair, tag)
        terms = f"dtype={data.dtype}, count={math.prod(data.shape)}"
        # A send must match a receive, so the fingerprint leaves out the call's name.
        return self._new_signature(name, terms, (channel, receiving), fingerprint(terms))

    def nonblocking_signature(self, blocking: Signature) -> Signature:
        return self._new_signature(
            f"i{blocking.name}", blocking.terms, blocking.end, blocking.fingerprint
        )

    def make_plan(self, planner: Callable[..., Plan], x: Any, out: Any, *args: Any) -> Plan:
        """Run a planner. The dispatcher calls this when it has no cached plan."""
        self.raise_if_aborted()
        return self._checked(planner(self, x and ArraySpec(*x), out and ArraySpec(*out), *args))

    def call_staged(
        self, planner: Callable[..., Plan], blocking: bool, x: Any, out: Any, dtype: Any, *args: Any
    ) -> Any:
        """Do the work of ``call`` for arrays that the backend cannot use as they are."""
        buffers = self.buffers
        source, op = None, args[0]  # A reduction's first argument is its operation.
        # A custom operation is given tensors, and a request may be waited for on another stream.
        may_view = blocking and dtype is None and type(op) is not CustomOp
        if may_view and (views := tensors.as_cupy(x, out, buffers.device)):
            self.call(planner, blocking, *views, *args)
            return out
        if type(x) is tuple and isinstance(op, str) and op.lower() in ON_PAIRS:
            source = buffers.pair_buffer(x)
        elif x is not NO_INPUT:
            source = buffers.send_buffer(x, dtype)
            if type(op) is CustomOp:
                args = replace(op, array_format=source.array_format), *args[1:]
        target = None if out is None else buffers.recv_buffer(out, dtype)
        specs = (a and ArraySpec.of(a) for a in (source, target))
        plan = self.plan(planner, *specs, *args)
        src: Array = None
        if source is not None:
            if target is None and plan.shape is not None:
                target = buffers.allocate(plan.shape, source.array_format)
            src = buffers.unaliased(source, target, plan.works_in_place)
        deliver = buffers.with_release(lambda _: target and buffers.deliver(target), source, target)
        return self.execute(plan, blocking, src, target and target.data, deliver)

    def call_composite(
        self,
        signature: Signature,
        rounds: Callable[[Call], Any],
        blocking: bool = True,
        deliver: Callable[[Any], Any] = lambda result: result,
    ) -> Any:
        """Make a call whose schedules depend on data, and are chosen by ``rounds``.

        ``deliver`` is given the result of ``rounds``, in the thread that waits for the call.
        """
        self.raise_if_aborted()
        self.buffers.refuse_capture()
        schedule = self.group.composite(lambda call, src, dst: rounds(call))
        plan = self._checked(Plan(signature, schedule, 0))
        return self.execute(plan, blocking, None, None, deliver)

    def create_group(self, signature: Signature, ranks: Sequence[int]) -> Group:
        """Create a group of these world ranks, in a call that only they make."""
        self.buffers.refuse_capture()
        fabric = self.context.fabric
        schedule = self.group.composite(lambda call, src, dst: fabric.create_group(call, ranks))
        group: Group = self.execute(Plan(signature, schedule, 0), True, None, None, lambda g: g)
        return group

    def creation_signature(self, call_name: str, comm: str, ranks: tuple[int, ...]) -> Signature:
        """Return the signature of the first call on ``comm``: the one that creates it."""
        stats = self.context.recorder.stats_for(self.label, call_name)
        end = Channel(comm), False
        return Signature(call_name, "", end, _as_range(ranks), fingerprint(call_name), stats)

    def raise_if_aborted(self) -> None:
        """Raise if the abort signal is set, or if this communicator has come to its end."""
        self.context.raise_if_closed()
        self.abort_signal.check()

    def _checked(self, plan: Plan) -> Plan:
        if self.context.check and self.size > 1:
            plan.schedule = with_tag_check(plan, self.group, self.context.fabric)
        return plan

    def _collective_signature(self, name: str, /, **terms: object) -> Signature:
        text = ", ".join(_show(*term) for term in terms.items())
        end = Channel(self.name), False
        return self._new_signature(name, text, end, fingerprint((name, text)))

    def _new_signature(self, name: str, terms: str, end: ChannelEnd, hashed: int) -> Signature:
        stats = self.context.recorder.stats_for(self.label, name)
        return Signature(name, terms, end, end[0].pair or self.parties, hashed, stats)


def rows_of(shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("x is a scalar, but this call splits it along axis 0")
    return shape[0]
