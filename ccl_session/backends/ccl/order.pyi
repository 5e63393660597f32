class LaunchOrder:
    """A first-come, first-served lock, whose tickets can be taken now and used by another thread.

    NCCL matches calls by their order alone, so they must be launched as they were recorded.
    Every wait of the holder ends with the abort signal, and so does a wait for this lock.
    """

    @property
    def is_busy(self) -> bool:
        """Whether any call has a ticket."""
    def acquire(self) -> int: ...
    def release(self) -> int: ...
