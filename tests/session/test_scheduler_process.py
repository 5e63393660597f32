"""What shows only when the scheduler has a process of its own."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client, Scheduler, Worker

from ccl_session import Comms, CommsTimeoutError
from ccl_session.session.client import connection
from tests.ccl.cluster import serve
from tests.ccl.processes import CONTEXT
from tests.helpers import DEADLINE, assert_works

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
MIB = 1 << 20


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    file = str(tmp_path_factory.mktemp("cluster") / "scheduler.json")
    common = {"scheduler_file": file}
    servers = [(Scheduler, {"port": 0})] + [(Worker, {"nthreads": 1, "memory_limit": 0})] * 4
    processes = [CONTEXT.Process(target=serve, args=(kind, common | own)) for kind, own in servers]
    try:
        for process in processes:
            process.start()
        with Client(scheduler_file=file, timeout=DEADLINE, set_as_default=False) as client:
            client.wait_for_workers(4, DEADLINE)
            yield client, processes[0].pid
    finally:
        for process in processes:
            process.kill()
            process.join()


def test_a_shared_argument_is_held_once_for_all_ranks(remote):
    client, pid = remote

    def status(field):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    with Comms(client, backend="tcp") as comms:
        for argument in (np.ones(64 * MIB, np.uint8), bytes(64 * MIB)):
            Path(f"/proc/{pid}/clear_refs").write_text("5")
            before = status("VmRSS")
            assert comms.run(lambda handle, x: len(x), argument) == [64 * MIB] * 4
            assert status("VmHWM") - before < 96 * MIB


def test_what_the_scheduler_cannot_hold_fails_only_its_job(remote):
    client, pid = remote
    with Comms(client, backend="tcp") as comms:
        limit = psutil.Process(pid).memory_info().vms + 40 * MIB
        before = resource.prlimit(pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        try:
            with pytest.raises(
                MemoryError, match="scheduler has no memory for the job's arguments"
            ):
                comms.submit(lambda handle, x: 0, np.zeros(100 * MIB, np.uint8))[0].result()
            with pytest.raises(MemoryError, match="no memory for the job's result; use submit"):
                comms.run(lambda handle: handle.rank or np.zeros(100 * MIB, np.uint8))
        finally:
            resource.prlimit(pid, resource.RLIMIT_AS, before)
        assert_works(comms)


def test_futures_fail_if_the_scheduler_freezes(remote, monkeypatch):
    client, pid = remote
    monkeypatch.setattr(connection, "_LEAST_SILENCE_SECONDS", 1)
    with Comms(client, backend="tcp") as comms:
        os.kill(pid, signal.SIGSTOP)
        try:
            jobs = [comms.options(timeout=1, retries=n).submit(id) for n in (0, 1)]
            for future in jobs[0] + jobs[1]:
                with pytest.raises(CommsTimeoutError, match="scheduler has not answered for 1 s"):
                    future.result(DEADLINE)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert_works(comms)


def test_a_pause_of_the_client_fails_no_job(remote, monkeypatch):
    monkeypatch.setattr(connection, "_LEAST_SILENCE_SECONDS", 1)
    with Comms(remote[0], backend="tcp", timeout=3) as comms:
        # A call through PyDLL keeps the GIL.
        threading.Timer(0.2, ctypes.PyDLL(None).sleep, [4]).start()
        assert comms.run(lambda handle: time.sleep(0.5) or handle.rank) == [0, 1, 2, 3]
