"""Workers die, freeze, join and leave; clients are interrupted and die."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client

from ccl_session import (
    Comms,
    CommsError,
    CommsTimeoutError,
    SessionClosedError,
    WorkerLostError,
    ml,
)
from tests.conftest import backend_options, local_cluster
from tests.helpers import (
    DEADLINE,
    assert_nothing_left,
    assert_works,
    created,
    host,
    pids,
    sums,
    through,
    until,
)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill(client, worker):
    os.kill(client.run(os.getpid, workers=[worker])[worker], signal.SIGKILL)
    until(lambda: worker not in client.nthreads())


def die_in_a_call(handle, count):
    handle.state["runs"] = handle.state.get("runs", 0) + 1
    x = handle.xp.ones(count)
    host(handle.world.allreduce(x, out=x))
    if handle.rank == 2:
        threading.Timer(0.05, die).start()
    while True:
        host(handle.world.allreduce(x, "max", out=x)[:1])


@pytest.mark.parametrize(("method", "count"), [("run", 1), ("submit", 4_000_000)])
def test_a_worker_dies_in_a_call(bare, start, backend, method, count):
    comms = start(backend, n_workers=4)
    before, victim = pids(comms), comms.worker_addresses[2]
    queued = []

    def job(*args):
        futures = comms.submit(*args)
        queued.extend(comms.submit(sums))
        return futures

    with pytest.raises(WorkerLostError, match=r"rank 2 .* call recover\(\)") as caught:
        comms.run(die_in_a_call, count) if method == "run" else bare.gather(
            job(die_in_a_call, count)
        )
    assert (caught.value.ranks, caught.value.workers) == ([2], [victim])
    assert all(isinstance(future.exception(DEADLINE), WorkerLostError) for future in queued)
    with pytest.raises(WorkerLostError):
        through(method, comms)(sums)
    assert "needs recover()" in repr(comms)
    assert comms.status == "broken"

    assert comms.recover() is comms
    assert (comms.size, comms.generation) == (4, 1)
    assert_works(comms)
    assert comms.run(lambda handle: (handle.state, handle.generation)) == [({}, 1)] * 4
    assert set(before) - set(pids(comms)) == {before[2]}


def test_a_worker_dies_between_jobs(bare, start, backend):
    comms = start(backend, [3, 2, 1, 0], pcols=2)
    data = np.arange(40.0)
    lazy = comms.distribute(da.from_array(data, chunks=7))
    aligned = comms.distribute(da.from_array(-data, chunks=13), like=lazy)
    local = comms.distribute(data)
    results = comms.submit(lambda handle: np.full(2, handle.rank))
    collected = comms.collect(results).to_dask()

    kill(bare, comms.worker_addresses[1])
    until(lambda: results[1].status == "error")
    for lost in (results[1].result, lambda: bare.compute(collected).result(DEADLINE)):
        with pytest.raises(WorkerLostError, match="rank 1"):
            lost()
    assert list(results[0].result()) == [0, 0]
    with pytest.raises(ValueError, match="pcols=2 does not fit 3 workers"):
        comms.recover()

    comms.recover(comms.worker_addresses[2:])
    assert comms.shape == (1, 2)
    placed = comms.run(lambda _, *args: list(map(host, args)), lazy, aligned, lazy.positions)
    for x, y, rows in placed:
        assert len(rows)
        np.testing.assert_array_equal([x, y], [data[rows], -data[rows]])
    assert sum(lazy.counts) == 40
    with pytest.raises(CommsError, match="distribute the data again"):
        comms.run(lambda _, x: x, local)


def test_recover_with_fewer_and_with_more(bare, start, backend):
    everyone = start(backend)
    subset = start(backend, [0, 1, 2])
    survivors = subset.worker_addresses[1:]
    kill(bare, subset.worker_addresses[0])
    assert everyone.recover(
        sorted(set(everyone.worker_addresses) & set(bare.nthreads()))
    ).shape == (3, 1)
    assert_works(everyone)
    bare.wait_for_workers(4, DEADLINE)
    assert everyone.size == 3
    assert subset.recover().worker_addresses == survivors
    assert_works(subset)
    assert everyone.recover(list(bare.nthreads())).shape == (2, 2)
    assert_works(everyone)


def die_in(method):
    from ccl_session.session.worker.member import Member

    setattr(Member, method, lambda *args: die())


@pytest.mark.parametrize(("rank", "method"), [(3, "prepare"), (0, "connect")])
def test_a_worker_dies_during_init(bare, backend, rank, method):
    """Rank 0 has made the unique ID."""
    workers = sorted(bare.nthreads())
    bare.run(die_in, method, workers=[workers[rank]])
    comms = Comms(bare, **backend_options(backend))
    with pytest.raises(WorkerLostError, match=f"rank {rank} "):
        comms.init(workers)
    lost = workers.pop(rank)
    until(lambda: lost not in bare.nthreads())  # Dask may hear of it later than we do.
    assert_nothing_left(bare)
    with comms.init(workers):
        assert_works(comms)


def test_a_worker_that_recover_drops_may_die_meanwhile(bare, start):
    comms = start()
    kept, dropped = comms.worker_addresses[:2], comms.worker_addresses[2]

    def delay_next_connect():
        from ccl_session.session.worker.member import Member

        def connect(*args, original=Member.connect):
            Member.connect = original
            time.sleep(0.5)
            original(*args)

        Member.connect = connect

    bare.run(delay_next_connect, workers=kept[:1])
    bare.run(die_in, "close", workers=[dropped])
    assert_works(comms.recover(kept))


def test_a_worker_dies_during_destroy(bare, start, backend):
    comms = start(backend)
    victim = comms.worker_addresses[1]
    bare.run(die_in, "close", workers=[victim])
    comms.destroy()
    until(lambda: victim not in bare.nthreads())
    with pytest.raises(SessionClosedError):
        comms.run(sums)


@pytest.fixture
def freeze():
    frozen = []

    def freeze(pid):
        frozen.append(pid)
        os.kill(pid, signal.SIGSTOP)
        return lambda: os.kill(pid, signal.SIGCONT)

    yield freeze
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("method", "job"), [("run", sums), ("run", lambda handle: None), ("submit", sums)]
)
def test_a_frozen_worker(start, backend, freeze, method, job):
    comms = start(backend)
    assert_works(comms)
    thaw = freeze(pids(comms)[1])
    with pytest.raises(CommsTimeoutError, match=r"rank 1 .* does not answer") as caught:
        through(method, comms.options(timeout=1))(job)
    assert caught.value.ranks == [1]
    if (method, job) == ("run", sums):
        assert "waiting in allreduce" in str(caught.value)
        assert "on world" in str(caught.value)
    thaw()
    assert_works(comms)


def test_a_frozen_member_that_holds_the_inputs(bare, start, freeze):
    comms, patient = start(timeout=1), start()
    part = bare.submit(np.ones, 3, workers=comms.worker_addresses[1:2])
    part.result()
    data = da.from_delayed(part, (3,), float) + 1
    thaw = freeze(pids(patient)[1])
    negated = bare.submit(np.negative, part, workers=comms.worker_addresses[1:2])
    for use in (lambda: comms.distribute(data), lambda: comms.run(id, negated)):
        with pytest.raises(CommsTimeoutError) as caught:
            use()
        assert caught.value.ranks == [1]
    thaw()
    assert sum(patient.distribute(data).counts) == 3


def test_distribute_ends_with_its_session_and_follows_a_recovery(start, flag):
    def load(started, go):
        started.set()
        go.wait()
        return np.ones(3)

    def begin(name):
        started, go = flag(f"{name} started"), flag(f"{name} go")
        data = da.from_delayed(dask.delayed(load)(started, go), (3,), float)
        loading = pool.submit(comms.distribute, data)
        started.wait()
        return loading, go

    comms = start()
    with ThreadPoolExecutor(1) as pool:
        loading, go = begin("first")
        comms.recover(comms.worker_addresses[:2])
        go.set()
        assert sorted(comms.run(lambda _, x: len(x), loading.result(DEADLINE))) == [0, 3]
        loading, go = begin("second")
        comms.destroy()
        assert isinstance(loading.exception(DEADLINE / 2), SessionClosedError)
        go.set()


def test_moving_to_other_workers_while_jobs_fail(bare, start):
    """Neither a rebuild nor a job may reach the old workers once the session has left them."""

    def count(handle):
        handle.state["jobs"] = handle.state.get("jobs", 0) + 1
        return handle.generation, handle.state["jobs"]

    def fail(handle):
        handle.world.allreduce(1 / handle.rank)

    def give_jobs():
        results = []
        while not done.is_set():
            try:
                results.append(comms.run(count)[0])
                comms.run(fail)
            except (ZeroDivisionError, CommsError) as error:
                errors.add(str(error))
        return results

    comms, done, errors = start(workers=[0, 1]), threading.Event(), set()
    with ThreadPoolExecutor(1) as pool:
        jobs = pool.submit(give_jobs)
        try:
            for move in range(12):
                time.sleep(0.03)
                comms.recover([0, 1] if move % 2 else [2, 3])
        finally:
            done.set()
    assert jobs.result() == sorted(set(jobs.result()))
    assert errors - {"the session was recovered after this job was submitted; submit it again"} == {
        "division by zero"
    }


def test_neighbours_fitted_on_shards_of_a_dask_array_outlive_a_worker(bare, start):
    comms, rows = start(n_workers=4), np.arange(16.0).reshape(8, 2)
    model = ml.NearestNeighbors(1).fit(comms.distribute(da.from_array(rows, chunks=2)))
    kill(bare, comms.worker_addresses[1])
    comms.recover()
    assert model.kneighbors(rows, return_distance=False).ravel().tolist() == list(range(8))


def test_recover_leaves_a_frozen_worker_behind(bare, start, backend, freeze):
    comms = start(backend)
    survivors = comms.worker_addresses[:3]
    thaw = freeze(pids(comms)[3])
    with pytest.raises(CommsTimeoutError):
        comms.options(timeout=1).run(sums)
    assert comms.recover().worker_addresses == survivors
    assert_works(comms)
    thaw()
    assert comms.recover().size == 4
    assert_works(comms)


def test_jobs_that_are_tried_again_do_not_hold_up_a_recovery(start, freeze):
    def retry():
        with contextlib.suppress(CommsError):
            return comms.run(lambda handle: handle.size)

    comms = start(timeout=20, init_timeout=10)
    thaw = freeze(pids(comms)[3])
    with pytest.raises(CommsTimeoutError):
        comms.options(timeout=1).run(sums)
    with ThreadPoolExecutor(1) as pool:
        retrying = pool.submit(until, retry)
        time.sleep(0.1)
        assert comms.recover().size == 3
        assert retrying.result() == [3] * 3
    thaw()


def test_init_and_destroy_with_a_frozen_worker(bare, start, freeze):
    comms = start(timeout=1)
    thaw = freeze(pids(comms)[2])
    comms.destroy()
    with pytest.raises(CommsTimeoutError, match="init_timeout=1") as caught:
        Comms(bare, backend="tcp", init_timeout=1).init()
    assert caught.value.workers == comms.worker_addresses[2:3]
    thaw()


def interrupt_when(condition):
    main = threading.main_thread().ident
    thread = threading.Thread(
        target=lambda: until(condition) and signal.pthread_kill(main, signal.SIGINT)
    )
    thread.start()


def test_ctrl_c(bare, start, backend, flag):
    comms, started, go = start(backend), flag("started"), flag("go")

    def job(handle):
        if handle.rank == 0:
            started.set()
            go.wait()
        return sums(handle)

    interrupt_when(started.is_set)
    with pytest.raises(KeyboardInterrupt):
        comms.run(job)

    waiting, later = Comms(bare, **backend_options(backend)), time.monotonic() + 0.3
    interrupt_when(lambda: time.monotonic() > later)
    with pytest.raises(KeyboardInterrupt):
        waiting.init()  # Rank 0 is still busy, so this cannot have finished.
    go.set()
    assert_works(comms)
    with waiting:
        assert_works(waiting)


def test_ctrl_c_for_the_whole_process_group_spares_members_only():
    def interrupt_a_program(handle):
        with subprocess.Popen(["sleep", "20"]) as program:
            program.send_signal(signal.SIGINT)
        return program.returncode

    with local_cluster(1) as cluster, Client(cluster, set_as_default=False) as client:
        with Comms(client, backend="tcp") as comms:
            (pid,) = pids(comms)
            os.kill(pid, signal.SIGINT)
            time.sleep(0.3)
            assert pids(comms) == [pid]
            assert comms.run(interrupt_a_program) == [-signal.SIGINT]
        assert_nothing_left(client)
        os.kill(pid, signal.SIGINT)
        until(lambda: comms.worker_addresses[0] not in client.nthreads())


def test_the_sigint_handler_is_put_back_when_the_last_session_ends(bare, start):
    def handlers():
        return set(bare.run(lambda: repr(signal.getsignal(signal.SIGINT))).values())

    before = handlers()
    first, second = start(), start()
    during = handlers()
    assert during.isdisjoint(before)
    first.destroy()
    assert handlers() == during
    second.destroy()
    assert handlers() == before


CLIENT = """
import os, sys, time
from distributed import Client
from ccl_session import Comms
client = Client(sys.argv[1])
comms = Comms(client, backend="tcp", timeout=3600).init()
comms.run(lambda handle: handle.state.update(kept=1))
def forever(handle):
    while True:
        handle.world.barrier()
        time.sleep(0.01)
futures = comms.submit(forever)
while not comms.stats()[0]["calls"]["world"]:
    time.sleep(0.01)
print("running", flush=True)
os.kill(os.getpid(), 9)
"""


def test_the_client_dies(bare):
    command = [sys.executable, "-c", CLIENT, bare.scheduler.address]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "running\n"
    assert_nothing_left(bare)


def test_the_client_closes(bare):
    with Client(bare.scheduler.address, set_as_default=False) as client:
        comms = Comms(client, backend="tcp").init()
    assert_nothing_left(bare)
    with pytest.raises(SessionClosedError):
        comms.run(sums)
    comms.destroy()


def test_scaling_and_restart():
    with local_cluster(3) as cluster, Client(cluster, set_as_default=False) as client:
        comms = Comms(client, backend="tcp").init([0, 2])
        adaptive = cluster.adapt(minimum=0, maximum=3, interval="50ms", wait_count=1)
        until(lambda: len(client.nthreads()) == 2)
        time.sleep(0.5)
        assert set(client.nthreads()) == set(comms.worker_addresses)
        adaptive.stop()
        assert_works(comms)
        assert created(comms) == [3, 3]

        client.gather(comms.submit(sums))
        client.restart()
        with pytest.raises(SessionClosedError):
            comms.run(sums)
        assert_nothing_left(client)
        with comms:
            assert_works(comms)
