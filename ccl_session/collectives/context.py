"""One rank's side of a session: who may call, what was called, and how a wait is ended."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from ccl_session.backends.protocol import Fabric, LinkBrokenError
from ccl_session.backends.work import Alarm, clock
from ccl_session.collectives.buffers import Buffers
from ccl_session.collectives.diagnosis import Snapshot
from ccl_session.collectives.journal import Journal
from ccl_session.collectives.recorder import Call
from ccl_session.collectives.requests import Request
from ccl_session.collectives.snapshots import deadline_starts, take_snapshot
from ccl_session.collectives.threads import JobThreads
from ccl_session.errors import CommsError


class JobAbortedError(CommsError):
    """This rank was stopped because of a failure elsewhere, which is what the client sees."""


class Context:
    fabric: Fabric
    buffers: Buffers

    def __init__(
        self,
        backend: str,
        check: bool,
        on_fault: Callable[[BaseException], None],
        is_outsider: Callable[[], bool],
    ) -> None:
        self.backend = backend
        self.check = check
        self.journal = Journal()
        self.threads = JobThreads(self.journal, is_outsider)
        self.alarm = Alarm(self._on_ring)
        #: Those that nobody has seen complete.
        self.requests: dict[Request, Call] = {}
        #: Whether a job has the communicators, or is about to.
        self.reserved = True
        self.returned = False
        #: Whether a call was cut short, so that the communicators must be made anew.
        self.interrupted = False
        self._on_fault = on_fault
        self.opened: Fabric | None = None
        self._at_ring: Snapshot | None = None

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
            self.alarm.silence()
            self._at_ring = None

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Admit one call from a thread other than the owner."""
        if self.threads.enter():
            try:
                yield
            finally:
                self.threads.leave()
        elif self.reserved:
            self.alarm.check()
            raise CommsError(
                "a job of this session is running, and only the job's own threads may communicate: "
                "not Dask's, and not those that an earlier job left behind when it failed"
            )
        else:
            self.threads.note_guest()
            with self.threads.exclusive():
                yield

    def guarded(self, alarm: Alarm, action: Callable[[], Any]) -> Any:
        """Act on a call that is under way. A failure ends the job's other waits too."""
        if self.journal.owner == get_ident():
            return self._act(alarm, action)
        with self.admit():
            return self._act(alarm, action)

    def wait_in(self, call: Call, alarm: Alarm, wait: Callable[[], Any]) -> Any:
        """The same, and the time counts as a wait for the call."""
        started = clock()
        self.journal.begin_wait(call, started)
        try:
            return self.guarded(alarm, wait)
        finally:
            call.signature.tally.seconds += self.journal.end_wait(call) - started

    def cut_short(self, alarm: Alarm, error: BaseException) -> None:
        """Raises the first cause instead, if this error only follows from it."""
        if alarm is not self.alarm:
            return  # The call's communicators have been replaced meanwhile.
        self.interrupted = True
        if isinstance(error, LinkBrokenError):
            self.alarm.check()
        self.alarm.ring(error)

    def finish(self) -> None:
        """Completes what a job left under way."""
        for request in list(self.requests):
            request.wait()
        self.fabric.finish()

    @property
    def has_open_calls(self) -> bool:
        return bool(self.requests or self.threads.calling)

    def interrupt(self) -> None:
        """Any thread may call this once the alarm has rung, as often as it likes."""
        if self.opened and (self.opened.interrupt() or self.requests):
            self.interrupted = True

    def longest_wait(self) -> float:
        starts = deadline_starts(self, self.journal.waits, *self.in_flight()).values()
        return clock() - min(starts) if starts else 0.0

    def oldest_request_age(self) -> float:
        return max((clock() - call.started for call in self.pending()), default=0.0)

    def snapshot(self) -> Snapshot:
        return self._at_ring or take_snapshot(self)

    def _act(self, alarm: Alarm, action: Callable[[], Any]) -> Any:
        alarm.check()
        try:
            return action()
        except BaseException as error:
            self.cut_short(alarm, error)
            raise

    def in_flight(self) -> tuple[list[Call], float]:
        return self.opened.in_flight() if self.opened else ([], 0.0)

    def pending(self) -> list[Call]:
        return [call for call in list(self.requests.values()) if not call.finished]

    def _on_ring(self, error: BaseException) -> None:
        # The waits are about to end, and with them the evidence.
        self._at_ring = take_snapshot(self)
        if not isinstance(error, JobAbortedError):
            self.interrupted = True
            self._on_fault(error)
