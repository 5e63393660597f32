"""A scheduler and three workers, each in its own process. Only workers have the stand-in CuPy."""

import asyncio
import logging
import os
import sys
from contextlib import contextmanager
from unittest import mock

import dask
from distributed import Client, Scheduler, Worker

from ccl_session import Comms
from ccl_session.backends.ccl import environment
from ccl_session.backends.protocol import BackendOptions
from tests.ccl.processes import CONTEXT
from tests.ccl.standin import SITE
from tests.helpers import LITTLE_MONITORING

SIZE = 3
LOOPBACK = BackendOptions("127.0.0.1", "lo")


def serve(kind, options):
    async def run():
        async with kind(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as server:
            await server.finished()

    logging.disable(logging.INFO)
    with dask.config.set(LITTLE_MONITORING):
        asyncio.run(run())


def _serve_scheduler(options):
    # No worker dies here, so a broken link need not wait long for a death that would explain it.
    with mock.patch("ccl_session.session.scheduler.operation._LOSS_SECONDS", 0.1):
        serve(Scheduler, {"port": 0, **options})


def use_standin(device):
    os.environ["STANDIN_DEVICE"] = device
    sys.path.insert(0, str(SITE))


def _serve_worker(device, options):
    use_standin(device)
    sys.modules["ucxx"] = None  # so that "auto" falls back to tcp on every machine
    serve(Worker, {"nthreads": 1, "memory_limit": 0, **options})


@contextmanager
def standin_cluster(build):
    scheduler_file = {"scheduler_file": str(build.folder / "scheduler.json")}
    processes = [CONTEXT.Process(target=_serve_scheduler, args=(scheduler_file,))]
    for name in range(SIZE):
        options = {"name": name, "local_directory": str(build.folder), **scheduler_file}
        processes.append(CONTEXT.Process(target=_serve_worker, args=(str(build.device), options)))
    for process in processes:
        process.start()
    try:
        with Client(**scheduler_file, set_as_default=False, timeout=60) as client:
            client.wait_for_workers(SIZE, timeout=60)
            yield client
    finally:
        for process in processes:
            process.kill()
            process.join()


def set_gpu(**fields):
    import cupy

    for name, value in fields.items():
        setattr(cupy.cuda.gpu, name, value.encode() if isinstance(value, str) else value)


def _equip(library, gpu):
    set_gpu(**gpu)
    dask.config.set({"ccl-session.library": library})


def forget_environment():
    """As if the process had never used the library."""
    environment._first_settings = None
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        del os.environ[name]


class Rig:
    """The cluster for one test, and the hardware and libraries that its workers seem to have."""

    def __init__(self, client, build):
        self.client, self.build = client, build
        self.events = build.events
        pids = client.run(os.getpid)
        self.workers = sorted(pids)
        self.pids = [pids[worker] for worker in self.workers]
        self.sessions = []

    def equip(self, variant="rccl", architecture="gfx942", ranks=range(SIZE), **gpu):
        for rank in ranks:
            usual = {
                "bus_id": f"0000:0{rank}:00.0",
                "fault": "",
                "software_fnuz": False,
                "slice": 0,
            }
            fields = usual | {"architecture": architecture, **gpu}
            self.on(rank, _equip, str(self.build.path(variant)), fields)

    def set_fault(self, rank, fault):
        self.on(rank, set_gpu, fault=fault)

    def on(self, rank, function, *args, **kwargs):
        worker = self.workers[rank]
        return self.client.run(function, *args, workers=[worker], **kwargs)[worker]

    def start(self, backend="auto", size=SIZE, **options):
        options = {"timeout": 20, "init_timeout": 20} | options
        self.sessions.append(comms := Comms(self.client, backend=backend, **options))
        return comms.init(self.workers[:size])

    def assert_library_unstarted(self):
        assert self.events("id") == self.events("create") == []
