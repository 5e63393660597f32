"""What a session holds is counted, and trouble with memory is named as such."""

import gc
import logging
import resource
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, get_worker
from distributed.core import Status

from ccl_session import Comms, CommsTimeoutError, WorkerLostError, graph, ml
from ccl_session.session.worker.sizes import memory_of
from tests.conftest import local_cluster
from tests.helpers import assert_works, pids, through, until

MIB = 1 << 20


def held(comms, memory="host"):
    """Whole MiB by owner, on each rank."""
    by_rank = (rank["memory"][memory] for rank in comms.stats())
    return [{owner: n // MIB for owner, n in sizes.items() if n >= MIB} for sizes in by_rank]


def test_memory_is_listed_by_owner(start, backend):
    comms, memory = start(backend, [0, 1]), "gpu" if backend == "gpu" else "host"
    x = comms.distribute(np.ones((MIB // 8, 4)))
    model = ml.NearestNeighbors(comms=comms).fit(np.ones((MIB // 8, 6)))
    comms.run(lambda handle, x: handle.state.update(own=[handle.xp.ones(MIB // 8)]), x)
    assert held(comms, memory) == [{"shards": 2, "models": 3, "state": 1}] * 2
    suffix = " on the GPU" * (backend == "gpu")
    assert comms._repr_html_().count(f"shards: 2.00 MiB{suffix}") == 2

    comms.run(lambda handle: handle.state["own"].append(handle.xp.ones(MIB // 4)))
    x.close()
    del model
    until(lambda: held(comms, memory) == [{"state": 3}] * 2)
    until(lambda: "shards" not in comms._repr_html_())
    with graph.Graph.from_edges(comms, pd.DataFrame({"src": range(9), "dst": 0})):
        assert all(rank["memory"][memory]["graphs"] > 0 for rank in comms.stats())


@dataclass
class Holder:
    values: object


def test_sizes_of_what_jobs_keep():
    array, cycle = np.ones(MIB, np.uint8), []
    cycle += [cycle, array]
    values = [
        array[:10],
        cycle,
        Holder({"a": array, "b": array[::2]}),
        pd.DataFrame({"a": array}),
        [bytes([n % 256]) * 1000 for n in range(1000)],
        np.array([bytes([n % 256]) * 1000 for n in range(1000)], object),
        (array, np, Holder, held),
    ]
    for value in values:
        assert memory_of(value) == (pytest.approx(MIB, rel=0.1), 0)


@contextmanager
def memory_limit(client, room):
    """Gives the workers a limit whose terminate mark is this far above what each uses."""

    def set_limit(dask_worker, room):
        gc.collect()
        used = psutil.Process().memory_info().rss
        dask_worker.memory_manager.memory_limit = room and int((used + room) / 0.95)

    client.run(set_limit, room=room)
    try:
        # After a heartbeat the scheduler knows of the same use. An extra one could overlap with
        # the worker's own, which makes Dask close the worker.
        now, workers = time.time(), client.cluster.scheduler.workers
        until(lambda: all(worker.last_seen > now for worker in list(workers.values())))
        yield
    finally:
        client.run(set_limit, room=0)


def test_data_that_would_end_a_worker_is_refused_first(bare, start):
    comms = start(workers=[0, 1])
    before, message = pids(comms), r"needs \d+\.\d+ MiB on worker .* terminates at .* MiB of shards"
    chunks = da.ones(16 * MIB, chunks=2 * MIB).persist(scheduler=bare)
    bare.compute(chunks.sum()).result()
    with memory_limit(bare, 60 * MIB):
        kept = comms.distribute(np.ones(10 * MIB))
        with pytest.raises(MemoryError, match=message):
            comms.distribute(np.ones(10 * MIB))
        with pytest.raises(MemoryError, match=message):
            comms.distribute(chunks)
        assert held(comms) == [{"shards": 40}] * 2
        kept.close()
        comms.distribute(chunks, join=False).close()
        assert comms.distribute(np.ones(10 * MIB)).counts == [5 * MIB] * 2
    assert (pids(comms), comms.stats()[0]["rebuilds"]) == (before, 0)


def test_placing_again_and_second_copies_are_refused_first_too(bare, start):
    comms = start(workers=[0, 1, 2, 3], retries=1)
    x, before = comms.distribute(np.ones(12 * MIB)), pids(comms)
    comms.recover([0])
    with memory_limit(bare, 40 * MIB):
        with pytest.raises(MemoryError, match=r"placing the data needs 96.00 MiB"):
            comms.run(len, x)
        with pytest.raises(MemoryError, match=r"second copy .* needs 80.00 MiB"):
            comms.submit(lambda handle: np.zeros(10 * MIB))[0].result()
    assert pids(comms.recover([0, 1, 2, 3])) == before


def test_a_worker_that_is_paused_while_it_runs_a_job_is_waited_for(bare, start):
    def job(handle):
        worker = get_worker()
        worker.loop.add_callback(setattr, worker, "status", Status.paused)
        time.sleep(1.8)
        worker.loop.add_callback(setattr, worker, "status", Status.running)
        return np.ones(1)

    comms = start(timeout=1, retries=1)
    assert comms.collect(comms.submit(job)).shape == (4,)


@pytest.mark.gpu
def test_data_that_the_gpu_has_no_room_for_is_refused_first(start):
    def set_limit(handle, room):
        pool = handle.xp.get_default_memory_pool()
        pool.set_limit(room and pool.used_bytes() + room)

    comms = start("gpu", [0, 1])
    comms.run(set_limit, 60 * MIB)
    try:
        kept = comms.distribute(np.ones(10 * MIB))
        with pytest.raises(MemoryError, match=r"needs 80.00 MiB on a GPU that has 60.00 MiB free"):
            comms.distribute(np.ones(10 * MIB))
        assert comms.run(lambda handle, x: float(x.sum()), kept) == [5 * MIB] * 2
    finally:
        comms.run(set_limit, 0)


def test_a_worker_that_was_paused_later_is_named_too(bare, start):
    def set_status(dask_worker, status):
        dask_worker.status = Status[status]

    comms = start(timeout=2)
    first, later = comms.worker_addresses[:2]
    try:
        bare.run(set_status, status="paused", workers=[first])
        futures = comms.submit(lambda handle: 1)
        time.sleep(0.7)
        bare.run(set_status, status="paused", workers=[later])
        with pytest.raises(CommsTimeoutError, match="paused 2 of the workers") as caught:
            futures[0].result()
        assert caught.value.ranks == [0, 1]
    finally:
        bare.run(set_status, status="running")


@pytest.mark.parametrize("retries", [0, 1])
def test_paused_workers_are_named_with_what_they_hold(bare, start, retries):
    def set_status(dask_worker, status):
        dask_worker.status = Status[status]

    comms = start(timeout=1, retries=retries)
    x = comms.distribute(np.ones(MIB))
    waits = [
        lambda: comms.submit(lambda handle: 1)[0].result(),
        lambda: comms.distribute(da.ones(10, chunks=5)),
        lambda: comms.run(lambda handle, value: value, bare.submit(int, 1, pure=False)),
    ]
    bare.run(set_status, status="paused")
    try:
        for wait in waits:
            with pytest.raises(CommsTimeoutError, match=r"is paused.*2.00 MiB of shards") as caught:
                wait()
            assert comms.worker_addresses[3] in str(caught.value)
        assert comms.run(lambda handle, x: len(x), x) == [MIB // 4] * 4
    finally:
        bare.run(set_status, status="running")


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")
def test_an_argument_that_a_worker_cannot_hold_fails_only_its_job(start, method):
    comms, other = start(), start()
    comms.run(lambda handle: handle.state.update(kept=handle.world.allreduce(1)))
    pid = pids(comms)[1]
    limit = psutil.Process(pid).memory_info().vms + 60 * MIB
    before = resource.prlimit(pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    try:
        for argument in (np.zeros(100 * MIB, np.uint8), bytes(100 * MIB)):
            with pytest.raises(MemoryError, match=r"(?s)job's arguments \(100.00 MiB\).*rank 1"):
                through(method, comms)(lambda handle, x: len(x), argument)
    finally:
        resource.prlimit(pid, resource.RLIMIT_AS, before)
    assert comms.run(lambda handle: handle.state["kept"]) == [4] * 4
    assert_works(other)


def test_a_worker_that_its_nanny_ends_for_memory():
    def grow(handle):
        handle.state["large"] = np.ones(500 * MIB, np.uint8)  # between two heartbeats
        time.sleep(60)

    options = {"memory_limit": "500MiB", "silence_logs": logging.CRITICAL}
    with dask.config.set({"distributed.worker.memory.pause": False}):
        with (
            local_cluster(1, **options) as cluster,
            Client(cluster, set_as_default=False) as client,
        ):
            with Comms(client, backend="tcp") as comms:
                x = comms.distribute(np.ones(MIB))
                expected = r"at its memory limit of 500.00 MiB.* 8.00 MiB of shards"
                with pytest.raises(WorkerLostError, match=expected):
                    comms.collect(comms.submit(grow))
                with pytest.raises(WorkerLostError, match=expected):
                    comms.run(len, x)
