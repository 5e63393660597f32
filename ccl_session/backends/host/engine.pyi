from collections.abc import Callable, Mapping

from ccl_session.backends.host.link import Link
from ccl_session.backends.work import AbortSignal

class Engine:
    """Drives a rank's links. ``with engine:`` keeps it still.

    While schedules are under way and no thread waits for one, a background thread drives them.
    After a failure, or a wait that the abort signal ended, it does nothing more.
    """

    abort_signal: AbortSignal
    #: To other ranks.
    bytes_sent: int
    #: The pipe that ends a sleep when it is written to.
    doorbell: int
    #: How often a waiter polls before it begins to yield its core.
    spins: int
    #: Called in the background thread when it begins.
    on_thread_start: Callable[[], object] | None
    def __init__(self, rank: int, size: int, abort_signal: AbortSignal) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exc_info: object) -> None: ...
    def set_links(self, links: Mapping[int, Link]) -> None:
        """Use these links for these peers from now on. The engine closes them."""
    def share_sleep_flag(self, address: int) -> None:
        """Say at this address when the doorbell is to be rung."""
    def fail(self, error: Exception) -> None:
        """End all waits with this error."""
    def close(self) -> None: ...
    def release_buffers(self) -> None:
        """Let go of the buffers of unfinished runs, once no library can write to them."""
