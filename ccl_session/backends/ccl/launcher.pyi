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
    """Operations that are launched as one group. ``scalar`` makes them pre-multiplied sums."""

    def __init__(
        self, comm: NativeComm, operations: Iterable[NativeOp], scalar: bytes | None = None
    ) -> None: ...

class Launcher:
    """One rank's way into the library, for the thread that holds ``order``.

    With ``MAX_IN_FLIGHT`` calls queued it waits outside the library, where the abort signal is heard.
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
        """The communicator with which a thread is inside the library."""
    def enter(self, comm: NativeComm) -> int:
        """Announce a call into the library, or raise if the abort signal is set."""
    def leave(self) -> None: ...
    def wait_until_ready(self, comm: NativeComm, what: str) -> int:
        """Poll until the library has done what it was asked, which for a call is to queue it."""
    def check_state(self, comm: NativeComm) -> None:
        """Raise if a queued call has failed, which never completes. For any thread."""
