"""The always-on record of a rank's calls: for tags, statistics, and finding out who disagrees."""

from __future__ import annotations

import hashlib
import linecache
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from types import CodeType
from typing import NamedTuple

#: Enough to reach back past all that a GPU's queue can hold.
RECENT_CALLS = 2048
_MASK = 2**64 - 1
_MULTIPLIER = 0x9E3779B97F4A7C15
_HERE = os.path.dirname(__file__)


def fingerprint(value: object) -> int:
    """Equal in all processes, unlike ``hash``."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


class Channel(NamedTuple):
    """A sequence of calls on which some ranks must agree.

    Either all the collectives of a communicator, or the messages between two world ranks on it.
    """

    comm: str
    pair: tuple[int, int] | None = None
    tag: int | None = None

    def __str__(self) -> str:
        if self.pair is None:
            return self.comm
        tag = "" if self.tag is None else f", tag {self.tag}"
        return f"{self.comm} (from rank {self.pair[0]} to rank {self.pair[1]}{tag})"


#: A channel, and whether this is its receiving end.
End = tuple[Channel, bool]
#: For each end that a job used: its calls, their digest, and how many ends the channel has.
Ledger = dict[End, tuple[int, int, int]]


class Tally:
    __slots__ = ("bytes", "calls", "seconds")

    def __init__(self) -> None:
        self.calls = self.bytes = 0
        self.seconds = 0.0


class Signature:
    """A call with all that its ranks must agree on. Made once, and used for each repeat."""

    __slots__ = ("end", "job", "name", "parties", "stamp", "state", "tally", "terms")

    def __init__(self, name: str, terms: str, end: End, parties: Sequence[int], tally: Tally):
        self.name = name
        self.terms = terms
        self.end = end
        self.parties = parties
        self.tally = tally
        # A send agrees with a receive, so for messages the name is left out.
        self.stamp = fingerprint(terms if end[0].pair else (name, terms))
        #: The last job that made this call, and that job's count and digest of this end.
        self.job: object = None
        self.state: list[int] = []


class CallView(NamedTuple):
    """A call, as it is shown to other processes."""

    end: End
    number: int
    stamp: int
    text: str
    source: str


class Call:
    __slots__ = ("code", "finished", "nbytes", "number", "offset", "signature", "started", "tag")

    signature: Signature
    #: Its place among the job's calls on its channel, from 1.
    number: int
    tag: int
    nbytes: int
    code: CodeType
    offset: int
    started: float
    finished: float | None

    @property
    def source(self) -> str:
        lines = (line for start, stop, line in self.code.co_lines() if start <= self.offset < stop)
        file, line = self.code.co_filename, next(lines, None) or self.code.co_firstlineno
        text = linecache.getline(file, line).strip()
        return f"{file}:{line} in {self.code.co_name}" + (f": {text}" if text else "")

    def view(self) -> CallView:
        signature = self.signature
        text = f"{signature.name}({signature.terms})"
        return CallView(signature.end, self.number, signature.stamp, text, self.source)


class Journal:
    def __init__(self) -> None:
        self.recent: deque[Call] = deque(maxlen=RECENT_CALLS)
        self.tallies: dict[tuple[str, str], Tally] = {}
        self._callers_code: CodeType | None = None
        self.restart("")

    def restart(self, seed: str) -> None:
        """Begins a job. Its tags differ from all earlier ones, so no stale message can match."""
        self._seed = seed
        self._ends: dict[End, list[int]] = {}
        self.parties: dict[Channel, Sequence[int]] = {}
        self.since = perf_counter()

    def tally(self, comm: str, name: str) -> Tally:
        return self.tallies.setdefault((comm, name), Tally())

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Keeps the session's own calls out of the statistics."""
        before = {key: (t.calls, t.bytes, t.seconds) for key, t in self.tallies.items()}
        try:
            yield
        finally:
            for key, tally in self.tallies.items():
                tally.calls, tally.bytes, tally.seconds = before.get(key, (0, 0, 0.0))

    def traffic(self) -> dict[str, dict[str, dict[str, float]]]:
        traffic: dict[str, dict[str, dict[str, float]]] = {"world": {}, "row": {}, "col": {}}
        for (comm, name), tally in list(self.tallies.items()):
            if tally.calls:
                figures = {"calls": tally.calls, "bytes": tally.bytes, "seconds": tally.seconds}
                traffic.setdefault(comm, {})[name] = figures
        return traffic

    def totals(self) -> dict[str, dict[str, float]]:
        """The same, by communicator only."""
        totals: dict[str, dict[str, float]] = {}
        for comm, operations in self.traffic().items():
            for figures in operations.values():
                total = totals.setdefault(comm, dict.fromkeys(figures, 0))
                for name, value in figures.items():
                    total[name] += value
        return totals

    def begin(self, signature: Signature, nbytes: int) -> Call:
        if signature.job is not self._ends:
            self._enter(signature)
        state, call = signature.state, Call()
        call.signature = signature
        call.number = state[0] = state[0] + 1
        call.tag = state[1] = (state[1] * _MULTIPLIER + signature.stamp) & _MASK
        call.nbytes = nbytes
        frame = sys._getframe(4)
        if (code := frame.f_code) is not self._callers_code:
            while code.co_filename.startswith(_HERE) and frame.f_back is not None:
                frame = frame.f_back
                code = frame.f_code
            self._callers_code = code
        call.code, call.offset = code, frame.f_lasti
        call.finished = None
        call.started = perf_counter()
        self.recent.append(call)
        return call

    def _enter(self, signature: Signature) -> None:
        if signature.end not in self._ends:
            channel = signature.end[0]
            self.parties[channel] = signature.parties
            self._ends[signature.end] = [0, fingerprint((self._seed, *channel))]
        signature.job, signature.state = self._ends, self._ends[signature.end]

    def ledger(self) -> Ledger:
        return {
            end: (count, digest, len(self.parties[end[0]]))
            for end, (count, digest) in list(self._ends.items())
        }

    def collectives_begun(self) -> int:
        return sum(state[0] for end, state in list(self._ends.items()) if end[0].pair is None)
