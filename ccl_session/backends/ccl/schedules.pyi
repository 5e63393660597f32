"""The schedules of the GPU backend.

``run`` launches on the current stream. ``start`` launches on the rank's communication stream, after
the work queued on the current stream. It does so at once if the launch cannot block, and otherwise
from a helper thread.
"""

from typing import Any

from ccl_session.backends.ccl.launcher import Batch, Launcher
from ccl_session.backends.ccl.memory import CrossStreamAllocator
from ccl_session.backends.protocol import Array, Rounds
from ccl_session.backends.work import Schedule

class Streams:
    """Owns what a rank's schedules share: the communication stream and the helper thread."""

    def __init__(self, launcher: Launcher, cupy: Any) -> None: ...
    @property
    def launcher(self) -> Launcher: ...
    @property
    def allocator(self) -> CrossStreamAllocator: ...
    def synchronize(self) -> int:
        """Wait for the current stream, and raise if the abort signal is set."""
    def release(self, cupy: Any) -> None:
        """Leave the communication stream, which must be idle, to the device's next fabric.

        A stream takes GPU memory, and a closed fabric would keep its own until a full collection.
        """

class NativeSchedule(Schedule):
    """Launches one batch.

    ``copy`` is the source offset, destination offset and size of a message to this rank itself.
    """

    def __init__(
        self, streams: Streams, batch: Batch, copy: tuple[int, int, int] = (0, 0, 0)
    ) -> None: ...

class BarrierSchedule(Schedule):
    """An allreduce of ``token``, for which the calling thread waits."""

    def __init__(self, allreduce: NativeSchedule, token: Array) -> None: ...

class GpuCompositeSchedule(Schedule):
    """A composite call. No other call of this rank is launched between its rounds."""

    def __init__(self, streams: Streams, rounds: Rounds) -> None: ...
