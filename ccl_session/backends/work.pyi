from collections.abc import Callable
from typing import Any

def clock() -> float:
    """Return monotonic seconds, on the clock that times all calls."""

class AbortSignal:
    """A flag with an error, which ends all waits on one fabric when it is set.

    Any thread may set or check it. The first error is kept. ``on_abort`` runs in the thread that
    sets it, just before the waits can see the flag.
    """

    def __init__(self, on_abort: Callable[[BaseException], None]) -> None: ...
    @property
    def error(self) -> BaseException | None: ...
    def set(self, error: BaseException) -> None: ...
    def clear(self) -> None: ...
    def check(self) -> int:
        """Raise the error, if the abort signal is set."""

class CallHeader:
    """One call, as a backend sees it."""

    #: The message tag. It is equal on ranks that agree on this call and on all before it.
    tag: int
    #: The tag of outgoing messages. It differs from ``tag`` only in ``sendrecv``, which is two
    #: calls.
    send_tag: int
    #: The ``clock`` time at which the call ended, or 0. After ``Schedule.start``, the backend sets
    #: it as soon as the work is complete or is listed by ``Fabric.in_flight``.
    finished: float

class Work:
    """A started run of a schedule. It advances whether or not a thread waits for it."""

    def test(self) -> bool:
        """Return whether it is complete, without blocking. Raise if it failed."""
    def wait(self) -> Any:
        """Block until ``dst`` may be used, and return what ``Schedule.run`` would have."""

class Schedule:
    """A collective that is fully prepared except for its buffers. Runs of it may overlap.

    ``src`` and ``dst`` are contiguous arrays of any type in the backend's memory, or None where
    this rank has none. They must not overlap, except that allreduce, reduce and broadcast accept
    the same memory as both.
    """

    def run(self, call: CallHeader, src: Any, dst: Any) -> Any:
        """Start, and wait until ``dst`` may be used: on a GPU, by work on the current stream."""
    def start(self, call: CallHeader, src: Any, dst: Any) -> Work:
        """Start, without waiting for any peer."""
