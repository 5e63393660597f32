from ccl_session.backends.ccl.native_comm import NativeComm
from ccl_session.backends.work import CallHeader

class InFlightCalls:
    """Each waits on the GPU for the one before it, so they complete in order."""

    def __len__(self) -> int: ...
    def reap(self) -> int:
        """Forget the calls that are complete, and let go of their buffers."""
    def clear(self) -> None: ...
    @property
    def oldest_comm(self) -> NativeComm | None:
        """The communicator whose kernel the others are waiting for."""
    def snapshot(self) -> tuple[list[CallHeader], float]:
        """Return the calls, and since when the first is the first.

        Makes no CUDA call, so deadlines hold while the GPU's driver is blocked.
        """
