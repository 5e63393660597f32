"""What a backend gives to the layer above it.

Buffers are flat, contiguous ``uint8`` arrays in the backend's own memory, and counts are in
bytes. Everything has been validated before it gets here.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from ssl import SSLContext
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from ccl_session.backends.introductions import Card, Introduction
from ccl_session.errors import CommsError

if TYPE_CHECKING:
    from ccl_session.backends.host.transport import Transport

Array: TypeAlias = Any  # of NumPy or CuPy, which share no base class
Kernel: TypeAlias = Any  # a backend's own description of a native reduction
Message: TypeAlias = tuple[int, int, Array]  # peer, tag, buffer

_BYTE = np.dtype(np.uint8)


class LinkBrokenError(CommsError):
    """A connection failed. Usually a symptom: the cause is a lost worker."""


class Alarm:
    """Ends the waits of one set of communicators. Any thread may ring it."""

    def __init__(self, on_ring: Callable[[BaseException], None]) -> None:
        self.error: BaseException | None = None
        self._on_ring = on_ring

    def ring(self, error: BaseException) -> None:
        if self.error is None:
            try:
                self._on_ring(error)
            finally:
                self.error = error

    def check(self) -> None:
        if self.error is not None:
            raise copy.copy(self.error) if isinstance(self.error, CommsError) else self.error


class Ticket(Protocol):
    """One call. Its tag is equal on ranks that agree on this call and on all before it."""

    tag: int


#: A collective with all settled but its source and its result, two contiguous arrays of any type.
Action: TypeAlias = Callable[[Ticket, Array, Array], None]


def on_bytes(collective: Callable[..., None], *args: object) -> Action:
    def action(call: Ticket, src: Array, dst: Array) -> None:
        collective(call, src.ravel().view(_BYTE), dst.ravel().view(_BYTE), *args)

    return action


@dataclass(frozen=True)
class Site:
    """Where one process stands in the network, and what the session asks of it."""

    ip: str
    interface: str | None
    interface_is_chosen: bool = False
    share_gpu: bool = False
    comms_p2p: bool = False
    library: str | None = None
    tls: tuple[SSLContext, SSLContext] | None = field(default=None, repr=False)  # accept, dial


@dataclass(frozen=True)
class Findings:
    """What a worker would run a backend with."""

    version: str = ""
    path: str = ""
    interface: str | None = None
    device: str = ""
    device_id: str = ""
    process: str = ""


class Group(ABC):
    """One communicator. Roots and peers count within it; ``ranks`` are its world ranks."""

    def __init__(self, ranks: Sequence[int], world_rank: int) -> None:
        self.ranks = tuple(ranks)
        self.rank = self.ranks.index(world_rank)
        self.size = len(self.ranks)

    @abstractmethod
    def allreduce(self, call: Ticket, src: Array, dst: Array, kernel: Kernel) -> None: ...

    @abstractmethod
    def reduce(self, call: Ticket, src: Array, dst: Array, kernel: Kernel, root: int) -> None:
        """``dst`` is None off the root."""

    @abstractmethod
    def reduce_scatter(
        self, call: Ticket, src: Array, dst: Array, kernel: Kernel, counts: Sequence[int]
    ) -> None: ...

    @abstractmethod
    def broadcast(self, call: Ticket, buffer: Array, root: int) -> None: ...

    @abstractmethod
    def allgather(self, call: Ticket, src: Array, dst: Array, counts: Sequence[int]) -> None: ...

    @abstractmethod
    def exchange(self, call: Ticket, sends: list[Message], receives: list[Message]) -> None:
        """Sends and receives that may depend on each other. None is to this rank itself."""

    @abstractmethod
    def barrier(self, call: Ticket) -> None: ...

    @abstractmethod
    def split(self, call: Ticket, parts: Sequence[Sequence[int]]) -> Group | None:
        """Makes a group of each part, a list of ranks, and returns the one with this rank."""

    def prepare_allreduce(self, nbytes: int, kernel: Kernel) -> Action:
        return on_bytes(self.allreduce, kernel)

    def native_handle(self) -> int | None:
        return None

    def blocking_twin(self, call: Ticket) -> int | None:
        """The native handle of a blocking communicator of the same ranks, made once."""
        return None


class Fabric(ABC):
    """One rank's connections and groups. After a failure it is closed and made anew."""

    xp: ModuleType = np
    #: Carries tagged messages, if anything does.
    transport: Transport | None = None
    #: Whether a blocking send can finish before its receive begins, whatever its size.
    buffers_sends = False

    def __init__(self, rank: int, size: int, alarm: Alarm) -> None:
        self.rank = rank
        self.size = size
        self.alarm = alarm
        self.groups_created = 0

    @abstractmethod
    def card(self) -> Card:
        """What the other ranks need in order to connect to this one."""

    @abstractmethod
    def connect(self, introduction: Introduction) -> Group:
        """Builds the world."""

    @abstractmethod
    def kernel(self, op: str, dtype: np.dtype[Any], size: int, factor: Array) -> Kernel | None:
        """The native reduction for a group of this size, if there is a correct one."""

    @abstractmethod
    def close(self) -> None: ...

    def lend_ucx(self, allgather: Callable[[bytes], list[bytes]]) -> tuple[int, list[int]] | None:
        """Native handles of a UCXX worker and its endpoints to all ranks, made once."""
        return None

    def in_flight(self) -> tuple[list[Any], float]:
        """Calls that have returned but not completed, and since when the first is the first."""
        return [], 0.0

    def wait_for_stream(self) -> None:  # noqa: B027
        """Waits until the buffers that the current stream writes are written."""

    def finish(self) -> None:  # noqa: B027
        """Waits for the work that calls left behind them."""

    def interrupt(self) -> bool:
        """Frees a thread stuck where the alarm is not heard; says whether that broke the groups."""
        return False
