from collections.abc import Callable
from typing import Any

def clock() -> float:
    """Return monotonic seconds, on the clock that times all calls."""

class AbortSignal:
    """Ends the waits of one set of communicators. Any thread may ring it."""

    def __init__(self, on_abort: Callable[[BaseException], None]) -> None: ...
    @property
    def error(self) -> BaseException | None: ...
    def set(self, error: BaseException) -> None: ...
    def clear(self) -> None: ...
    def check(self) -> int:
        """Raise the error, if the abort signal is set."""

class CallHeader:
    """One call, as a backend sees it."""

    #: Equal on ranks that agree on this call and on all before it.
    tag: int
    #: The tag of outgoing messages. It differs only in ``sendrecv``, which joins two calls.
    send_tag: int
    #: The ``clock`` when the call ended, or 0. After ``Schedule.start`` the backend sets it, as
    #: soon as the work is complete or is listed by ``Fabric.in_flight``.
    finished: float

class Work:
    """A schedule that is under way. It advances whether or not a thread waits for it."""

    def test(self) -> bool:
        """Return whether it is complete, without blocking. Raise if it failed."""
    def wait(self) -> Any:
        """Block until ``dst`` may be used, and return what ``Schedule.run`` would have."""

class Schedule:
    """A collective with everything settled but its buffers. Several runs may be under way.

    ``src`` and ``dst`` are contiguous arrays of any type in the backend's memory, or None where
    this rank has none. They are disjoint, except that allreduce, reduce and broadcast also take
    the same memory as both.
    """

    def run(self, call: CallHeader, src: Any, dst: Any) -> Any:
        """Start and wait. On a GPU, "may be used" means by later work on the current stream."""
    def start(self, call: CallHeader, src: Any, dst: Any) -> Work:
        """Start, without waiting for any peer."""
