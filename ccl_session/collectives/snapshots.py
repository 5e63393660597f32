"""Reads from a running rank what it has called and what it waits for, for the diagnosis."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ccl_session.backends import GPU_BACKENDS
from ccl_session.backends.work import clock
from ccl_session.collectives.diagnosis import Meeting, Snapshot
from ccl_session.collectives.flight_recorder import view_of
from ccl_session.collectives.recorder import Call

if TYPE_CHECKING:
    from ccl_session.collectives.context import Context

#: A call that has taken this long counts as waiting, and is looked into.
STALL_SECONDS = 0.2
_SHOWN_CALLS = 64


def deadline_starts(
    context: Context, blocked: list[Call], flying: list[Call], since: float
) -> dict[Call, float]:
    """Return the calls whose deadlines run, and since when."""
    starts = {half: call.waiting_since for call in blocked for half in _halves(call)}
    # A tagged message has a deadline only while a thread waits for it.
    starts |= {call: call.started for call in context.pending() if not _is_tagged(call)}
    if flying:
        starts |= dict.fromkeys(_halves(flying[0]), min(since, starts.get(flying[0], since)))
    return starts


def take_snapshot(context: Context) -> Snapshot:
    # The job's threads go on meanwhile. Reading in this order, a rank that counts as returned
    # shows all its calls, and none seems to wait with fewer calls than it has made.
    returned, recorder, long_ago = context.returned, context.recorder, clock() - STALL_SECONDS
    blocked, (flying, since) = recorder.waits, context.in_flight()
    starts = deadline_starts(context, blocked, flying, since)
    waiting = [call for call, start in starts.items() if start < long_ago]
    # A thread that runs may yet make any call.
    if not context.threads.may_call() <= {call.thread for call in blocked}:
        blocked = []
    issued = {end: count for end, (count, _, _) in recorder.digests().items()}
    reached, head, queued = dict(issued), None, set()
    if flying and flying[0] in waiting:
        head = flying[0]
        behind = (half for call in (*flying, *starts) for half in _halves(call))
        queued = {call for call in behind if not _is_tagged(call)} - set(_halves(head))
        for call in queued:
            reached[call.signature.end] = min(reached[call.signature.end], call.number - 1)
    return Snapshot(
        recent=[view_of(call) for call in _shown(context, returned, flying)],
        parties=dict(recorder.parties),
        issued=issued,
        reached=reached,
        waiting=[view_of(call) for call in waiting if call not in queued],
        blocked_on=[_meetings(head if head and call in queued else call) for call in blocked],
        queue_head=_meetings(head) if head else [],
        buffered=[_meetings(call)[0] for call in waiting if _is_buffered(context, call)],
        returned=returned,
    )


def _shown(context: Context, returned: bool, flying: list[Call]) -> list[Call]:
    """Return the job's last calls, reaching back before the oldest that is still open."""
    recorder = context.recorder
    recent = [call for call in recorder.recent() if call.started >= recorder.since]
    open_calls = [
        c for c in (*context.requests.copy().values(), *flying) if c.started >= recorder.since
    ]
    oldest = min((call.started for call in open_calls), default=clock())
    # A GPU's queue lets a job run far ahead of the call that went wrong.
    if not (returned and context.backend in GPU_BACKENDS):
        recent = recent[max(sum(call.started < oldest for call in recent) - _SHOWN_CALLS, 0) :]
    return sorted({*open_calls, *recent}, key=lambda call: (call.started, call.number))


def _is_buffered(context: Context, call: Call) -> bool:
    (channel, receiving), fabric = call.signature.end, context.opened
    if channel.pair is None or receiving or fabric is None:
        return False
    return fabric.buffers_sends_to(channel.pair[1])


def _halves(call: Call) -> tuple[Call, ...]:
    return (call,) if call.partner is None else (call, call.partner)


def _is_tagged(call: Call) -> bool:
    return call.signature.end[0].tag is not None


def _meetings(call: Call) -> list[Meeting]:
    return [(half.signature.end, half.number) for half in _halves(call)]
