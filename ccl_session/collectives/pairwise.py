"""Reductions and scans that no backend has: ranks pass partial results, and combine two at a time.

They serve every scan, ``minloc``, ``maxloc`` and custom operations, on all backends alike. A total
is computed on one rank only, so all ranks get the same bits even from a function that is not
deterministic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ccl_session.backends.protocol import Array, Group, Message, messages_of
from ccl_session.backends.work import CallHeader, Schedule
from ccl_session.collectives.dtypes import BYTE
from ccl_session.collectives.reduction_strategies import on_bytes
from ccl_session.collectives.wire_formats import WireFormat


class Combiner(NamedTuple):
    """An operation on two whole operands, as flat bytes in the backend's memory."""

    #: Returns new memory, and modifies neither operand.
    combine: Callable[[Array, Array], Array]
    #: Whether the terms may be grouped and ordered freely. If not, they are folded from the left.
    commutative: bool = True
    #: Only scans convert their data.
    wire_format: WireFormat = WireFormat("", BYTE)
    #: The bytes of one element of the identity, if there is one.
    identity: bytes | None = None


class _Step(NamedTuple):
    """Sends the partial result, receives that of earlier ranks, or does both."""

    schedule: Schedule
    receives: bool


class PairwiseReduction:
    """Builds the schedules of one operation, as the strategies of the other reductions do."""

    def __init__(self, xp: ModuleType, combiner: Combiner) -> None:
        self._xp, self._combiner = xp, combiner

    def allreduce(self, group: Group, nbytes: int) -> Schedule:
        holder, steps = self._to_one_rank(group, nbytes, 0)
        return self._then(group, holder, steps, group.broadcast(nbytes, holder))

    def reduce(self, group: Group, nbytes: int, root: int) -> Schedule:
        counts = [nbytes if rank == root else 0 for rank in range(group.size)]
        return self.reduce_scatter(group, counts, root)

    def reduce_scatter(self, group: Group, counts: Sequence[int], root: int = 0) -> Schedule:
        holder, steps = self._to_one_rank(group, sum(counts), root)
        sends = messages_of(counts) if group.rank == holder else ()
        receives = [Message(holder, 0, counts[group.rank])] if counts[group.rank] else []
        return self._then(group, holder, steps, group.exchange(sends, receives))

    def scan(self, group: Group, nbytes: int, exclusive: bool) -> Schedule:
        combine, commutative, wire_format, identity = self._combiner
        xp, on_wire = self._xp, nbytes * wire_format.growth
        steps = (_doubling if commutative else _chain)(group, on_wire)

        def rounds(call: CallHeader, src: Array, dst: Array) -> None:
            if not nbytes:
                return
            total, before = wire_format.encode(src), None
            for step in steps:
                if (received := self._run(step, call, total)) is not None:
                    total = combine(received, total)
                    if exclusive:
                        before = received if before is None else combine(received, before)
            if (result := before if exclusive else total) is not None:
                dst[:] = wire_format.decode(result)
            elif identity is not None:
                dst.reshape(-1, len(identity))[:] = xp.asarray(np.frombuffer(identity, BYTE))

        return on_bytes(group, rounds)

    def _to_one_rank(self, group: Group, nbytes: int, root: int) -> tuple[int, list[_Step]]:
        """Return the rank that will hold the total, if possible the root, and this rank's steps."""
        if self._combiner.commutative:
            return root, _tree(group, nbytes, root)
        return group.size - 1, _chain(group, nbytes)

    def _then(self, group: Group, holder: int, steps: list[_Step], share: Schedule) -> Schedule:
        def rounds(call: CallHeader, src: Array, dst: Array) -> None:
            if not len(src):
                return
            # Alone, a rank combines nothing, and ``dst`` may be its ``src``.
            total = src if steps else src.copy()
            for step in steps:
                if (received := self._run(step, call, total)) is not None:
                    total = self._combiner.combine(received, total)
            share.run(call, total if group.rank == holder else None, dst)

        return on_bytes(group, rounds)

    def _run(self, step: _Step, call: CallHeader, total: Array) -> Array:
        received = self._xp.empty(len(total), BYTE) if step.receives else None
        step.schedule.run(call, total, received)
        return received


def _step(group: Group, nbytes: int, dest: int | None = None, source: int | None = None) -> _Step:
    sends, receives = (
        [] if peer is None else [Message(peer, 0, nbytes)] for peer in (dest, source)
    )
    return _Step(group.exchange(sends, receives), source is not None)


def _chain(group: Group, nbytes: int) -> list[_Step]:
    rank, steps = group.rank, []
    if rank > 0:
        steps.append(_step(group, nbytes, source=rank - 1))
    if rank < group.size - 1:
        steps.append(_step(group, nbytes, dest=rank + 1))
    return steps


def _distances(group: Group) -> list[int]:
    return [1 << power for power in range((group.size - 1).bit_length())]


def _doubling(group: Group, nbytes: int) -> list[_Step]:
    """Hillis and Steele's scan: each step doubles the number of ranks in a partial result."""
    rank, steps = group.rank, []
    for distance in _distances(group):
        dest = rank + distance if rank + distance < group.size else None
        source = rank - distance if rank >= distance else None
        if (dest, source) != (None, None):
            steps.append(_step(group, nbytes, dest, source))
    return steps


def _tree(group: Group, nbytes: int, root: int) -> list[_Step]:
    """A binomial tree."""
    rank, size, place = group.rank, group.size, (group.rank - root) % group.size
    steps: list[_Step] = []
    for distance in _distances(group):
        if place & distance:
            return [*steps, _step(group, nbytes, dest=(rank - distance) % size)]
        if place + distance < size:
            steps.append(_step(group, nbytes, source=(rank + distance) % size))
    return steps
