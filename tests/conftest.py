"""Cached sessions: of threads for tests that need no cluster, and of processes for the others."""

import functools
import gc
import os
import signal
import subprocess
import sys

import dask
import distributed.scheduler
import pytest
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

from ccl_session import Comms
from ccl_session._common import checkpoints
from tests import tiers
from tests.helpers import LITTLE_MONITORING
from tests.threads import ThreadComms
from tests.topologies import topology_of

WORKERS = 6
#: Each has clusters of its own.
MOST_PYTEST_PROCESSES = 6

# A worker that crashes in compiled code then says where.
os.environ.setdefault("PYTHONFAULTHANDLER", "1")

# A local cluster otherwise gives up a worker that happens to be dead again 15 s after a death.
dask.config.set({"distributed.deploy.lost-worker-timeout": "1 day"})

dask.config.set(LITTLE_MONITORING)
# Dask has no setting for its workers' heartbeats, which come twice a second.
distributed.scheduler.heartbeat_interval = lambda workers: 3

if sys.platform == "linux":
    # Tests start and kill many workers, whose imports would take most of the time.
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    get_mp_context().set_forkserver_preload(["tests.preload"])

needs_ucx = pytest.mark.skipif(sys.platform != "linux", reason="UCXX exists only for Linux")
#: Between the workers of one machine, the plain names use shared memory.
HOST_BACKENDS = [
    "tcp",
    pytest.param("tcp-network", marks=pytest.mark.cluster),
    pytest.param("ucx-network", marks=[pytest.mark.cluster, needs_ucx]),
]
#: UCX beside shared memory, and both transports between hosts of several ranks.
MORE_HOST_BACKENDS = [
    pytest.param(name, marks=[pytest.mark.cluster, needs_ucx])
    for name in ("ucx", "tcp-mixed", "ucx-mixed")
]
ALL_BACKENDS = [*HOST_BACKENDS, pytest.param("gpu", marks=pytest.mark.gpu)]


@functools.cache
def gpu_backend():
    """Asks another process, so that this one, the client, never starts the GPU's runtime."""
    script = "from cupy.cuda import runtime as r; r.getDeviceCount(); print(r.is_hip)"
    probe = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return {"False": "nccl", "True": "rccl"}.get(probe.stdout.strip())


def pytest_configure(config):
    config.pluginmanager.register(tiers)
    gc.set_threshold(20_000)  # For this process alone. The default spends much time on imports.
    # A shell starts a background job with Ctrl-C ignored, and the workers would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One process more than cores, as many tests mostly wait."""
    # The leak tests need the GPU to themselves, and the large tests the memory.
    if gpu_backend() or os.environ.get("CCL_SESSION_TEST_LARGE"):
        return 0
    return min(CPU_COUNT + 1, MOST_PYTEST_PROCESSES)


def pytest_collection_modifyitems(items):
    # These wait the most. At the end, no other tests would be left to use the cores meanwhile.
    items.sort(key=lambda item: item.path.parent.name != "session")


def pytest_collection_finish():
    # Full collections, which many tests ask for, then skip the libraries' objects.
    gc.collect()
    gc.freeze()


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


@pytest.fixture
def saving_at_every_step(monkeypatch):
    """For threaded ranks, which share this process."""
    monkeypatch.setattr(checkpoints, "LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "WORK_PER_SAVE", 0)


@pytest.fixture(scope="session")
def client():
    with local_cluster(WORKERS) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="session")
def session(request):
    """``session(prows, pcols, backend)`` gives a live session, shared by the tests of a tier."""

    def get(prows, pcols=1, backend="tcp"):
        kind = "_thread_sessions" if tiers.on_threads(request.config) else "_cluster_sessions"
        return request.getfixturevalue(kind)(prows, pcols, backend)

    return get


@pytest.fixture(scope="session")
def _thread_sessions():
    sessions = {}

    def get(prows, pcols, backend):
        if backend != "tcp":
            pytest.fail(f"threaded ranks have no {backend} backend; mark the test with 'cluster'")
        key = prows, pcols
        if key not in sessions or sessions[key].status != "live":
            sessions[key] = ThreadComms(prows, pcols)
        return sessions[key]

    yield get
    for comms in sessions.values():
        comms.destroy()


@pytest.fixture(scope="session")
def _cluster_sessions(client):
    sessions = {}

    def get(prows, pcols, backend):
        key = prows, pcols, backend
        if key not in sessions:
            comms = Comms(client, prows=prows, pcols=pcols, timeout=60, **backend_options(backend))
            with topology_of(client, backend):
                sessions[key] = comms.init(sorted(client.nthreads())[: prows * pcols])
        return sessions[key]

    yield get
    for comms in sessions.values():
        comms.destroy()
