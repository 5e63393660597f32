"""``handle.checkpoint``: what the next attempt gets, and where it is kept meanwhile."""

import os
import signal
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client

from ccl_session import CollectiveMismatchError, Comms, CommsError, local_handle
from ccl_session.session.scheduler.replicas import ReplicaDirectory, _Entry
from tests.conftest import local_cluster
from tests.helpers import host, until
from tests.session.test_loss import die
from tests.session.test_retries import die_once


def replicas(comms):
    def count(dask_scheduler):
        return len(dask_scheduler.plugins["ccl-session"].coordinator.replicas.entries)

    return comms.client.run_on_scheduler(count), [r["memory"]["replicas"] for r in comms.stats()]


@pytest.mark.parametrize("length", [3, 100_000], ids=["small", "large"])
def test_the_next_attempts_resume_on_fewer_ranks(start, backend, flag, length):
    comms = start(backend, [0, 1, 2, 3], retries=2)

    def job(handle, deaths):
        xp, checkpoint = handle.xp, handle.checkpoint
        first, model = checkpoint.load() or (0, xp.zeros(length))
        parts = {rank: float(part[0]) for rank, part in checkpoint.load_parts().items()}
        for step in range(first, 6):
            model += 1
            checkpoint.save((step + 1, model), part=xp.full(length, 10 * step + handle.rank))
            if step in deaths:
                model += 100  # This must not reach the checkpoint.
                die_once(handle, deaths[step], rank=0)
        return first, parts, set(host(model).tolist()), checkpoint.can_retry

    results = comms.run(job, {1: flag("first"), 3: flag("second")})
    assert results == [(4, {0: 30, 2: 32}, {6}, False), (4, {1: 31}, {6}, False)]
    until(lambda: replicas(comms) == (0, [0, 0]))
    assert comms.run(lambda handle: handle.checkpoint.load()) == [None, None]


class DiesWhenPickled:
    def __reduce__(self):
        threading.Timer(0.3, die).start()
        threading.Event().wait()


def test_a_save_that_is_cut_short_leaves_the_previous_checkpoint(start):
    def job(handle):
        checkpoint = handle.checkpoint
        if checkpoint.load() is None:
            checkpoint.save("old", part=np.zeros(50_000))
            checkpoint.save("new", part=DiesWhenPickled() if handle.rank == 2 else np.ones(50_000))
        return checkpoint.load(), [part.sum() for part in checkpoint.load_parts().values()]

    comms = start("tcp", [0, 1, 2], retries=1)
    assert comms.run(job) == [("old", [0, 0]), ("old", [0])]
    until(lambda: replicas(comms) == (0, [0, 0]))


def test_a_large_checkpoint_is_on_two_workers_and_not_on_the_scheduler(start, flag):
    comms, saved, go = start(), flag("saved"), flag("go")

    def job(handle):
        handle.checkpoint.save(np.zeros(1 << 20, np.uint8))
        saved.set()
        go.wait()
        raise KeyError

    def inline(dask_scheduler):
        entries = dask_scheduler.plugins["ccl-session"].coordinator.replicas.entries
        return [entry.inline for entry in entries.values()]

    futures = comms.options(retries=1).submit(job)
    saved.wait()
    assert sorted(nbytes >> 20 for nbytes in replicas(comms)[1]) == [0, 0, 1, 1]
    assert comms.client.run_on_scheduler(inline) == [None]
    go.set()
    assert isinstance(futures[0].exception(), KeyError)
    until(lambda: replicas(comms) == (0, [0] * 4))


def test_the_second_copy_goes_to_another_host(monkeypatch):
    hosts = {"a1": "a", "a2": "a", "b1": "b", "b2": "b", "stranger": "c"}
    monkeypatch.setattr("ccl_session.session.dask_internals.hosts_of_workers", lambda _: hosts)
    directory = ReplicaDirectory(None, SimpleNamespace(by_worker=hosts.keys() - {"stranger"}))
    directory._load["b1"] = 1
    assert directory._choose_target(_Entry(1, None, 1, {"a1"})) == "b2"
    del hosts["b1"], hosts["b2"]
    assert directory._choose_target(_Entry(1, None, 1, {"a1"})) == "a2"
    del hosts["a2"]
    assert directory._choose_target(_Entry(1, None, 1, {"a1"})) == "stranger"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a second loopback address")
def test_a_checkpoint_outlives_a_whole_host():
    def job(handle):
        if handle.checkpoint.load() is None:
            handle.checkpoint.save(np.ones(50_000), part=np.full(50_000, handle.rank))
            pids = handle.world.allgather_object(os.getpid())
            if handle.rank == 2:
                for pid in pids[:2]:
                    os.kill(pid, signal.SIGKILL)
            threading.Event().wait(0.2)
            handle.world.barrier()
        parts = handle.checkpoint.load_parts()
        return handle.checkpoint.load().sum(), {rank: part[0] for rank, part in parts.items()}

    with local_cluster(0) as cluster, Client(cluster, set_as_default=False) as client:
        spec = cluster.new_spec
        for name, host_ip in enumerate(["127.0.0.1", "127.0.0.1", "127.0.0.2"]):
            cluster.worker_spec[name] = spec | {"options": spec["options"] | {"host": host_ip}}
        cluster.scale(3)
        with Comms(client, backend="tcp", min_workers=1, retries=2).init([0, 1, 2]) as comms:
            assert comms.run(job) == [(50_000, {0: 0, 1: 1, 2: 2})]


def test_misuse(start, backend):
    comms = start(backend)
    with pytest.raises(CollectiveMismatchError, match=r"checkpoint\.save"):
        comms.run(lambda handle: handle.checkpoint.save(1) if handle.rank else None)
    with pytest.raises(TypeError, match="checkpoint, of type lock, cannot be pickled"):
        comms.run(lambda handle: handle.checkpoint.save(threading.Lock()))

    def outside_a_job(session_id, dask_worker):
        local_handle(session_id, dask_worker).checkpoint.load()

    with pytest.raises(CommsError, match="only in a job"):
        comms.client.run(outside_a_job, comms.session_id)
