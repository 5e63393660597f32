"""What a rank's communicators share: its state, its record of calls, and its abort signal."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, TypeVar

from ccl_session.backends.protocol import Fabric, LinkBrokenError
from ccl_session.backends.work import AbortSignal, clock
from ccl_session.collectives.abort_callbacks import AbortCallbacks
from ccl_session.collectives.buffers import Buffers
from ccl_session.collectives.diagnosis import Snapshot
from ccl_session.collectives.flight_recorder import FlightRecorder
from ccl_session.collectives.rank_state import RankEvent, RankState, RankStateMachine
from ccl_session.collectives.recorder import Call
from ccl_session.collectives.snapshots import CallMonitor
from ccl_session.collectives.threads import JobThreads
from ccl_session.errors import CommsError, StaleCommunicatorError

_T = TypeVar("_T")


class JobAbortedError(CommsError):
    """This rank was stopped because of a failure elsewhere, which is what the client sees."""


class Context:
    """One rank's side of a session, without Dask.

    It owns the rank's state machine, fabric, flight recorder and abort signal. The thread that
    holds ``threads.exclusive()`` builds communicators and runs jobs. Other methods say which
    threads may call them.

    Parameters
    ----------
    backend
        The backend's name.
    check
        Whether each call is compared across ranks before it runs.
    on_failure
        Called, from any thread, when a call fails or times out on this rank.
    is_dask_thread
        Says whether the calling thread is known to do other work than a job's.
    """

    fabric: Fabric
    buffers: Buffers

    def __init__(
        self,
        backend: str,
        check: bool,
        on_failure: Callable[[BaseException], None],
        is_dask_thread: Callable[[], bool],
    ) -> None:
        self.backend = backend
        self.check = check
        self.recorder = FlightRecorder()
        self.threads = JobThreads(self.recorder, is_dask_thread)
        self.monitor = CallMonitor(backend, self.recorder, self.threads)
        #: The requests that nobody has seen complete.
        self.requests = self.monitor.requests
        self.abort_signal = AbortSignal(self._on_abort)
        self.abort_callbacks = AbortCallbacks()
        self._machine = RankStateMachine()
        self._on_failure = on_failure
        self._snapshot_at_abort: Snapshot | None = None

    @property
    def state(self) -> RankState:
        return self._machine.state

    @property
    def open_fabric(self) -> Fabric | None:
        """The fabric, unless it is closed or has not been opened."""
        return self.monitor.fabric

    # Building communicators

    def replace_fabric(self, open_fabric: Callable[[AbortSignal], Fabric]) -> None:
        """Open a fabric with a new abort signal. The old communicators keep theirs."""
        self.close_fabric()
        self.abort_signal = AbortSignal(self._on_abort)
        self._snapshot_at_abort = None
        self.requests.clear()
        self._machine.on(RankEvent.REBUILD_STARTED)
        self.fabric = self.monitor.fabric = open_fabric(self.abort_signal)
        self.buffers = Buffers(self.fabric.xp, self.abort_signal)

    def close_fabric(self) -> None:
        fabric, self.monitor.fabric = self.monitor.fabric, None
        if fabric is not None:
            fabric.close()

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Enclose the calls that build the communicators. They stay out of the statistics."""
        try:
            with self.recorder.uncounted():
                self.abort_signal.check()
                yield
                self._finish_calls()
            self._machine.on(RankEvent.CONNECTED)
        finally:
            if self.state is not RankState.IDLE:
                self.mark_broken()

    # Running a job

    def reserve_for_job(self) -> None:
        """Refuse calls from outside the job from now on. Any thread may call this."""
        self._machine.on(RankEvent.JOB_STARTED)

    def restart_record(self, seed: str) -> None:
        """Begin the record of a job or a build. All ranks pass one seed, never used before."""
        self.monitor.has_returned = False
        self.recorder.restart(seed)

    def run_job(self, function: Callable[[], _T]) -> _T:
        """Call a job's function, and then wait for all calls that it left under way."""
        self.abort_callbacks.open()
        result = self.threads.run_job(function)
        self.threads.wait_for_calls()
        self.monitor.has_returned = True
        self._finish_calls()
        self.abort_signal.check()
        self.abort_callbacks.close()
        return result

    def clean_up_failed_job(self) -> None:
        """Find out whether the job left any call unfinished, which breaks the communicators."""
        self.threads.exclude_leftovers()
        self.abort_callbacks.fire()
        self.interrupt_if_aborted()
        if self.requests or self.threads.calling or self.fabric.is_lent:
            self.mark_broken()
        try:
            self.fabric.finish()
        except Exception:
            if self.abort_signal.error is None:
                self.mark_broken()
        self.abort_callbacks.close()

    def end_job(self) -> None:
        """Become idle, unless a call was interrupted. For the thread that calls ``abort``."""
        self.interrupt_if_aborted()
        was_aborting = self.state is RankState.ABORTING
        if self._machine.on(RankEvent.JOB_ENDED) and was_aborting:
            self.abort_signal.clear()
            self._snapshot_at_abort = None

    # Ending waits. Any thread may call these.

    def abort(self, error: BaseException) -> None:
        """Make this rank's waits, and its later calls, raise the error."""
        self.abort_signal.set(error)
        self.interrupt_if_aborted()

    def interrupt_if_aborted(self) -> None:
        """Free threads that wait where they cannot see the abort signal. May be repeated."""
        fabric = self.open_fabric
        if self.abort_signal.error is None or fabric is None:
            return
        if fabric.interrupt() or self.requests:
            self.mark_broken()
        self.abort_callbacks.fire()

    def mark_broken(self) -> None:
        self._machine.on(RankEvent.CALL_INTERRUPTED)

    def mark_closed(self) -> None:
        self._machine.on(RankEvent.SESSION_CLOSED)
        self.abort(JobAbortedError("the session has been closed"))

    def snapshot(self) -> Snapshot:
        """Return what the rank is doing, or what it was doing when it was aborted."""
        return self._snapshot_at_abort or self.monitor.snapshot()

    # For communicators and requests, in the thread that makes a call

    def raise_if_closed(self) -> None:
        if self.state is RankState.CLOSED:
            raise StaleCommunicatorError(
                "this communicator was kept from before its session was formed again by recover(), "
                "or destroyed; take it from the current job's handle, or make it again"
            )

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Admit one call from a thread other than the owner, or raise."""
        self.raise_if_closed()
        if self.threads.enter():
            try:
                yield
            finally:
                self.threads.leave()
        elif self.state is RankState.IDLE:
            self.threads.admit_between_jobs()
            with self.threads.exclusive():
                yield
        else:
            self.abort_signal.check()
            raise CommsError(
                "a job of this session is running, and only the job's own threads may communicate: "
                "not Dask's, and not those that an earlier job left behind when it failed"
            )

    def guarded(self, abort_signal: AbortSignal, action: Callable[[], Any]) -> Any:
        """Act on a call that is under way. If that fails, the job's other waits end too."""
        if self.recorder.owner == get_ident():
            return self._act(abort_signal, action)
        with self.admit():
            return self._act(abort_signal, action)

    def wait_in(self, call: Call, abort_signal: AbortSignal, wait: Callable[[], Any]) -> Any:
        """Do the same as ``guarded``, and record the time as a wait for the call."""
        started = clock()
        self.recorder.begin_wait(call, started)
        try:
            return self.guarded(abort_signal, wait)
        finally:
            call.signature.stats.seconds += self.recorder.end_wait(call) - started

    def fail_call(self, abort_signal: AbortSignal, error: BaseException) -> None:
        """Abort the rank because a call raised.

        A broken link is often only the result of an earlier abort, whose error is then raised.
        """
        if abort_signal is not self.abort_signal:
            return  # The call's communicators have been replaced meanwhile.
        self.mark_broken()
        if isinstance(error, LinkBrokenError):
            self.abort_signal.check()
        self.abort_signal.set(error)

    def _act(self, abort_signal: AbortSignal, action: Callable[[], Any]) -> Any:
        abort_signal.check()
        try:
            return action()
        except BaseException as error:
            self.fail_call(abort_signal, error)
            raise

    def _finish_calls(self) -> None:
        for request in list(self.requests):
            request.wait()
        self.fabric.finish()

    def _on_abort(self, error: BaseException) -> None:
        # The waits are about to end, and the diagnosis needs to know what they were.
        self._snapshot_at_abort = self.monitor.snapshot()
        if isinstance(error, JobAbortedError):
            self._machine.on(RankEvent.ABORT_SIGNALLED)
        else:
            self.mark_broken()
            self._on_failure(error)
