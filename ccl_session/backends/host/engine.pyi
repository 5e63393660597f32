from collections.abc import Callable, Mapping

from ccl_session.backends.host.link import Link
from ccl_session.backends.work import AbortSignal

class Engine:
    """The progress engine, which advances all of a rank's running schedules over its links.

    It owns the links and the buffers of unfinished runs, and guards them with one lock, which
    ``with engine:`` takes. Any thread that waits for a schedule drives the engine, without the GIL.
    While schedules are running and no thread waits, a background thread drives it.

    The engine stops for good after a failure, or after the abort signal has ended a wait.
    """

    abort_signal: AbortSignal
    #: The number of bytes sent to other ranks.
    bytes_sent: int
    #: The write end of a pipe. Writing to it wakes the engine from its sleep.
    doorbell: int
    #: How many times a waiting thread polls before it begins to yield its core.
    spins: int
    #: Called in the background thread when it begins.
    on_thread_start: Callable[[], object] | None
    def __init__(self, rank: int, size: int, abort_signal: AbortSignal) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def set_links(self, links: Mapping[int, Link]) -> None:
        """Use these links for these peers from now on. The engine closes them."""
    def share_sleep_flag(self, address: int) -> None:
        """Keep the sleep flag at this shared address. It tells peers when to ring the doorbell."""
    def drain(self) -> None:
        """Read what has arrived, even if no receive is posted for it. Raise if the engine stops."""
    def probe(self, peer: int, tag: int) -> int | None:
        """Return the size of the first message with this tag that has come before its receive."""
    def fail(self, error: Exception) -> None:
        """End all waits with this error."""
    def close(self) -> None: ...
    def release_buffers(self) -> None:
        """Release the buffers of unfinished runs. Call it once no library can write to them."""
