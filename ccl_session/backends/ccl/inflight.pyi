from ccl_session.backends.ccl.native_comm import NativeComm
from ccl_session.backends.work import CallHeader

class InFlightCalls:
    """One rank's calls that are queued on the GPU, with their events and buffers.

    Each call waits on the GPU for the one before it, so they complete in order. Only the thread
    that holds the launch order adds calls. Any thread may reap or read them, under the GIL.
    """

    def __len__(self) -> int: ...
    def reap(self) -> int:
        """Remove the calls that are complete, and release their buffers."""
    def clear(self) -> None: ...
    @property
    def oldest_comm(self) -> NativeComm | None:
        """The communicator of the oldest call that has peers, which later calls wait for."""
    def snapshot(self) -> tuple[list[CallHeader], float]:
        """Return the queued calls, and when the oldest reached the front of the queue.

        This makes no CUDA call, so deadlines can be checked while the GPU's driver is blocked.
        """
