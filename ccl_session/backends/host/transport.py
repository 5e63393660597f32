"""Tagged messages between world ranks, which is all that the host algorithms need."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from time import perf_counter
from typing import Protocol

from ccl_session.backends.pacing import SPIN_SECONDS, yield_core
from ccl_session.backends.protocol import Alarm, Array

#: The longest sleep between looks at the alarm.
NAP_SECONDS = 0.02


class Transfer(Protocol):
    def poll(self) -> bool:
        """Whether it is complete. Raises if it failed."""


class Transport(ABC):
    """Messages from one peer with one tag arrive in order. A receive knows its message's size."""

    #: Whether a send to a connected rank can finish before its receive begins, whatever its size.
    buffers_sends = False

    def __init__(self, rank: int, size: int, alarm: Alarm) -> None:
        self.rank = rank
        self.size = size
        self.alarm = alarm
        self.bytes_sent = 0
        #: Of all ranks, for connecting to the rest at first use.
        self.addresses: dict[int, bytes] = {}
        #: The ranks to which nothing moves until they turn to this one.
        self.connecting: set[int] = set()

    @abstractmethod
    def address(self) -> bytes: ...

    @abstractmethod
    def connect(self, addresses: Mapping[int, bytes], secret: bytes) -> None:
        """Connects to these ranks, which connect to this one at the same time."""

    @abstractmethod
    def isend(self, peer: int, tag: int, data: Array) -> Transfer: ...

    @abstractmethod
    def irecv(self, peer: int, tag: int, data: Array) -> Transfer: ...

    @abstractmethod
    def progress(self) -> bool:
        """Moves what can move without blocking, and says whether anything did."""

    @abstractmethod
    def sleep(self, idle_seconds: float) -> None:
        """Blocks until something can move, or for ``NAP_SECONDS``."""

    @abstractmethod
    def close(self) -> None: ...

    def interrupt(self) -> bool:
        """Gives up what goes on in the background, and says whether there was any."""
        return False

    def swap(self, tag: int, dest: int, outgoing: Array, source: int, incoming: Array) -> None:
        self.wait((self.isend(dest, tag, outgoing), self.irecv(source, tag, incoming)))

    def wait(self, transfers: Iterable[Transfer]) -> None:
        alarm, progress = self.alarm, self.progress
        for transfer in transfers:
            idle_since = 0.0
            while not transfer.poll():
                if alarm.error is not None:
                    alarm.check()
                if progress():
                    idle_since = 0.0
                elif not idle_since:
                    idle_since = perf_counter()
                elif (idle := perf_counter() - idle_since) < SPIN_SECONDS:
                    yield_core()
                else:
                    self.sleep(idle)
