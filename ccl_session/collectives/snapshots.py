"""Reads from a running rank what it has called and what it waits for."""

from __future__ import annotations

from typing import Any, Protocol

from ccl_session.backends import GPU_BACKENDS
from ccl_session.backends.protocol import Fabric
from ccl_session.backends.work import clock
from ccl_session.collectives.diagnosis import CallId, Snapshot
from ccl_session.collectives.flight_recorder import FlightRecorder, view_of
from ccl_session.collectives.recorder import Call
from ccl_session.collectives.threads import JobThreads

#: A call that has taken this long counts as waiting, and is reported to the scheduler.
STALL_SECONDS = 0.2
_SHOWN_CALLS = 64


class Waitable(Protocol):
    """A ``Request``."""

    def wait(self) -> Any: ...


class CallMonitor:
    """Knows a rank's unfinished calls, for deadlines and for the diagnosis of a stall.

    The watchdog and the worker's event loop use it while the job's threads go on. It takes no
    lock and makes no GPU call, so it works while the job or the GPU's driver is blocked.
    """

    def __init__(self, backend: str, recorder: FlightRecorder, threads: JobThreads) -> None:
        self.fabric: Fabric | None = None
        self.requests: dict[Waitable, Call] = {}
        #: Whether the job's function has returned, so that the record has all of its calls.
        self.has_returned = False
        self._is_gpu = backend in GPU_BACKENDS
        self._recorder = recorder
        self._threads = threads

    def longest_wait(self) -> float:
        """Return the seconds for which the oldest running deadline has run."""
        starts = self._deadline_starts(self._recorder.waits, *self._in_flight()).values()
        return max(clock() - min(starts) if starts else 0.0, self._longest_lent_call())

    def oldest_request_age(self) -> float:
        return max((clock() - call.started for call in self._pending()), default=0.0)

    def snapshot(self) -> Snapshot:
        # The job's threads go on meanwhile. Reading in this order, a rank that counts as returned
        # shows all its calls, and none seems to wait with fewer calls than it has made.
        returned, recorder, long_ago = self.has_returned, self._recorder, clock() - STALL_SECONDS
        blocked, (in_flight, since) = recorder.waits, self._in_flight()
        starts = self._deadline_starts(blocked, in_flight, since)
        waiting = [call for call, start in starts.items() if start < long_ago]
        # The rank is not blocked while any of its threads runs, as that may yet make any call.
        if not self._threads.may_call() <= {call.thread for call in blocked}:
            blocked = []
        issued = {end: count for end, (count, _, _) in recorder.digests().items()}
        # A wait for an object that has ended meanwhile would seem to wait for the next one.
        waiting = [c for c in waiting if not (c.signature.end[0].is_pattern and c.finished)]
        reached, head, queued = dict(issued), None, set()
        if in_flight and in_flight[0] in waiting:
            head = in_flight[0]
            behind = (half for call in (*in_flight, *starts) for half in _halves(call))
            queued = {call for call in behind if not _is_tagged(call)} - set(_halves(head))
            for call in queued:
                reached[call.signature.end] = min(reached[call.signature.end], call.number - 1)
        return Snapshot(
            recent=[view_of(call) for call in self._recent_calls(returned, in_flight)],
            parties=dict(recorder.parties),
            issued=issued,
            reached=reached,
            waiting=[view_of(call) for call in waiting if call not in queued],
            blocked_on=[_call_ids(head if head and call in queued else call) for call in blocked],
            queue_head=_call_ids(head) if head else [],
            buffered=[_call_ids(call)[0] for call in waiting if self._is_buffered_send(call)],
            returned=returned,
            waits_in_native_call=self._longest_lent_call() > STALL_SECONDS,
        )

    def _longest_lent_call(self) -> float:
        fabric = self.fabric
        return fabric.longest_lent_call() if fabric else 0.0

    def _in_flight(self) -> tuple[list[Call], float]:
        fabric = self.fabric
        return fabric.in_flight() if fabric else ([], 0.0)

    def _pending(self) -> list[Call]:
        return [call for call in list(self.requests.values()) if not call.finished]

    def _deadline_starts(
        self, blocked: list[Call], in_flight: list[Call], since: float
    ) -> dict[Call, float]:
        """Return the calls whose deadlines run, and since when."""
        starts = {half: call.waiting_since for call in blocked for half in _halves(call)}
        # A tagged message has a deadline only while a thread waits for it.
        starts |= {call: call.started for call in self._pending() if not _is_tagged(call)}
        if in_flight:
            head = in_flight[0]
            starts |= dict.fromkeys(_halves(head), min(since, starts.get(head, since)))
        return starts

    def _recent_calls(self, returned: bool, in_flight: list[Call]) -> list[Call]:
        """Return the job's last calls, reaching back before the oldest that is still open."""
        job_start = self._recorder.since
        recent = [call for call in self._recorder.recent() if call.started >= job_start]
        unfinished = *self.requests.copy().values(), *in_flight
        open_calls = [call for call in unfinished if call.started >= job_start]
        oldest = min((call.started for call in open_calls), default=clock())
        # A GPU's queue lets a job run far ahead of the call that went wrong.
        if not (returned and self._is_gpu):
            recent = recent[max(sum(call.started < oldest for call in recent) - _SHOWN_CALLS, 0) :]
        return sorted({*open_calls, *recent}, key=lambda call: (call.started, call.number))

    def _is_buffered_send(self, call: Call) -> bool:
        (channel, receiving), fabric = call.signature.end, self.fabric
        if channel.pair is None or receiving or fabric is None:
            return False
        return fabric.buffers_sends_to(channel.pair[1])


def _halves(call: Call) -> tuple[Call, ...]:
    """Return the call, or for a ``sendrecv`` its receive and its send."""
    return (call,) if call.partner is None else (call, call.partner)


def _is_tagged(call: Call) -> bool:
    return call.signature.end[0].tag is not None


def _call_ids(call: Call) -> list[CallId]:
    return [(half.signature.end, half.number) for half in _halves(call)]
