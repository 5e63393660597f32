from collections.abc import Sequence

from ccl_session.backends.host.engine import Engine
from ccl_session.backends.host.kernels import HostKernel
from ccl_session.backends.host.steps import Step
from ccl_session.backends.work import Schedule

class HostSchedule(Schedule):
    """A list of steps, compiled for the engine.

    The steps must end in a wait, and the engine must have a link to each of their peers.
    """

    def __init__(
        self, engine: Engine, steps: Sequence[Step], scratch_bytes: int, kernel: HostKernel | None
    ) -> None: ...
