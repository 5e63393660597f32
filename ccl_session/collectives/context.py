"""One rank's side of a session: who may call, what was called, and how a wait is ended."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from ccl_session.backends.protocol import Fabric, LinkBrokenError
from ccl_session.backends.work import AbortSignal, clock
from ccl_session.collectives.buffers import Buffers
from ccl_session.collectives.diagnosis import Snapshot
from ccl_session.collectives.flight_recorder import FlightRecorder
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
        self.recorder = FlightRecorder()
        self.threads = JobThreads(self.recorder, is_outsider)
        self.abort_signal = AbortSignal(self._on_abort)
        #: Those that nobody has seen complete.
        self.requests: dict[Request, Call] = {}
        #: Whether a job has the communicators, or is about to.
        self.reserved = True
        self.returned = False
        #: Whether a call was cut short, so that the communicators must be made anew.
        self.interrupted = False
        self._on_fault = on_fault
        self.opened: Fabric | None = None
        self._snapshot_at_abort: Snapshot | None = None

    def new_abort_signal(self) -> AbortSignal:
        """For new communicators. The old ones keep theirs, which has rung."""
        self.abort_signal = AbortSignal(self._on_abort)
        self._snapshot_at_abort, self.interrupted, self.returned = None, False, False
        self.requests = {}
        return self.abort_signal

    def attach(self, fabric: Fabric) -> None:
        self.fabric = self.opened = fabric
        self.buffers = Buffers(fabric.xp, fabric.abort_signal)

    def close_fabric(self) -> None:
        fabric, self.opened = self.opened, None
        if fabric is not None:
            fabric.close()

    def silence_abort_signal(self) -> None:
        """After a failed job that cut no call short, the communicators are as good as before."""
        if not self.interrupted:
            self.abort_signal.clear()
            self._snapshot_at_abort = None

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Admit one call from a thread other than the owner."""
        if self.threads.enter():
            try:
                yield
            finally:
                self.threads.leave()
        elif self.reserved:
            self.abort_signal.check()
            raise CommsError(
                "a job of this session is running, and only the job's own threads may communicate: "
                "not Dask's, and not those that an earlier job left behind when it failed"
            )
        else:
            self.threads.note_guest()
            with self.threads.exclusive():
                yield

    def guarded(self, abort_signal: AbortSignal, action: Callable[[], Any]) -> Any:
        """Act on a call that is under way. A failure ends the job's other waits too."""
        if self.recorder.owner == get_ident():
            return self._act(abort_signal, action)
        with self.admit():
            return self._act(abort_signal, action)

    def wait_in(self, call: Call, abort_signal: AbortSignal, wait: Callable[[], Any]) -> Any:
        """The same, and the time counts as a wait for the call."""
        started = clock()
        self.recorder.begin_wait(call, started)
        try:
            return self.guarded(abort_signal, wait)
        finally:
            call.signature.stats.seconds += self.recorder.end_wait(call) - started

    def fail_call(self, abort_signal: AbortSignal, error: BaseException) -> None:
        """Raises the first cause instead, if this error only follows from it."""
        if abort_signal is not self.abort_signal:
            return  # The call's communicators have been replaced meanwhile.
        self.interrupted = True
        if isinstance(error, LinkBrokenError):
            self.abort_signal.check()
        self.abort_signal.set(error)

    def finish(self) -> None:
        """Completes what a job left under way."""
        for request in list(self.requests):
            request.wait()
        self.fabric.finish()

    @property
    def has_open_calls(self) -> bool:
        return bool(self.requests or self.threads.calling)

    def interrupt(self) -> None:
        """Any thread may call this once the abort signal is set, as often as it likes."""
        if self.opened and (self.opened.interrupt() or self.requests):
            self.interrupted = True

    def longest_wait(self) -> float:
        starts = deadline_starts(self, self.recorder.waits, *self.in_flight()).values()
        return clock() - min(starts) if starts else 0.0

    def oldest_request_age(self) -> float:
        return max((clock() - call.started for call in self.pending()), default=0.0)

    def snapshot(self) -> Snapshot:
        return self._snapshot_at_abort or take_snapshot(self)

    def _act(self, abort_signal: AbortSignal, action: Callable[[], Any]) -> Any:
        abort_signal.check()
        try:
            return action()
        except BaseException as error:
            self.fail_call(abort_signal, error)
            raise

    def in_flight(self) -> tuple[list[Call], float]:
        return self.opened.in_flight() if self.opened else ([], 0.0)

    def pending(self) -> list[Call]:
        return [call for call in list(self.requests.values()) if not call.finished]

    def _on_abort(self, error: BaseException) -> None:
        # The waits are about to end, and with them the evidence.
        self._snapshot_at_abort = take_snapshot(self)
        if not isinstance(error, JobAbortedError):
            self.interrupted = True
            self._on_fault(error)
