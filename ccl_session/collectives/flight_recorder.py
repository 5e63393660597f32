"""The record of a rank's calls, from which come tags, statistics and the diagnosis of hangs."""

from __future__ import annotations

import hashlib
import linecache
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ccl_session.backends.work import clock
from ccl_session.collectives.channels import Channel, ChannelEnd
from ccl_session.collectives.recorder import Call, CallStats, History, Recorder, Signature

#: How many calls are kept. This is more than a GPU's queue can hold.
RECENT_CALLS = 2048


def fingerprint(value: object) -> int:
    """Return a 64-bit hash that, unlike ``hash``, is the same in all processes."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


#: For each channel end that a job used: the number of calls, their digest, and the number of ranks
#: in the channel.
CallDigests = dict[ChannelEnd, tuple[int, int, int]]


class CallView(NamedTuple):
    """A picklable description of a call, for the scheduler."""

    end: ChannelEnd
    number: int
    fingerprint: int
    text: str
    source: str


def source_of(call: Call) -> str:
    """Return the file, line and source text from which the call was made."""
    code = call.code
    lines = (line for start, stop, line in code.co_lines() if start <= call.offset < stop)
    file, line = code.co_filename, next(lines, None) or code.co_firstlineno
    text = linecache.getline(file, line).strip()
    return f"{file}:{line} in {code.co_name}" + (f": {text}" if text else "")


def view_of(call: Call) -> CallView:
    signature = call.signature
    text = f"{signature.name}({signature.terms})"
    return CallView(signature.end, call.number, signature.fingerprint, text, source_of(call))


class FlightRecorder(Recorder):
    """One rank's recent calls, its statistics, and the current job's digest for each channel.

    The context owns it for the whole session. Threads that make calls write to it through the
    compiled base class. Other threads, such as the worker's event loop, read it meanwhile. There is
    no lock: writers hold the GIL, and readers copy what they iterate over.
    """

    def __init__(self) -> None:
        super().__init__(RECENT_CALLS)
        self.call_stats: dict[tuple[str, str], CallStats] = {}
        self.restart("")

    def restart(self, seed: str) -> None:
        """Begin a job. The seed makes its tags new, so that no stale message can match them."""
        self.seed = seed
        self.histories = {}
        self.parties: dict[Channel, Sequence[int]] = {}
        self.since = clock()

    def history_of(self, signature: Signature) -> History:
        """Return the history of the signature's channel end. Called at its first use in a job."""
        channel = signature.end[0]
        self.parties[channel] = signature.parties
        fresh = History(fingerprint((self.seed, *channel)))
        return self.histories.setdefault(signature.end, fresh)

    def count(self, signature: Signature) -> None:
        """Add to a channel's history, for a call that was recorded before its channel was known."""
        history = self.histories.get(signature.end) or self.history_of(signature)
        history.add(signature.fingerprint)

    def stats_for(self, comm: str, name: str) -> CallStats:
        return self.call_stats.setdefault((comm, name), CallStats())

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Keep the calls made in this block, the session's own, out of the statistics."""
        before = {key: (t.calls, t.bytes, t.seconds) for key, t in self.call_stats.items()}
        try:
            yield
        finally:
            for key, stats in self.call_stats.items():
                stats.calls, stats.bytes, stats.seconds = before.get(key, (0, 0, 0.0))

    def traffic(self) -> dict[str, dict[str, dict[str, float]]]:
        """Return the calls, bytes and seconds for each communicator and kind of call."""
        traffic: dict[str, dict[str, dict[str, float]]] = {"world": {}, "row": {}, "col": {}}
        for (comm, name), stats in list(self.call_stats.items()):
            if stats.calls:
                figures = {"calls": stats.calls, "bytes": stats.bytes, "seconds": stats.seconds}
                traffic.setdefault(comm, {})[name] = figures
        return traffic

    def totals(self) -> dict[str, dict[str, float]]:
        """Return the figures of ``traffic``, summed for each communicator."""
        totals: dict[str, dict[str, float]] = {}
        for comm, operations in self.traffic().items():
            for figures in operations.values():
                total = totals.setdefault(comm, dict.fromkeys(figures, 0))
                for name, value in figures.items():
                    total[name] += value
        return totals

    def digests(self) -> CallDigests:
        return {
            end: (history.count, history.digest, len(self.parties[end[0]]))
            for end, history in list(self.histories.items())
            if not end[0].is_pattern
        }

    def message_balance(self, comm: str) -> Counter[Channel]:
        """Return this job's sends less its receives, for each channel of a communicator."""
        balance: Counter[Channel] = Counter()
        for (channel, receiving), (count, _, _) in self.digests().items():
            if channel.comm == comm and channel.pair is not None:
                balance[channel] += -count if receiving else count
        return balance

    def collectives_begun(self) -> int:
        histories = list(self.histories.items())
        return sum(history.count for end, history in histories if end[0].pair is None)
