"""What mypy must see of a session. tests/collectives/test_types.py has it checked."""

from typing import assert_type

import numpy as np
from distributed import Client, Future

from ccl_session import Comms, Communicator, Handle, Shards


def scaled(handle: Handle, factor: float) -> float:
    assert_type(handle.axes["data"], Communicator)
    return handle.rank * factor


def use(client: Client) -> None:
    with Comms(client, mesh={"data": 2}) as comms:
        assert_type(comms.init().recover(), Comms)
        assert_type(comms.run(scaled, 2.0), list[float])
        assert_type(comms.options(name="job").run(scaled, factor=2.0), list[float])
        assert_type(comms.submit(scaled, 2.0), list[Future[float]])
        assert_type(comms.with_retries(len, "text"), int)
        shards = assert_type(comms.distribute(np.arange(4)), Shards)
        assert_type(comms.collect(comms.submit(scaled, shards)), Shards)
