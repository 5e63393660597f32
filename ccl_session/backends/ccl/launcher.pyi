from collections.abc import Iterable
from typing import Any

from ccl_session.backends.ccl.binding import Library, NativeOp
from ccl_session.backends.ccl.events import EventPool
from ccl_session.backends.ccl.inflight import InFlightCalls
from ccl_session.backends.ccl.native_comm import NativeComm
from ccl_session.backends.ccl.order import LaunchOrder
from ccl_session.backends.work import AbortSignal

MAX_IN_FLIGHT: int

class Batch:
    """Operations to launch as one NCCL group. With ``scalar`` they are pre-multiplied sums."""

    def __init__(
        self, comm: NativeComm, operations: Iterable[NativeOp], scalar: bytes | None = None
    ) -> None: ...

class Launcher:
    """Makes one rank's calls into the library, and tracks them until they complete.

    It owns the launch order, the event pool and the list of calls in flight. Only the thread that
    holds ``order`` may launch. Threads that abort read ``entered``, and the watchdog calls
    ``check_state``.

    When ``MAX_IN_FLIGHT`` calls are queued, a launch waits outside the library, where it can check
    the abort signal.
    """

    #: Whether the library may have work that ``in_flight`` does not list.
    has_untracked_work: bool

    def __init__(self, library: Library, cupy: Any, abort_signal: AbortSignal) -> None: ...
    @property
    def abort_signal(self) -> AbortSignal: ...
    @property
    def order(self) -> LaunchOrder: ...
    @property
    def events(self) -> EventPool: ...
    @property
    def in_flight(self) -> InFlightCalls: ...
    @property
    def entered(self) -> NativeComm | None:
        """The communicator on which a thread is now inside the library, if any."""
    def enter(self, comm: NativeComm) -> int:
        """Note that this thread is entering the library, or raise if the abort signal is set."""
    def leave(self) -> None: ...
    def wait_until_ready(self, comm: NativeComm, what: str) -> int:
        """Poll until the last request on ``comm`` is done. For a collective, done means queued."""
    def check_state(self, comm: NativeComm) -> None:
        """Raise if a queued call has failed, as it would never complete. Any thread may call it."""
