"""A rank's connections to other world ranks, and the engine that drives them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from ccl_session.backends.host.engine import Engine
from ccl_session.backends.host.kernels import HostKernel
from ccl_session.backends.host.link import Link
from ccl_session.backends.host.schedule import HostSchedule
from ccl_session.backends.host.steps import BufferId, Span, Steps
from ccl_session.backends.protocol import TaggedTransport
from ccl_session.backends.work import AbortSignal, Schedule


class Transport(TaggedTransport):
    """Messages from one peer with one tag arrive in order. A receive knows its message's size."""

    def __init__(self, rank: int, size: int, abort_signal: AbortSignal) -> None:
        self.rank = rank
        self.size = size
        self.abort_signal = abort_signal
        self.engine = Engine(rank, size, abort_signal)
        self.links: dict[int, Link] = {}
        #: Of all ranks, for connecting to the rest at first use.
        self.addresses: dict[int, bytes] = {}
        #: For each rank, the lowest rank with which it shares memory.
        self.host_of: Sequence[int] = range(size)
        #: The room for data in each ring to a rank of this host.
        self.ring_bytes = 0

    @property
    def bytes_sent(self) -> int:
        return self.engine.bytes_sent

    @abstractmethod
    def address(self) -> bytes: ...

    @abstractmethod
    def connect(self, addresses: Mapping[int, bytes], secret: bytes) -> None:
        """Connects to these ranks, which connect to this one at the same time."""

    @abstractmethod
    def connect_later(self, peer: int) -> None:
        """Makes a link to a rank that was not among the first, without waiting for it."""

    def add_links(self, links: Mapping[int, Link]) -> None:
        self.engine.set_links(links)
        self.links.update(links)

    def compile(self, steps: Steps, kernel: HostKernel | None = None) -> Schedule:
        steps.wait()
        for peer in sorted(steps.peers - self.links.keys()):
            self.connect_later(peer)
        return HostSchedule(self.engine, steps.steps, steps.scratch_bytes, kernel)

    def message(self, peer: int, nbytes: int, receiving: bool) -> Schedule:
        steps = Steps()
        if receiving:
            steps.receive(peer, Span(BufferId.DST, 0, nbytes), even_if_empty=True)
        else:
            steps.send(peer, Span(BufferId.SRC, 0, nbytes), even_if_empty=True)
        return self.compile(steps)

    def buffers_sends_to(self, peer: int) -> bool:
        """Whether a send can finish before its receive begins, whatever its size."""
        return self.host_of[peer] == self.host_of[self.rank]

    def interrupt(self) -> bool:
        """Gives up what goes on in the background, and says whether there was any."""
        return False

    def close(self) -> None:
        self.engine.close()
        self.engine.release_buffers()
