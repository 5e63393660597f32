"""The interface that a backend implements for the collectives layer.

Sizes and offsets are in bytes. The layer above has validated all arguments.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from ssl import SSLContext
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ccl_session.backends.bootstrap import BootstrapInfo, PeerInfo
from ccl_session.backends.work import AbortSignal, CallHeader, Schedule
from ccl_session.errors import CommsError

Array: TypeAlias = Any  # A NumPy or CuPy array. They share no base class.
Kernel: TypeAlias = Any  # A backend's own description of a native reduction.
#: The body of a composite call: a function of the call, ``src`` and ``dst`` that runs schedules one
#: after another.
Rounds: TypeAlias = Callable[[Any, Array, Array], Any]


class LinkBrokenError(CommsError):
    """A connection failed. This is usually only a symptom of a lost worker."""


class Message(NamedTuple):
    """The part of ``src`` that goes to a peer, or of ``dst`` that comes from one."""

    peer: int
    offset: int
    nbytes: int


def messages_of(sizes: Sequence[int]) -> tuple[Message, ...]:
    """Cut a buffer into ``sizes[rank]`` bytes for each rank, and leave out empty parts."""
    spans = zip(accumulate(sizes, initial=0), sizes, strict=False)
    return tuple(Message(rank, *span) for rank, span in enumerate(spans) if span[1])


@dataclass(frozen=True)
class BackendOptions:
    """One process's network address, and the session's settings that concern its backend."""

    ip: str
    interface: str | None
    #: Whether the user named the interface. If not, it is the one that has the worker's address.
    interface_is_chosen: bool = False
    share_gpu: bool = False
    comms_p2p: bool = False
    shared_memory: bool = True
    blocking_collectives: bool = True
    library: str | None = None
    #: The contexts for accepting and for making connections.
    tls: tuple[SSLContext, SSLContext] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class ProbeResult:
    """The library, device and interface with which a worker would run a backend."""

    version: str = ""
    path: str = ""
    interface: str | None = None
    device: str = ""
    device_id: str = ""
    #: The GPU's host and PCI address, set only if the library identifies a GPU by those alone.
    pci_address: str = ""
    blocking_collectives: bool = False
    process: str = ""


class Group(ABC):
    """The backend's side of one communicator: it builds a schedule for each collective.

    Roots and peers are ranks within the group, and ``ranks`` lists its members' world ranks. The
    connections belong to the fabric, and the group is unusable once that is closed. Any thread that
    makes a call may use it, as may the helper thread that runs composite calls.
    """

    #: Whether the group is fully connected already. If not, its first collective may connect it.
    is_connected = False

    def __init__(self, ranks: Sequence[int], world_rank: int) -> None:
        self.ranks = tuple(ranks)
        self.rank = self.ranks.index(world_rank)
        self.size = len(self.ranks)

    @property
    def on_host(self) -> Group:
        """The same ranks on the fabric's host channel, whose schedules take NumPy arrays."""
        return self

    @abstractmethod
    def allreduce(self, nbytes: int, kernel: Kernel) -> Schedule:
        """Reduce every rank's ``src`` into every rank's ``dst``."""

    @abstractmethod
    def reduce(self, nbytes: int, kernel: Kernel, root: int) -> Schedule:
        """Reduce every rank's ``src`` into the root's ``dst``. Elsewhere ``dst`` is None."""

    @abstractmethod
    def reduce_scatter(self, sizes: Sequence[int], kernel: Kernel) -> Schedule:
        """Reduce every rank's ``src``, and give rank ``r`` the next ``sizes[r]`` bytes."""

    @abstractmethod
    def broadcast(self, nbytes: int, root: int) -> Schedule:
        """Copy the root's ``src`` to every rank's ``dst``. Elsewhere ``src`` is None."""

    @abstractmethod
    def allgather(self, sizes: Sequence[int]) -> Schedule:
        """Join the ``sizes[r]`` bytes of each rank's ``src`` in every rank's ``dst``."""

    @abstractmethod
    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Schedule:
        """Send and receive concurrently, with at most one send and one receive for each peer.

        A send to this rank itself must have its receive in the same exchange, and is a copy.
        """

    @abstractmethod
    def barrier(self) -> Schedule:
        """Wait for all ranks. ``run`` and ``wait`` block the calling thread, even on a GPU."""

    @abstractmethod
    def composite(self, rounds: Rounds) -> Schedule:
        """Wrap Python code as one call. If it is non-blocking, the code runs in a helper thread."""

    @abstractmethod
    def split(self, call: CallHeader, parts: Sequence[Sequence[int]]) -> Group | None:
        """Create a group for each list of ranks in ``parts``, and return this rank's, if any.

        It must be called inside a composite call.
        """

    @abstractmethod
    def free(self, call: CallHeader) -> None:
        """Wait for all ranks, and release the group. It must be called inside a composite call."""

    def native_handle(self) -> int | None:
        """Return the non-blocking ``ncclComm_t``, or None if the backend has none."""
        return None

    def blocking_native_handle(self, call: CallHeader) -> int | None:
        """Return a blocking ``ncclComm_t`` of the same ranks, created at the first request.

        It must be called inside a composite call.
        """
        return None

    def lend(self, library: str) -> int | None:
        """Return a proxy of that communicator for a shared library, or None if it is unsuited."""
        return None


class TaggedTransport(ABC):
    """Messages between world ranks that are matched by tag, for ``isend`` and for objects."""

    @property
    @abstractmethod
    def bytes_sent(self) -> int:
        """The number of bytes sent to other ranks so far."""

    @abstractmethod
    def message(self, peer: int, nbytes: int, receiving: bool) -> Schedule:
        """Return the schedule that sends ``src`` to a world rank, or receives ``dst`` from it."""

    @abstractmethod
    def probe(self, peers: Sequence[int], tag: int) -> list[tuple[int, int]]:
        """Return the world ranks from which a message with this tag has come, each with its size.

        It does not wait. The size is that of the peer's first message that has no receive yet.
        """


class Fabric(ABC):
    """One rank's instance of a backend. It owns the connections and native communicators.

    The worker's job thread creates, connects, finishes and closes it. ``interrupt``, ``abort``,
    ``in_flight`` and ``buffers_sends_to`` are also called from other threads, such as the worker's
    event loop, so they must not wait for a peer or for the GPU. Once a call has been cut short, the
    fabric is closed and a new one is built.
    """

    xp: ModuleType = np
    #: The transport for ``isend`` and ``irecv``, if the backend has one.
    tagged_p2p: TaggedTransport | None = None
    #: The transport for host memory. On a host backend it is ``transport``.
    host_channel: TaggedTransport

    def __init__(self, rank: int, size: int, abort_signal: AbortSignal) -> None:
        self.rank = rank
        self.size = size
        self.abort_signal = abort_signal

    @property
    @abstractmethod
    def groups_created(self) -> int:
        """The number of communicators built so far, for the statistics."""

    @abstractmethod
    def peer_info(self) -> PeerInfo:
        """Return what the other ranks need in order to connect to this one."""

    @abstractmethod
    def connect(self, bootstrap_info: BootstrapInfo) -> Group:
        """Connect to the other ranks, and return the world group."""

    @abstractmethod
    def create_group(self, call: CallHeader, ranks: Sequence[int]) -> Group:
        """Create a group of these world ranks. Only they take part, and each waits for the others.

        It must be called inside a composite call.
        """

    @abstractmethod
    def kernel(self, op: str, dtype: np.dtype[Any], size: int, factor: Array) -> Kernel | None:
        """Return the native reduction for a group of this size, if there is a correct one."""

    @abstractmethod
    def close(self) -> None:
        """Free all connections and communicators, even if other ranks are gone."""

    def buffers_sends_to(self, peer: int) -> bool:
        """Return whether a send of any size to this peer can finish before its receive begins."""
        return False

    def export_ucx(self, allgather: Callable[[bytes], list[bytes]]) -> tuple[int, list[int]] | None:
        """Return pointers to a UCXX worker and its endpoints to all ranks, created only once."""
        return None

    def in_flight(self) -> tuple[list[Any], float]:
        """Return the calls still queued on the GPU, and when the oldest reached the front."""
        return [], 0.0

    def wait_for_stream(self) -> None:  # noqa: B027
        """Wait until the work on the current stream is complete."""

    def finish(self) -> None:  # noqa: B027
        """Wait for the work that the job's calls have left queued."""

    def abort(self) -> None:  # noqa: B027
        """Abort all groups now, because another rank has. The abort signal must be set."""

    @property
    def is_lent(self) -> bool:
        """Whether native code may have made calls in this job, which nothing has recorded."""
        return False

    def longest_lent_call(self) -> float:
        """Return the seconds for which a supervised call by native code has been under way."""
        return 0.0

    def interrupt(self) -> bool:
        """Unblock any thread that cannot poll the abort signal, which must be set.

        Return whether that has left the groups unusable.
        """
        return False
