"""One rank's side of a session: who may call, what was called, and how a wait is ended."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ccl_session.backends import GPU_BACKENDS
from ccl_session.backends.protocol import Alarm, Fabric, LinkBrokenError
from ccl_session.collectives.buffers import Buffers
from ccl_session.collectives.diagnosis import Snapshot
from ccl_session.collectives.journal import Call, Journal, Signature
from ccl_session.errors import CommsError

if TYPE_CHECKING:
    from ccl_session.collectives.requests import Request

#: A call that has taken this long counts as waiting, and is looked into.
STALL_SECONDS = 0.2
_SHOWN_CALLS = 64


class JobAbortedError(CommsError):
    """This rank was stopped because of a failure elsewhere, which is what the client sees."""


class Context:
    fabric: Fabric
    buffers: Buffers

    def __init__(self, backend: str, check: bool, on_fault: Callable[[BaseException], None]):
        self.backend = backend
        self.check = check
        self.journal = Journal()
        self.alarm = Alarm(self._on_ring)
        self.requests: dict[Request, None] = {}
        #: The one thread that may call now.
        self.thread: int | None = None
        #: Whether a job has the communicators, or is about to.
        self.reserved = True
        self.returned = False
        #: Whether a call was cut short, so that the communicators must be made anew.
        self.interrupted = False
        self._on_fault = on_fault
        self.opened: Fabric | None = None
        self._turn = threading.Lock()
        self._blocked: tuple[tuple[Call, ...], float] | None = None
        self._at_ring: Snapshot | None = None
        self._pid = os.getpid()
        _contexts.add(self)

    def new_alarm(self) -> Alarm:
        """For new communicators. The old ones keep theirs, which has rung."""
        self.alarm = Alarm(self._on_ring)
        self._at_ring, self.interrupted, self.returned = None, False, False
        self.requests = {}
        return self.alarm

    def attach(self, fabric: Fabric) -> None:
        self.fabric = self.opened = fabric
        self.buffers = Buffers(fabric.xp, fabric.alarm)

    def close_fabric(self) -> None:
        fabric, self.opened = self.opened, None
        if fabric is not None:
            fabric.close()

    def silence_alarm(self) -> None:
        """After a failed job that cut no call short, the communicators are as good as before."""
        if not self.interrupted:
            self.alarm.error = self._at_ring = None

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._turn:
            self.thread = get_ident()
            try:
                yield
            finally:
                self.thread = None

    @contextmanager
    def as_guest(self) -> Iterator[None]:
        """Admits one call from outside the job queue."""
        if os.getpid() != self._pid:
            raise CommsError(
                "a forked process cannot use its parent's handle; communicate in the job itself"
            )
        if self.reserved:
            self.alarm.check()
            raise CommsError(
                "a job of this session is running, and only the job's own thread may communicate"
            )
        with self.exclusive():
            yield

    def perform(
        self, signature: Signature, nbytes: int, action: Callable[..., Any], *args: Any
    ) -> Any:
        """Records a call, and makes it as ``action(call, *args)``."""
        if self.thread != get_ident():
            with self.as_guest():
                return self.perform(signature, nbytes, action, *args)
        if self.alarm.error is not None:
            self.alarm.check()
        call = self.journal.begin(signature, nbytes)
        self._blocked = (call,), call.started
        try:
            return action(call, *args)
        except BaseException as error:
            self._cut_short(error)
            raise
        finally:
            self._blocked = None
            call.finished = now = perf_counter()
            tally = signature.tally
            tally.calls += 1
            tally.bytes += nbytes
            tally.seconds += now - call.started

    def wait_in(self, calls: tuple[Call, ...], action: Callable[[], Any]) -> Any:
        """Waits for calls that are on record already. The time counts for the first."""
        if self.thread != get_ident():
            with self.as_guest():
                return self.wait_in(calls, action)
        started = perf_counter()
        self._blocked = calls, started
        try:
            self.alarm.check()
            return action()
        except BaseException as error:
            self._cut_short(error)
            raise
        finally:
            self._blocked = None
            calls[0].finished = now = perf_counter()
            calls[0].signature.tally.seconds += now - started

    def finish(self) -> None:
        """Completes what a job left under way."""
        for request in list(self.requests):
            request.wait()
        self.fabric.finish()

    def interrupt(self) -> None:
        """Any thread may call this once the alarm has rung, as often as it likes."""
        if self.opened and (self.opened.interrupt() or self.requests):
            self.interrupted = True

    def longest_wait(self) -> float:
        starts = [since for _, since in self._waits()]
        return perf_counter() - min(starts) if starts else 0.0

    def oldest_request_age(self) -> float:
        return max((perf_counter() - r._call.started for r in list(self.requests)), default=0.0)

    def snapshot(self) -> Snapshot:
        return self._at_ring or self._snapshot()

    def _in_flight(self) -> tuple[list[Call], float]:
        return self.opened.in_flight() if self.opened else ([], 0.0)

    def _waits(self) -> list[tuple[tuple[Call, ...], float]]:
        waits = [blocked] if (blocked := self._blocked) else []
        flying, since = self._in_flight()
        return [*waits, ((flying[0],), since)] if flying else waits

    def _snapshot(self) -> Snapshot:
        # The job's thread goes on meanwhile. Reading in this order, a rank that counts as
        # returned shows all its calls, and none seems to wait with fewer calls than it has made.
        returned, blocked, journal = self.returned, self._blocked, self.journal
        fabric = self.opened
        long_ago = perf_counter() - STALL_SECONDS
        waiting = [call for calls, since in self._waits() if since < long_ago for call in calls]
        # A message that is still being posted waits for no peer, however long its thread pauses.
        waiting = [c for c in waiting if c.finished is not None or c.signature.end[0].pair is None]
        flying = self._in_flight()[0]
        issued = {end: count for end, (count, _, _) in journal.ledger().items()}
        reached = dict(issued)
        if flying and flying[0] in waiting:
            for call in reversed([*flying, *(blocked[0] if blocked else ())]):
                if call is not flying[0] and call.signature.end[0].tag is None:
                    reached[call.signature.end] = min(reached[call.signature.end], call.number - 1)
                    waiting = [other for other in waiting if other is not call]
        # A GPU's queue lets a job run far ahead of the call that went wrong.
        on_gpu = self.backend in GPU_BACKENDS
        recent = list(journal.recent)[0 if returned and on_gpu else -_SHOWN_CALLS - len(flying) :]
        return Snapshot(
            recent=[call.view() for call in recent if call.started >= journal.since],
            parties=dict(journal.parties),
            issued=issued,
            reached=reached,
            waiting=[call.view() for call in dict.fromkeys(waiting)],
            blocked=returned or (blocked is not None and blocked[1] < long_ago),
            returned=returned,
            buffers_sends=fabric is not None and fabric.buffers_sends,
            connecting=frozenset(
                fabric.transport.connecting if fabric and fabric.transport else ()
            ),
        )

    def _cut_short(self, error: BaseException) -> None:
        """Raises the first cause instead, if this error only follows from it."""
        self.interrupted = True
        if isinstance(error, LinkBrokenError):
            self.alarm.check()
        self.alarm.ring(error)

    def _on_ring(self, error: BaseException) -> None:
        # The waits are about to end, and with them the evidence.
        self._at_ring = self._snapshot()
        if not isinstance(error, JobAbortedError):
            self.interrupted = True
            self._on_fault(error)


_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def _disown_after_fork() -> None:
    for context in _contexts:
        context.thread = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
