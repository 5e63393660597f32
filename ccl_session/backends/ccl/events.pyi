from typing import Any

class EventPool:
    """The current device's events. Destroying one could wait for another session's stuck call."""

    def __init__(self, cupy: Any) -> None: ...
    def order(self, first: int, then: int) -> int:
        """Make later work on the stream ``then`` wait for the work queued on ``first``."""
