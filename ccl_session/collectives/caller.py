"""The checks and bookkeeping that all calls of one communicator share."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ccl_session.backends.protocol import Array, Group
from ccl_session.collectives.context import Context
from ccl_session.collectives.dtypes import BYTE, DType
from ccl_session.collectives.journal import Call, Channel, Signature
from ccl_session.collectives.ops import OpLike, parse_op
from ccl_session.collectives.reductions import Reduction, plan_reduction
from ccl_session.collectives.repeats import Repeats, remember
from ccl_session.errors import CollectiveMismatchError, CommsError


class Plan(NamedTuple):
    op_name: str
    reduction: Reduction


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def _show(name: str, value: object) -> str:
    if name == "rows_of":
        return f"shape=({', '.join(['*', *map(str, value)])})"  # type: ignore[call-overload]
    return f"{name}={list(value) if name == 'counts' else value}"  # type: ignore[call-overload]


def _as_range(ranks: tuple[int, ...]) -> Sequence[int]:
    """Every rank tells the scheduler its partners, which for a grid then takes a few bytes."""
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return spaced if tuple(spaced) == ranks else ranks


class Caller:
    def __init__(self, context: Context, name: str, label: str, group: Group) -> None:
        """``name`` is unique in the session; ``label`` is what statistics are filed under."""
        self.context = context
        self.name = name
        self.label = label
        self.rank, self.size, self.ranks = group.rank, group.size, group.ranks
        self._parties = _as_range(self.ranks)
        self._signatures: dict[object, Signature] = {}
        self.bind(group)

    def bind(self, group: Group) -> None:
        self.group = group
        self.buffers = self.context.buffers
        self.alarm = self.context.alarm
        self.checks = self.context.check and self.size > 1
        self.repeats = Repeats(self.context, self.perform if self.checks else self.context.perform)
        self._plans: dict[object, Plan] = {}

    def peer(self, name: str, value: Any) -> int:
        rank = whole_number(name, value)
        if not 0 <= rank < self.size:
            raise ValueError(f"{name}={rank} is not a rank of {self.name}, of size {self.size}")
        return rank

    def counts(self, counts: Iterable[int], total: int | None = None) -> tuple[int, ...]:
        try:
            listed = counts.tolist() if hasattr(counts, "tolist") else counts
            parsed = tuple(map(operator.index, listed))
        except TypeError:
            raise TypeError(f"counts must be a sequence of integers, not {counts!r}") from None
        if len(parsed) != self.size:
            raise ValueError(f"counts has {len(parsed)} entries for {self.size} ranks")
        if min(parsed) < 0:
            raise ValueError(f"counts must not be negative: {list(parsed)}")
        if total is not None and sum(parsed) != total:
            raise ValueError(f"counts add up to {sum(parsed)}, but x has {total} rows")
        return parsed

    def even_counts(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if rows_of(shape) % self.size:
            raise ValueError(
                f"x has {shape[0]} rows, which {self.size} ranks cannot share equally; "
                "use the form of this call that takes counts"
            )
        return (shape[0] // self.size,) * self.size

    def plan(self, op: OpLike, dtype: DType, emulate: bool) -> Plan:
        operation = parse_op(op)
        key = operation, dtype, bool(emulate)
        plan = self._plans.get(key)
        if plan is None:
            fabric, name = self.context.fabric, self.context.backend
            reduction = plan_reduction(fabric, name, operation, dtype, self.size, emulate)
            plan = remember(self._plans, key, Plan(operation.name, reduction))
        return plan

    def signature(self, name: str, **terms: object) -> Signature:
        return self._signature(name, Channel(self.name), False, terms)

    def message_signature(
        self, name: str, peer: int, tag: int | None, dtype: DType, nbytes: int
    ) -> Signature:
        receiving = name.endswith("recv")
        pair = self.ranks[self.rank], self.ranks[peer]
        channel = Channel(self.name, pair[::-1] if receiving else pair, tag)
        terms: dict[str, object] = {"dtype": dtype, "count": nbytes // dtype.itemsize}
        return self._signature(name, channel, receiving, terms)

    def perform(
        self, signature: Signature, nbytes: int, action: Callable[..., Any], *args: Any
    ) -> Any:
        if self.alarm.error is not None:
            self.refuse()
        if self.checks and signature.end[0].pair is None:
            return self.context.perform(signature, nbytes, self._compare_then, action, args)
        return self.context.perform(signature, nbytes, action, *args)

    def refuse(self) -> None:
        if self.alarm is not self.context.alarm:
            raise CommsError(f"{self.name} was lost with the job that made it; split again")
        self.alarm.check()

    def tag_buffer(self, call: Call) -> Array:
        return self.buffers.read(np.uint64(call.tag)).data

    def require_tag(self, call: Call, tags: Array) -> None:
        found = tags.get().view(np.uint64)
        self.alarm.check()
        if (found != np.uint64(call.tag)).any():
            raise CollectiveMismatchError(f"ranks disagree on {call.view().text} on {self.name}")

    def _compare_then(self, call: Call, action: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        tags = self.context.fabric.xp.empty(8 * self.size, BYTE)
        self.group.allgather(call, self.tag_buffer(call), tags, [8] * self.size)
        self.require_tag(call, tags)
        return action(call, *args)

    def _signature(
        self, name: str, channel: Channel, receiving: bool, terms: dict[str, object]
    ) -> Signature:
        key = name, channel, *terms.items()
        signature = self._signatures.get(key)
        if signature is None:
            text = ", ".join(_show(*term) for term in terms.items())
            tally = self.context.journal.tally(self.label, name)
            signature = Signature(
                name, text, (channel, receiving), channel.pair or self._parties, tally
            )
            remember(self._signatures, key, signature)
        return signature


def rows_of(shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("x is a scalar, but this call splits it along axis 0")
    return shape[0]
