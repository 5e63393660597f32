"""``run`` launches on the current stream. ``start`` launches on the rank's communication stream,
behind the current one: at once if that cannot block, and otherwise from a helper thread.
"""

from typing import Any

from ccl_session.backends.ccl.launcher import Batch, Launcher
from ccl_session.backends.ccl.memory import CrossStreamAllocator
from ccl_session.backends.protocol import Array, Rounds
from ccl_session.backends.work import Schedule

class Streams:
    """What one rank's schedules share: the communication stream and the helper thread."""

    def __init__(self, launcher: Launcher, cupy: Any) -> None: ...
    @property
    def launcher(self) -> Launcher: ...
    @property
    def allocator(self) -> CrossStreamAllocator: ...
    def synchronize(self) -> int:
        """Wait for the current stream, and raise if the abort signal is set."""

class NativeSchedule(Schedule):
    """One batch. ``copy`` gives the two offsets and the size of a message to the own rank."""

    def __init__(
        self, streams: Streams, batch: Batch, copy: tuple[int, int, int] = (0, 0, 0)
    ) -> None: ...

class BarrierSchedule(Schedule):
    """An allreduce of ``token``, for which the calling thread waits."""

    def __init__(self, allreduce: NativeSchedule, token: Array) -> None: ...

class GpuCompositeSchedule(Schedule):
    """No other call of the rank is launched between its rounds."""

    def __init__(self, streams: Streams, rounds: Rounds) -> None: ...
