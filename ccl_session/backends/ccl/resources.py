"""What the GPU fabric and its groups share."""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session.backends.ccl.driver import Driver
from ccl_session.backends.ccl.lending import Loan
from ccl_session.backends.ccl.schedules import Streams
from ccl_session.backends.host.fabric import HostFabric


class GpuResources:
    """One rank's driver, streams, barrier buffer and host channel, and what groups hand out.

    The fabric owns it and gives it to each group. Threads that make calls write the flags, and the
    threads that abort and the fabric's watchdog read them.
    """

    def __init__(
        self, driver: Driver, cupy: Any, host: HostFabric, blocking_collectives: bool
    ) -> None:
        self.xp = cupy
        self.host = host
        self.driver = driver
        self.streams = Streams(driver.launcher, cupy)
        #: Whether collectives run on blocking child communicators.
        self.blocking_collectives = blocking_collectives
        #: The byte that a barrier reduces.
        self.token = cupy.zeros(1, np.uint8)
        self.groups_created = 0
        #: Whether external code was given a communicator's handle in this job.
        self.handle_exported = False
        #: Whether it was ever given a blocking one, which it may use in any job.
        self.blocking_handle_exported = False
        self.loan = Loan(driver, cupy)

    def wait_for_device(self) -> None:
        """Wait for all work on the GPU, and raise if an abort ended the wait."""
        launcher = self.driver.launcher
        self.driver.device.synchronize()
        launcher.abort_signal.check()
        launcher.in_flight.reap()
