"""Comparison of the ranks' call records, to prove a mismatch or to say who waits for whom.

The ranks' snapshots are taken at different moments. But each shows a prefix of its rank's calls,
and every conclusion here follows from program order alone, so a rank that is only slow is never
reported as a mismatch.
"""

from __future__ import annotations

import graphlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from ccl_session.collectives.channels import Channel, ChannelEnd
from ccl_session.collectives.flight_recorder import CallDigests, CallView

#: Identifies one call on all of its ranks: the channel end, and the call's number on it.
CallId = tuple[ChannelEnd, int]
_MAX_LINES = 8


@dataclass(frozen=True)
class Snapshot:
    """The calls that one rank has made, and those that it is waiting for."""

    recent: list[CallView]
    #: The world ranks that take part in each channel.
    parties: dict[Channel, Sequence[int]]
    #: The number of calls that the rank has made at each channel end.
    issued: dict[ChannelEnd, int]
    #: Like ``issued``, but without the calls that are queued on the GPU behind a waiting call.
    reached: dict[ChannelEnd, int]
    #: Calls that have not completed for a while.
    waiting: list[CallView]
    #: The rank can make no further call until all calls of one of these lists complete. Empty while
    #: any of its threads is running.
    blocked_on: list[list[CallId]]
    #: The waiting call at the head of the GPU's queue. A ``sendrecv`` counts as two.
    queue_head: list[CallId]
    #: The waiting sends that can complete before their receive begins.
    buffered: list[CallId]
    #: Whether the job's function has returned on this rank.
    returned: bool
    #: Whether a supervised call by native code, of which there is no record, is waiting.
    waits_in_native_call: bool = False


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(set(ranks))
    shown = ", ".join(map(str, ordered[:16])) + (", ..." if len(ordered) > 16 else "")
    return f"rank{'s' * (len(ordered) != 1)} {shown}"


def digests_agree(all_digests: Iterable[CallDigests]) -> bool:
    """Return whether every channel was used by all of its ranks, for the same calls."""
    entries = defaultdict(list)
    for digests in all_digests:
        for (channel, _), entry in digests.items():
            entries[channel].append(entry)
    return all(len(set(ends)) == 1 and len(ends) == ends[0][2] for ends in entries.values())


class Diagnosis:
    """An analysis of the snapshots of a stalled or failed job, given by world rank.

    It only reads the snapshots. The scheduler builds one for each inquiry, on its event loop.
    """

    def __init__(self, snapshots: Mapping[int, Snapshot]) -> None:
        self._snapshots = snapshots
        self._parties = {c: p for shot in snapshots.values() for c, p in shot.parties.items()}
        self._waiters: dict[CallId, dict[int, CallView]] = defaultdict(dict)
        for rank, shot in snapshots.items():
            for call in shot.waiting:
                self._waiters[call.end, call.number][rank] = call
        #: By receiver, the channels with an object that has been sent and not yet received.
        self._undelivered: dict[int, list[Channel]] = defaultdict(list)
        for shot in snapshots.values():
            for (channel, receiving), sent in shot.issued.items():
                if channel.kind == "objects" and channel.pair and not receiving:
                    receiver = snapshots.get(channel.pair[1])
                    if receiver and receiver.issued.get((channel, True), 0) < sent:
                        self._undelivered[channel.pair[1]].append(channel)

    def mismatch(self) -> str | None:
        """Describe a proven mismatch, or return None if there is no proof."""
        return (
            self._differing_calls()
            or self._unanswered_call()
            or self._unanswered_pattern()
            or self._circular_wait()
        )

    def waits(self) -> list[str]:
        """Describe each call in which ranks wait, and the ranks that have not reached it."""
        native = self._in_native_calls()
        return [f"  {name_ranks(native)} waiting in a call by native code"] * bool(native) + [
            f"{_describe(calls, 'waiting in')}"
            + (f"\n    for {name_ranks(late)}" if (late := self._late(call_id)) else "")
            for call_id, calls in list(self._waiters.items())[:_MAX_LINES]
        ]

    def awaited(self) -> set[int]:
        """Return the ranks that others are waiting for, and that are not waiting themselves."""
        late = {rank for call_id in self._waiters for rank in self._late(call_id)}
        if native := self._in_native_calls():
            late = (late or set(self._snapshots)) - native  # Such a call may involve any rank.
        return late - {rank for rank, shot in self._snapshots.items() if shot.waiting}

    def _in_native_calls(self) -> set[int]:
        return {rank for rank, shot in self._snapshots.items() if shot.waits_in_native_call}

    def _partners(self, end: ChannelEnd) -> list[tuple[int, ChannelEnd]]:
        channel, receiving = end
        if channel.pair is None:
            return [(rank, end) for rank in self._parties[channel]]
        return [(channel.pair[0 if receiving else 1], (channel, not receiving))]

    def _late(self, call_id: CallId) -> list[int]:
        """Return the partners in this call that have not reached it."""
        end, number = call_id
        if end[0].is_pattern:
            senders = self._awaited_senders(call_id) or []
            return [rank for rank in senders if rank not in self._waiters[call_id]]
        return [
            rank
            for rank, theirs in self._partners(end)
            if rank not in self._snapshots or self._snapshots[rank].reached.get(theirs, 0) < number
        ]

    def _awaited_senders(self, call_id: CallId) -> list[int] | None:
        """Return the ranks that may yet send what a pattern waits for, or None if one has."""
        pattern, (receiver,) = call_id[0][0], self._waiters[call_id]
        if any(map(pattern.matches, self._undelivered[receiver])):
            return None
        return [rank for rank in self._parties[pattern] if not self._has_returned(rank)]

    def _has_returned(self, rank: int) -> bool:
        return rank in self._snapshots and self._snapshots[rank].returned

    def _differing_calls(self) -> str | None:
        calls: dict[tuple[Channel, int], dict[int, dict[int, CallView]]] = defaultdict(dict)
        for rank, shot in self._snapshots.items():
            for call in shot.recent:
                calls[call.end[0], call.number].setdefault(call.fingerprint, {})[rank] = call
        for (channel, number), sides in calls.items():
            if len(sides) > 1:
                lines = [_describe(side, "called") for side in list(sides.values())[:_MAX_LINES]]
                return "\n".join([f"ranks disagree on call {number} on {channel}:", *lines])
        return None

    def _unanswered_call(self) -> str | None:
        final: dict[ChannelEnd, dict[int, int]] = {}
        fewest: dict[ChannelEnd, float] = {}
        for rank, shot in self._snapshots.items():
            for call in shot.recent:
                if call.end[0].is_pattern:
                    continue
                if call.end not in final:
                    final[call.end] = {
                        partner: self._snapshots[partner].issued.get(theirs, 0)
                        for partner, theirs in self._partners(call.end)
                        if self._has_returned(partner)
                    }
                    fewest[call.end] = min(final[call.end].values(), default=math.inf)
                if fewest[call.end] < call.number:
                    gone = [other for other, made in final[call.end].items() if made < call.number]
                    return self._describe_unanswered(rank, call, gone)
        return None

    def _unanswered_pattern(self) -> str | None:
        for call_id, calls in self._waiters.items():
            if call_id[0][0].is_pattern and self._awaited_senders(call_id) == []:
                ((rank, call),) = calls.items()
                return self._describe_unanswered(rank, call, self._parties[call.end[0]])
        return None

    def _describe_unanswered(self, rank: int, call: CallView, gone: Sequence[int]) -> str:
        channel, receiving = call.end
        lacking = "making this call"
        if channel.pair is not None:
            lacking = "sending this message" if receiving else "receiving this message"
        lines = [f"{name_ranks(gone)} left the job without {lacking}:"]
        lines.append(_describe({rank: call}, "called"))
        if recent := self._snapshots[gone[0]].recent:
            lines.append(_describe({gone[0]: recent[-1]}, "last called"))
        return "\n".join(lines)

    def _stuck_behind(self, call_id: CallId, stuck: set[CallId]) -> set[CallId]:
        """Return the stuck calls that keep some rank from reaching this call."""
        causes: set[CallId] = set()
        if call_id[0][0].is_pattern:
            # Any one sender can end this wait, so all of them must be stuck.
            each = [self._blocked_by(rank, stuck) for rank in self._awaited_senders(call_id) or ()]
            return causes.union(*each) if all(each) else causes
        for rank in self._snapshots.keys() & self._late(call_id):
            # Tagged messages bypass the GPU's queue, so a running thread may still post them.
            if call_id[0][0].tag is None:
                causes.update(stuck.intersection(self._snapshots[rank].queue_head))
            causes |= self._blocked_by(rank, stuck)
        return causes

    def _blocked_by(self, rank: int, stuck: set[CallId]) -> set[CallId]:
        """Return the stuck calls that hold all of a rank's threads, or none if any can go on."""
        blocked_on = self._snapshots[rank].blocked_on if rank in self._snapshots else []
        each = [stuck.intersection(calls) for calls in blocked_on]
        return set().union(*each) if all(each) else set()

    def _circular_wait(self) -> str | None:
        # Assume that all waits are stuck. Then repeatedly drop those that no stuck wait holds up.
        stuck = set(self._waiters).difference(*(shot.buffered for shot in self._snapshots.values()))
        while True:
            needs = {m: self._stuck_behind(m, stuck) for m in self._waiters if m in stuck}
            if all(needs.values()):
                break
            stuck = {call_id for call_id, causes in needs.items() if causes}
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            for call_id in error.args[1]:
                if call_id[0][0].is_pattern:
                    return self._describe_stuck_pattern(call_id, needs[call_id])
            circle = [_describe(self._waiters[a], "waiting in") for a, _ in pairwise(error.args[1])]
            return "\n".join(["ranks wait for each other in different calls:", *circle])
        return None

    def _describe_stuck_pattern(self, call_id: CallId, causes: set[CallId]) -> str:
        waiter = name_ranks(self._waiters[call_id])
        lines = [f"no rank can send the message that {waiter} is waiting for:"]
        shown = [call_id, *(m for m in self._waiters if m in causes and m != call_id)]
        lines += [_describe(self._waiters[m], "waiting in") for m in shown[:_MAX_LINES]]
        if gone := list(filter(self._has_returned, self._parties[call_id[0][0]])):
            lines.append(f"  {name_ranks(gone)} left the job without sending it")
        return "\n".join(lines)


def _describe(calls: Mapping[int, CallView], doing: str) -> str:
    call = next(iter(calls.values()))
    return f"  {name_ranks(calls)} {doing} {call.text} on {call.end[0]}\n    at {call.source}"
