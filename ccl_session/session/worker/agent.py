"""A worker's end of its link to the scheduler. It lives on the event loop, and never blocks it."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

from distributed import Worker
from distributed.comm import Comm

from ccl_session.backends import make_unique_id, probe
from ccl_session.backends.bootstrap import BootstrapInfo
from ccl_session.backends.ccl.probe import NoGpuError
from ccl_session.backends.protocol import ProbeResult
from ccl_session.collectives.context import JobAbortedError
from ccl_session.collectives.diagnosis import Snapshot
from ccl_session.collectives.snapshots import STALL_SECONDS
from ccl_session.errors import BackendUnavailableError, CommsTimeoutError
from ccl_session.session.backend_options import backend_options
from ccl_session.session.dask_internals import settle_failed_fetches
from ccl_session.session.failure import Failure, Fault
from ccl_session.session.link import Link
from ccl_session.session.messages import Order, Report, Seat
from ccl_session.session.settings import Settings
from ccl_session.session.worker.job_thread import JobThread
from ccl_session.session.worker.member import FAILED, Member

_TICK_SECONDS = 0.05
#: How long a rank may go on after another has raised. If all end alike, nothing is rebuilt.
_GRACE_SECONDS = 1.0
_LONGEST_SILENCE = 5.0
_STUCK_LOOP_SECONDS = 1.0


@dataclass
class Slot:
    """Where a job's Dask task leaves its inputs, and finds its result."""

    inputs: dict[Any, Any] = field(default_factory=dict)
    result: Any = FAILED


@dataclass
class _Step:
    id: str
    member: Member
    #: None while communicators are built, whose deadline the scheduler keeps.
    timeout: float | None = None
    last_word: float = field(default_factory=monotonic)
    next_stall_report: float = 0.0
    has_reported_interruption: bool = False
    #: After another rank raised: when to stop, and how many collectives that rank had begun.
    doom: tuple[float, int] | None = None


class Agent:
    def __init__(self, worker: Worker, comm: Comm, thread: JobThread) -> None:
        self.link = Link(comm, self)
        self.members: dict[str, Member] = {}
        self.slots: dict[str, Slot] = {}
        self._worker = worker
        self._thread = thread
        self._loop = asyncio.get_running_loop()
        self._closing: set[Member] = set()
        self._step: _Step | None = None
        self._last_tick = monotonic()

    async def serve(self) -> None:
        """Without the scheduler no session can go on, so all are freed when the link ends."""
        self._tick()
        ended = threading.Event()
        threading.Thread(
            target=self._stand_in_for_loop, args=(ended,), name="ccl-session-deadlines", daemon=True
        ).start()
        try:
            await self.link.serve()
        finally:
            ended.set()
            for session in list(self.members):
                self.on_close(session)

    def on_ping(self, session: str = "") -> None:
        pass

    def on_probe(self, step: str, backend: str, settings: Settings) -> asyncio.Future[Any]:
        def look() -> ProbeResult | tuple[str, bool]:
            """Or why not, and whether a GPU goes unused for it."""
            try:
                return probe(backend, backend_options(self._worker.address, settings, self._worker))
            except BackendUnavailableError as error:
                return str(error), not isinstance(error, NoGpuError)

        return self._thread.submit(look)

    def on_prepare(self, step: str, session: str, seat: Seat) -> asyncio.Future[Any]:
        if session not in self.members:
            self.members[session] = Member(self._worker, seat, partial(self._on_fault, session))
        member = self.members[session]
        member.stop(JobAbortedError("the session's communicators are being rebuilt"))
        return self._start(_Step(step, member), member.prepare)

    def on_make_id(self, step: str, backend: str, settings: Settings) -> asyncio.Future[Any]:
        address, worker = self._worker.address, self._worker
        return self._thread.submit(
            lambda: make_unique_id(backend, backend_options(address, settings, worker))
        )

    def on_connect(
        self, step: str, session: str, bootstrap_info: BootstrapInfo
    ) -> asyncio.Future[Any]:
        member = self.members[session]
        done = self._start(_Step(step, member), partial(member.connect, step, bootstrap_info))
        done.add_done_callback(
            lambda _: setattr(member.context, "reserved", done.exception() is not None)
        )
        return done

    def on_run(self, step: str, session: str, order: Order) -> asyncio.Future[Report]:
        member, slot = self.members[session], self.slots.get(step) or Slot()
        member.recording = None  # Until the job begins, the record may be that of its rebuild.
        on_progress = self._progress_sender(step) if order.show_progress else None
        work = partial(member.run, step, order, slot.inputs, on_progress)
        report: asyncio.Future[Report] = self._loop.create_future()

        def conclude(done: asyncio.Future[Any]) -> None:
            context = member.context
            result: Any = FAILED if done.exception() else done.result()
            context.interrupted |= done.exception() is not None
            if context.abort_signal.error is not None:
                context.interrupt()
                if member not in self._closing:
                    context.silence_abort_signal()
            context.reserved = False
            ok = result is not FAILED
            slot.result = None if order.returns else result
            returned = result if ok and order.returns else None
            digests = context.recorder.digests()
            totals = context.recorder.totals() if digests else None
            report.set_result(Report(ok, context.interrupted, digests, returned, totals))

        self._start(_Step(step, member, order.timeout), work).add_done_callback(conclude)
        return report

    def on_abort(self, step: str, calls_begun: int | None) -> None:
        if self._step is not None and self._step.id == step:
            grace = 0.0 if calls_begun is None else _GRACE_SECONDS
            self._step.doom = monotonic() + grace, calls_begun or 0
            self._enforce_doom(self._step)

    def on_abort_communicators(self, session: str) -> None:
        if session in self.members:
            self.members[session].abort()

    def on_break(self, session: str, failure: Failure) -> None:
        if session in self.members:
            self.members[session].stop(failure.unpack())

    def on_inquire(self, step: str, session: str) -> tuple[Snapshot | None, str]:
        member = self.members.get(session)
        snapshot = member.context.snapshot() if member and member.recording == step else None
        return snapshot, self._thread.stack()

    def on_check_inputs(self, session: str, task_key: str) -> Failure | None:
        errors = settle_failed_fetches(self._worker, task_key)
        if not errors:
            return None
        rank, keys = self.members[session].seat.rank, " or ".join(map(repr, errors))
        where = f"Raised as Dask sent input {keys} to rank {rank}, worker {self._worker.address}."
        return Failure.of(next(iter(errors.values())), where)

    def on_stats(self, session: str) -> dict[str, Any]:
        return self.members[session].stats()

    def on_timeline(self, session: str) -> object:
        return self.members[session].timeline()

    def on_release(self, session: str, pickled_key: bytes) -> None:
        if session in self.members:
            self._thread.submit(partial(self.members[session].release, pickled_key))

    def on_close(self, session: str) -> asyncio.Future[Any] | None:
        member = self.members.pop(session, None)
        if member is None:
            return None
        member.context.reserved = True
        member.stop(JobAbortedError("the session has been closed"))
        self._closing.add(member)
        closed = self._thread.submit(member.close)
        closed.add_done_callback(lambda _: self._closing.discard(member))
        return closed

    def _start(self, step: _Step, work: Callable[[], Any]) -> asyncio.Future[Any]:
        step.member.context.reserved = True
        self._step = step
        done = self._thread.submit(work)
        done.add_done_callback(partial(self._end, step))
        return done

    def _end(self, step: _Step, done: object) -> None:
        if self._step is step:
            self._step = None

    def _on_fault(self, session: str, error: BaseException, raised: bool) -> None:
        """Called from any thread, as soon as the rank knows. Its report may take much longer."""
        member, step = self.members.get(session), self._step
        if member is None:
            return
        where = f"Raised on rank {member.seat.rank}, worker {self._worker.address}."
        failure = Failure.of(error, where)
        fault = Fault.RAISED if raised else failure.fault
        if step is not None and step.member is member:
            begun = member.context.recorder.collectives_begun() if raised else None
            self._tell_from_thread("fault", step.id, fault, failure, begun)
        else:
            self._tell_from_thread("damaged", session)

    def _progress_sender(self, step: str) -> Callable[[float, float | None], None]:
        last = 0.0

        def send(done: float, total: float | None) -> None:
            nonlocal last
            if monotonic() - last > 0.1:
                last = monotonic()
                self._tell_from_thread("progress", step, float(done), total and float(total))

        return send

    def _tell_from_thread(self, op: str, *args: object) -> None:
        with suppress(RuntimeError):  # The worker's loop has closed.
            self._loop.call_soon_threadsafe(self.link.tell, op, *args)

    def _stand_in_for_loop(self, ended: threading.Event) -> None:
        """The loop may itself wait for the GPU, behind the very call that it should abort."""
        while not ended.wait(_STUCK_LOOP_SECONDS):
            if monotonic() - self._last_tick > _STUCK_LOOP_SECONDS:
                self._end_overdue_waits()

    def _end_overdue_waits(self) -> None:
        step = self._step
        for member in list(self.members.values()):
            timeout = (
                step.timeout if step and step.member is member else member.seat.settings.timeout
            )
            if member.context.abort_signal.error is not None:
                member.context.interrupt()
            elif timeout is not None:
                self._enforce_deadline(member, timeout)

    def _tick(self) -> None:
        self._last_tick = monotonic()
        if not self.link.closed or self._closing:
            self._loop.call_later(_TICK_SECONDS, self._tick)
        for member in [*self.members.values(), *self._closing]:
            step = self._step if self._step is not None and self._step.member is member else None
            if member.context.abort_signal.error is not None:
                member.context.interrupt()
            if step is None:
                self._enforce_deadline(member, member.seat.settings.timeout)
            elif step.timeout is not None:
                self._watch_job(step, step.timeout)
            if step is not None:
                self._enforce_doom(step)

    def _watch_job(self, step: _Step, timeout: float) -> None:
        now, waited = monotonic(), self._enforce_deadline(step.member, timeout)
        # A job that polls a request never waits long in one call, yet may wait for ever.
        waited = max(waited, step.member.context.oldest_request_age())
        if waited < STALL_SECONDS:
            step.next_stall_report = 0.0
        elif now >= step.next_stall_report:
            step.next_stall_report = now + min(waited, _LONGEST_SILENCE)
            self.link.tell("stalled", step.id)
        if step.member.context.interrupted and not step.has_reported_interruption:
            step.has_reported_interruption = True
            self.link.tell("interrupted", step.id)
        if now - step.last_word > min(timeout / 4, _LONGEST_SILENCE):
            step.last_word = now
            self.link.tell("ping")

    def _enforce_deadline(self, member: Member, timeout: float) -> float:
        waited = member.context.longest_wait()
        if waited > timeout and member.context.abort_signal.error is None:
            calls = member.context.snapshot().waiting
            where = f" in {calls[0].text} on {calls[0].end[0]}" if calls else ""
            member.stop(CommsTimeoutError(f"rank {member.seat.rank} waited {timeout:g} s{where}"))
        return waited

    def _enforce_doom(self, step: _Step) -> None:
        if step.doom is not None:
            deadline, calls_begun = step.doom
            # A rank that is further than the failed one got cannot end in step with it.
            ahead = step.member.context.recorder.collectives_begun() > calls_begun
            if monotonic() >= deadline or (ahead and step.member.recording == step.id):
                step.member.stop()
