"""Tests of ccl_session.torch, which `make test-torch` runs. Each backend has one 2x2 session."""

from importlib.util import find_spec

import pytest

from ccl_session import Comms
from tests.conftest import WORKERS, backend_options
from tests.helpers import DEADLINE

collect_ignore_glob = [] if find_spec("torch") else ["test_*.py"]


def _load(handle):
    """The ranks take unequal times to load all this, which must not count as a late call."""
    import torch
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp

    if handle.backend != "tcp":
        x = torch.ones(2, 2, device="cuda", requires_grad=True)
        (x @ x).sum().backward()
        torch.cuda.synchronize()


@pytest.fixture(scope="package")
def live_session(client):
    """Gives a backend's session. It replaces a broken one, so that a failure fails one test."""
    sessions = {}

    def get(backend):
        if backend in sessions and sessions[backend].status != "live":
            sessions.pop(backend).destroy()
        if backend not in sessions:
            client.wait_for_workers(WORKERS, DEADLINE)
            comms = Comms(client, prows=2, pcols=2, timeout=30, **backend_options(backend))
            sessions[backend] = comms.init(sorted(client.nthreads())[:4])
            comms.run(_load)
        sessions[backend].run(lambda handle: None)  # Any rebuild is done before the test counts.
        return sessions[backend]

    yield get
    for comms in sessions.values():
        comms.destroy()


@pytest.fixture(params=["tcp", pytest.param("gpu", marks=pytest.mark.gpu)])
def comms(request, live_session):
    return live_session(request.param)


@pytest.fixture
def cpu_comms(live_session):
    return live_session("tcp")
