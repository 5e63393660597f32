"""When ranks share memory, how much, who else can see it, and what is left of it."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from distributed import Client

from ccl_session import Comms, WorkerLostError
from ccl_session.backends.host import shared_memory
from tests.conftest import HOST_BACKENDS, local_cluster
from tests.helpers import DEADLINE, assert_works, pids, until
from tests.topologies import hosts_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def segments(pid="self"):
    """The size of each mapped segment, by inode."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    fields = [line.split() for line in lines if "memfd:ccl-session" in line]
    spans = {inode: span.split("-") for span, _, _, _, inode, *_ in fields}
    return {inode: int(stop, 16) - int(start, 16) for inode, (start, stop) in spans.items()}


def socket_bytes(handle):
    links = handle._context.fabric.transport._sockets.values()
    return sum(int.from_bytes(link.sock.getsockopt(6, 11, 136)[128:], "little") for link in links)


@pytest.mark.parametrize("shared", [True, False])
def test_data_avoids_the_network_and_is_counted_all_the_same(start, shared):
    comms = start(workers=[0, 1], shared_memory=shared)
    before, counted = comms.run(socket_bytes), [rank["bytes_sent"] for rank in comms.stats()]
    comms.run(lambda handle: handle.world.allreduce(np.ones(2**17)).sum())
    over_sockets = np.subtract(comms.run(socket_bytes), before)
    assert (over_sockets == 0).all() if shared else (over_sockets >= 2**20).all()
    assert (
        np.subtract([rank["bytes_sent"] for rank in comms.stats()], counted).tolist() == [2**20] * 2
    )


def test_segments_are_small_and_go_with_the_session(bare, start):
    comms = start()
    for mapped in bare.run(segments).values():
        assert len(mapped) == 4
        assert max(mapped.values()) < 5 * 2**20
    comms.destroy()
    until(lambda: not any(bare.run(segments).values()))


def test_a_segment_is_private_and_has_no_name():
    with ExitStack() as files, open(os.devnull) as doorbell:
        segment, offer = shared_memory._create(
            shared_memory._SegmentLayout([0, 1]), doorbell.fileno(), files
        )
        files.callback(segment.close)
        status = os.fstat(shared_memory._OFFER.unpack(offer)[1])
    assert (stat.S_IMODE(status.st_mode), status.st_nlink) == (0o600, 0)


def test_nothing_is_left_after_sigkill(start):
    before = set(os.listdir("/dev/shm"))
    comms = start(workers=[0, 1, 2])
    processes = pids(comms)
    with pytest.raises(WorkerLostError):
        comms.run(lambda h: os.kill(os.getpid(), signal.SIGKILL) if h.rank else h.world.barrier())
    comms.destroy()
    until(lambda: not segments(processes[0]))
    assert not [
        name for name in set(os.listdir("/dev/shm")) - before if not name.startswith("sem.")
    ]


def break_on(worker_name, function):
    def patch(dask_worker):
        dask_worker.patch = mock.patch.object(shared_memory, function, side_effect=PermissionError)
        if dask_worker.name == worker_name:
            dask_worker.patch.start()

    return patch


@pytest.mark.parametrize("function", ["_create", "_open"])
def test_a_host_whose_memory_cannot_be_shared_keeps_the_network(bare, start, function):
    bare.run(break_on(1, function))
    try:
        comms = start()
    finally:
        bare.run(lambda dask_worker: dask_worker.patch.stop())
    assert comms.run(hosts_of) == [[0, 1, 2, 3]] * 4
    assert not any(bare.run(segments).values())
    assert_works(comms)


def test_a_file_with_the_right_number_but_another_token_is_refused():
    layout, (reader, writer) = shared_memory._SegmentLayout([0, 1]), os.pipe()
    with ExitStack() as files:
        for fd in (reader, writer):
            files.callback(os.close, fd)
        segment, offer = shared_memory._create(layout, writer, files)
        files.callback(segment.close)
        shared_memory._open(layout, 0, segment, 1, offer).close()
        with pytest.raises(OSError, match="is another one here"):
            shared_memory._open(layout, 0, segment, 1, offer[:-16] + bytes(16))


def test_a_container_with_the_same_host_name_uses_the_network():
    container = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("process namespaces cannot be made here")
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        options = "--no-nanny", "--no-dashboard", "--nthreads", "1", "--host", "127.0.0.1"
        command = [*container, sys.executable, "-m", "dask", "worker", cluster.scheduler_address]
        with subprocess.Popen([*command, *options], cwd=Path(__file__).parents[2]) as worker:
            try:
                with Comms(client, backend="tcp", n_workers=3, init_timeout=DEADLINE) as comms:
                    assert len(set(comms.run(lambda handle: os.uname().nodename))) == 1
                    hosts, inside = comms.run(hosts_of)[0], pids(comms).index(1)
                    assert (len(set(hosts)), hosts.count(hosts[inside])) == (2, 1)
                    assert_works(comms)
            finally:
                worker.kill()


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("how", ["blocking", "wait", "background"])
def test_a_long_wait_sleeps(start, backend, how):
    def job(handle):
        time.sleep(1.5 * handle.rank)
        before = psutil.Process().cpu_times()
        request = handle.world.barrier() if how == "blocking" else handle.world.ibarrier()
        if how == "background":
            time.sleep(1.5 * (1 - handle.rank))
        if request is not None:
            request.wait()
        return sum(psutil.Process().cpu_times()[:2]) - sum(before[:2])

    assert start(backend, [0, 1]).run(job)[0] < 0.5
