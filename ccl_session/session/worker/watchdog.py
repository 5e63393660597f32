"""Enforces the deadlines of a worker's ranks, and tells the scheduler when they stall."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from time import monotonic

from ccl_session.collectives.rank_state import RankState
from ccl_session.collectives.snapshots import STALL_SECONDS
from ccl_session.errors import CommsTimeoutError
from ccl_session.session import messages
from ccl_session.session.worker.attempt import Attempt, PendingAbort
from ccl_session.session.worker.member import Member

_TICK_SECONDS = 0.05
#: How long a rank may go on after another has raised. If all end alike, nothing is rebuilt.
_GRACE_SECONDS = 1.0
#: The longest time between two messages to the scheduler during a job.
_LONGEST_SILENCE = 5.0
_BLOCKED_LOOP_SECONDS = 1.0


class Watchdog:
    """Looks at each rank at every tick of the worker's event loop.

    The loop may itself be blocked in the GPU's driver, behind the very call that it should abort.
    So the watchdog owns a backup thread, which enforces the deadlines while no tick comes.
    """

    def __init__(
        self, members: Callable[[], list[Member]], tell: Callable[[messages.FromWorker], None]
    ) -> None:
        self._members = members
        self._tell = tell
        self._last_tick = monotonic()
        self._stopping = threading.Event()

    def start(self) -> None:
        self._tick()
        threading.Thread(target=self._back_up, name="ccl-session-watchdog", daemon=True).start()

    def stop(self) -> None:
        """End the backup thread now, and the ticks once the last rank has been freed."""
        self._stopping.set()

    def abort_attempt(
        self, member: Member, attempt: Attempt, collectives_begun: int | None
    ) -> None:
        """Abort the rank: at once, or after a grace period if another rank's own code raised."""
        grace = 0.0 if collectives_begun is None else _GRACE_SECONDS
        attempt.pending_abort = PendingAbort(monotonic() + grace, collectives_begun or 0)
        _abort_if_due(member, attempt)

    def _tick(self) -> None:
        self._last_tick = monotonic()
        members = self._members()
        if members or not self._stopping.is_set():
            asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        for member in members:
            waited = _enforce_timeout(member)
            if (attempt := member.attempt) is not None:
                if attempt.timeout is not None:
                    self._report_on_job(member, attempt, attempt.timeout, waited)
                _abort_if_due(member, attempt)

    def _back_up(self) -> None:
        while not self._stopping.wait(_BLOCKED_LOOP_SECONDS):
            if monotonic() - self._last_tick > _BLOCKED_LOOP_SECONDS:
                for member in self._members():
                    _enforce_timeout(member)

    def _report_on_job(
        self, member: Member, attempt: Attempt, timeout: float, waited: float
    ) -> None:
        now = monotonic()
        # A job that polls a request never waits long in one call, yet may wait for ever.
        waited = max(waited, member.context.monitor.oldest_request_age())
        if waited < STALL_SECONDS:
            attempt.next_stall_report = 0.0
        elif now >= attempt.next_stall_report:
            attempt.next_stall_report = now + min(waited, _LONGEST_SILENCE)
            self._tell(messages.AttemptStalled(attempt.number))
        if member.context.state is RankState.BROKEN and not attempt.has_reported_interruption:
            attempt.has_reported_interruption = True
            self._tell(messages.CallInterrupted(attempt.number))
        if now - attempt.last_ping > min(timeout / 4, _LONGEST_SILENCE):
            attempt.last_ping = now
            self._tell(messages.Ping())


def _enforce_timeout(member: Member) -> float:
    """Abort the rank if a call has waited too long, and return the longest wait."""
    context, attempt = member.context, member.attempt
    context.interrupt_if_aborted()
    timeout = member.spec.settings.timeout if attempt is None else attempt.timeout
    if timeout is None:
        return 0.0
    waited = context.monitor.longest_wait()
    if waited > timeout and context.abort_signal.error is None:
        calls = context.snapshot().waiting
        where = f" in {calls[0].text} on {calls[0].end[0]}" if calls else ""
        context.abort(CommsTimeoutError(f"rank {member.spec.rank} waited {timeout:g} s{where}"))
    return waited


def _abort_if_due(member: Member, attempt: Attempt) -> None:
    if (pending := attempt.pending_abort) is not None:
        # A rank that has got further than the failed one cannot end in step with it.
        is_ahead = (
            member.recorded_attempt == attempt.number
            and member.context.recorder.collectives_begun() > pending.collectives_begun
        )
        if is_ahead or monotonic() >= pending.deadline:
            member.abort_job()
