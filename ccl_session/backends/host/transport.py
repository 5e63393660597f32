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
    """Owns a rank's engine, and creates the links to its peers.

    Messages with the same peer and tag arrive in order, and a receive must know its message's size.
    The job thread connects and closes the transport. Any thread that plans a call may compile a
    schedule and so add a link, and any thread may call ``interrupt``.
    """

    def __init__(self, rank: int, size: int, abort_signal: AbortSignal) -> None:
        self.rank = rank
        self.size = size
        self.abort_signal = abort_signal
        self.engine = Engine(rank, size, abort_signal)
        self.links: dict[int, Link] = {}
        #: All ranks' addresses, for the peers that are connected at first use.
        self.addresses: dict[int, bytes] = {}
        #: For each rank, the lowest rank with which it shares memory.
        self.host_of: Sequence[int] = range(size)
        #: The data capacity of each ring buffer to a rank of this host.
        self.ring_bytes = 0

    @property
    def bytes_sent(self) -> int:
        return self.engine.bytes_sent

    @abstractmethod
    def address(self) -> bytes:
        """Return what a peer needs in order to connect to this rank."""

    @abstractmethod
    def connect(self, addresses: Mapping[int, bytes], secret: bytes) -> None:
        """Connect to these ranks, which connect to this one at the same time.

        ``addresses`` includes this rank. On return, ``add_links`` must have been given a link to
        each of them. ``secret`` is known only to the session's ranks. A transport that accepts
        connections itself makes each peer prove that it has it. UCX offers no way to do that.
        """

    @abstractmethod
    def connect_later(self, peer: int) -> None:
        """Add a link to a rank that ``connect`` left out, without waiting for that rank."""

    def add_links(self, links: Mapping[int, Link]) -> None:
        self.engine.set_links(links)
        self.links.update(links)

    def compile(self, steps: Steps, kernel: HostKernel | None = None) -> Schedule:
        """Return the steps as a schedule, and begin to connect to any new peers."""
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

    def probe(self, peers: Sequence[int], tag: int) -> list[tuple[int, int]]:
        for peer in peers:
            if peer not in self.links:
                self.connect_later(peer)
        self.engine.drain()
        sizes = ((peer, self.engine.probe(peer, tag)) for peer in peers)
        return [(peer, nbytes) for peer, nbytes in sizes if nbytes is not None]

    def buffers_sends_to(self, peer: int) -> bool:
        """Return whether a send of any size to this peer can finish before its receive begins."""
        return self.host_of[peer] == self.host_of[self.rank]

    def interrupt(self) -> bool:
        """Cancel connecting in the background, and return whether any was going on."""
        return False

    def close(self) -> None:
        self.engine.close()
        self.engine.release_buffers()
