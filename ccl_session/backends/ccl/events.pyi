from typing import Any

class EventPool:
    """A pool of reusable events for the current device.

    Events are never destroyed, because destroying one could block behind another session's stuck
    call.
    """

    def __init__(self, cupy: Any) -> None: ...
    def order(self, first: int, then: int) -> int:
        """Make later work on the stream ``then`` wait for the work queued on ``first``."""
