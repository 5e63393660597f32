"""What NetworkX's own tests need in order to run with ``NETWORKX_TEST_BACKEND=ccl_session``."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import pytest
from distributed import Client, LocalCluster

from ccl_session import Comms
from ccl_session._networkx import sessions


def prepare(items: Sequence[pytest.Item]) -> None:
    """Make a session on the loopback interface for the test run, unless there is one."""
    if items and sessions.find() is None:
        stack = ExitStack()
        items[0].config.add_cleanup(stack.close)
        cluster = LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
        client = stack.enter_context(Client(stack.enter_context(cluster)))
        stack.enter_context(Comms(client, backend="tcp"))
