"""What a backend gives to the layer above it.

Sizes and offsets are in bytes. Everything has been validated before it gets here.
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

Array: TypeAlias = Any  # of NumPy or CuPy, which share no base class
Kernel: TypeAlias = Any  # a backend's own description of a native reduction
#: Python code that runs schedules one after another, given the call, ``src`` and ``dst``.
Rounds: TypeAlias = Callable[[Any, Array, Array], Any]


class LinkBrokenError(CommsError):
    """A connection failed. Usually a symptom: the cause is a lost worker."""


class Message(NamedTuple):
    """The part of ``src`` that goes to a peer, or of ``dst`` that comes from one."""

    peer: int
    offset: int
    nbytes: int


def messages_of(counts: Sequence[int]) -> tuple[Message, ...]:
    """Cut a buffer into ``counts[rank]`` bytes for each rank, and leave out empty parts."""
    spans = zip(accumulate(counts, initial=0), counts, strict=False)
    return tuple(Message(rank, *span) for rank, span in enumerate(spans) if span[1])


@dataclass(frozen=True)
class BackendOptions:
    """Where one process stands in the network, and what the session asks of it."""

    ip: str
    interface: str | None
    interface_is_chosen: bool = False
    share_gpu: bool = False
    comms_p2p: bool = False
    shared_memory: bool = True
    blocking_collectives: bool = True
    library: str | None = None
    tls: tuple[SSLContext, SSLContext] | None = field(default=None, repr=False)  # accept, dial


@dataclass(frozen=True)
class ProbeResult:
    """What a worker would run a backend with."""

    version: str = ""
    path: str = ""
    interface: str | None = None
    device: str = ""
    device_id: str = ""
    #: Of the GPU, with its host, if the library knows a GPU by that alone.
    pci_address: str = ""
    blocking_collectives: bool = False
    process: str = ""


class Group(ABC):
    """One communicator. Roots and peers count within it; ``ranks`` are its world ranks."""

    #: Whether its collectives are known to need no first use to connect.
    is_connected = False

    def __init__(self, ranks: Sequence[int], world_rank: int) -> None:
        self.ranks = tuple(ranks)
        self.rank = self.ranks.index(world_rank)
        self.size = len(self.ranks)

    @abstractmethod
    def allreduce(self, nbytes: int, kernel: Kernel) -> Schedule: ...

    @abstractmethod
    def reduce(self, nbytes: int, kernel: Kernel, root: int) -> Schedule:
        """``dst`` is None off the root."""

    @abstractmethod
    def reduce_scatter(self, counts: Sequence[int], kernel: Kernel) -> Schedule: ...

    @abstractmethod
    def broadcast(self, nbytes: int, root: int) -> Schedule:
        """From the root's ``src`` to everyone's ``dst``. ``src`` is None off the root."""

    @abstractmethod
    def allgather(self, counts: Sequence[int]) -> Schedule: ...

    @abstractmethod
    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Schedule:
        """Sends and receives that may depend on each other, at most one of each for a peer.

        A send to this rank itself has its receive in the same exchange, and is a copy.
        """

    @abstractmethod
    def barrier(self) -> Schedule:
        """Its ``run`` and ``wait`` hold the calling thread, on a GPU too."""

    @abstractmethod
    def composite(self, rounds: Rounds) -> Schedule:
        """One call that takes Python code. Once started, it runs in another thread."""

    @abstractmethod
    def split(self, call: CallHeader, parts: Sequence[Sequence[int]]) -> Group | None:
        """Makes a group of each part, a list of ranks, and returns the one with this rank.

        It is called inside a procedure, as is ``blocking_twin``.
        """

    def native_handle(self) -> int | None:
        return None

    def blocking_native_handle(self, call: CallHeader) -> int | None:
        """The native handle of a blocking communicator of the same ranks, made once."""
        return None


class TaggedTransport(ABC):
    """Messages between world ranks that are matched by tag, for ``isend`` and ``irecv``."""

    @property
    @abstractmethod
    def bytes_sent(self) -> int:
        """The number of bytes sent to other ranks so far."""

    @abstractmethod
    def message(self, peer: int, nbytes: int, receiving: bool) -> Schedule:
        """Return the schedule that sends ``src`` to a world rank, or receives ``dst`` from it."""


class Fabric(ABC):
    """One rank's connections and groups. After a failure it is closed and made anew."""

    xp: ModuleType = np
    #: Carries tagged messages, if anything does.
    transport: TaggedTransport | None = None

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
        """What the other ranks need in order to connect to this one."""

    @abstractmethod
    def connect(self, bootstrap_info: BootstrapInfo) -> Group:
        """Builds the world."""

    @abstractmethod
    def kernel(self, op: str, dtype: np.dtype[Any], size: int, factor: Array) -> Kernel | None:
        """The native reduction for a group of this size, if there is a correct one."""

    @abstractmethod
    def close(self) -> None: ...

    def buffers_sends_to(self, peer: int) -> bool:
        """Whether a send can finish before its receive begins, whatever its size."""
        return False

    def export_ucx(self, allgather: Callable[[bytes], list[bytes]]) -> tuple[int, list[int]] | None:
        """Native handles of a UCXX worker and its endpoints to all ranks, made once."""
        return None

    def in_flight(self) -> tuple[list[Any], float]:
        """Calls that have returned but not completed, and since when the first is the first."""
        return [], 0.0

    def wait_for_stream(self) -> None:  # noqa: B027
        """Waits until the buffers that the current stream writes are written."""

    def finish(self) -> None:  # noqa: B027
        """Waits for the work that calls left behind them."""

    def abort(self) -> None:  # noqa: B027
        """Gives up the groups at once, as another rank has. The abort signal must be set."""

    def interrupt(self) -> bool:
        """Frees a thread stuck where the abort signal is not heard; says whether that broke the groups."""
        return False
