class LaunchOrder:
    """A ticket lock that makes a rank launch its calls in the order in which they were made.

    NCCL matches calls by their order alone. A non-blocking call takes its ticket at once, and the
    helper thread may use the ticket later. The abort signal ends every wait of the lock's holder,
    and so indirectly every wait for the lock.
    """

    @property
    def is_busy(self) -> bool:
        """Whether any call holds the lock or is waiting for it."""
    def acquire(self) -> int: ...
    def release(self) -> int: ...
