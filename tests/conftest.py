"""One cluster of worker processes for the whole run, and cached sessions on it."""

import functools
import os
import signal
import subprocess
import sys

import dask
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

from ccl_session import Comms
from tests.topologies import topology_of

WORKERS = 6

# A worker that crashes in compiled code then says where.
os.environ.setdefault("PYTHONFAULTHANDLER", "1")

# A local cluster otherwise gives up a worker that happens to be dead again 15 s after a death.
dask.config.set({"distributed.deploy.lost-worker-timeout": "1 day"})

if sys.platform == "linux":
    # Tests start and kill many workers, whose imports would take most of the time.
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    get_mp_context().set_forkserver_preload(
        ["dask.dataframe", "ccl_session.graph", "ccl_session.ml", "pytest"]
    )

needs_ucx = pytest.mark.skipif(sys.platform != "linux", reason="UCXX exists only for Linux")
#: Between the workers of one machine, the plain names use shared memory.
HOST_BACKENDS = ["tcp", "tcp-network", pytest.param("ucx-network", marks=needs_ucx)]
#: UCX beside shared memory, and both transports between hosts of several ranks.
MORE_HOST_BACKENDS = [
    pytest.param(name, marks=needs_ucx) for name in ("ucx", "tcp-mixed", "ucx-mixed")
]
ALL_BACKENDS = [*HOST_BACKENDS, pytest.param("gpu", marks=pytest.mark.gpu)]


@functools.cache
def gpu_backend():
    """Asks another process, so that this one, the client, never loads a GPU library."""
    script = "from cupy.cuda import runtime as r; r.getDeviceCount(); print(r.is_hip)"
    probe = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return {"False": "nccl", "True": "rccl"}.get(probe.stdout.strip())


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the workers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_backend():
        pytest.skip("no GPU that CuPy can use")


def backend_options(backend):
    """The backend "gpu" means real ranks of the vendor's library that share one GPU."""
    if backend == "gpu":
        return {"backend": gpu_backend(), "share_gpu": True}
    name, _, topology = backend.partition("-")
    return {"backend": name, "shared_memory": topology != "network"}


def local_cluster(n_workers, **options):
    defaults = {
        "host": "127.0.0.1",
        "threads_per_worker": 1,
        "memory_limit": 0,
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    return LocalCluster(n_workers=n_workers, **defaults | options)


@pytest.fixture(scope="session")
def client():
    with local_cluster(WORKERS) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="session")
def session(client):
    """``session(prows, pcols, backend)`` gives a live session, shared by all tests."""
    sessions = {}

    def get(prows, pcols=1, backend="tcp"):
        key = prows, pcols, backend
        if key not in sessions:
            comms = Comms(client, prows=prows, pcols=pcols, timeout=60, **backend_options(backend))
            with topology_of(client, backend):
                sessions[key] = comms.init(sorted(client.nthreads())[: prows * pcols])
        return sessions[key]

    yield get
    for comms in sessions.values():
        comms.destroy()
