"""Deadlines and diagnoses when calls do not block, or come from several threads."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ccl_session import (
    CollectiveMismatchError,
    CommsError,
    CommsTimeoutError,
    local_handle,
    wait_all,
    wait_any,
)
from tests.conftest import HOST_BACKENDS
from tests.helpers import DEADLINE, assert_works, host, until

on_hosts = pytest.mark.parametrize("backend", HOST_BACKENDS)
#: Long enough for a wait to be looked into several times.
A_WHILE = 1.0


@pytest.mark.parametrize("call", ["iallreduce", "iallgatherv"])
def test_a_collective_that_nobody_waits_for_has_a_deadline(start, backend, flag, call):
    over = flag("over")

    def job(handle):
        if handle.rank == 0:
            getattr(handle.world, call)(handle.xp.ones(1))
        over.wait()

    comms = start(backend, [0, 1])
    with pytest.raises(CommsTimeoutError, match=f"waiting in {call}") as caught:
        comms.options(timeout=1).run(job)
    over.set()
    assert caught.value.ranks == [1]
    assert_works(comms)


def test_a_complete_collective_may_be_waited_for_after_its_deadline(start, backend):
    def job(handle):
        request = handle.world.iallreduce(handle.xp.ones(1))
        time.sleep(2)
        return float(request.wait()[0])

    assert start(backend, [0, 1]).options(timeout=1).run(job) == [2, 2]


def test_a_request_that_cannot_complete_names_its_line(start, backend):
    def job(handle):
        if handle.rank == 0:
            forgotten = handle.world.iallreduce(handle.xp.ones(1))  # noqa: F841
        for _ in range(3000 * (backend != "gpu")):
            handle.row.barrier()

    comms = start(backend, [0, 1])
    with pytest.raises(CollectiveMismatchError, match=r"(?s)rank 1 left.*forgotten = handle"):
        comms.run(job)
    assert_works(comms)


def test_requests_in_another_order_are_a_mismatch(start, backend):
    def job(handle):
        calls = [handle.world.iallreduce, handle.world.iallgather]
        wait_all([call(handle.xp.ones(1)) for call in calls[:: 1 - 2 * handle.rank]])

    comms = start(backend, [0, 1])
    with pytest.raises(
        CollectiveMismatchError, match=r"(?s)call 1 on world.*iallreduce.*iallgather"
    ):
        comms.run(job)
    assert_works(comms)


@on_hosts
def test_waiting_for_requests_in_a_circle_is_a_mismatch(start, backend):
    def job(handle):
        for comm in [handle.world, handle.col][:: 1 - 2 * handle.rank]:
            comm.ibarrier().wait()

    with pytest.raises(CollectiveMismatchError, match="wait for each other"):
        start(backend, [0, 1]).run(job)


@on_hosts
def test_requests_that_nobody_waits_for_yet_make_no_circle(start, backend):
    def job(handle):
        first, second = [handle.world, handle.col][:: 1 - 2 * handle.rank]
        request = first.iallreduce(1)
        time.sleep(A_WHILE)
        return second.allreduce(2) + request.wait()

    assert start(backend, [0, 1]).run(job) == [6, 6]


def test_wait_any_is_stuck_only_if_all_its_requests_are(start):
    def job(handle, is_rescued):
        world, one = handle.world, np.ones(1)
        if handle.rank == 0:
            sources = [1, 2] if is_rescued else [1]
            wait_any([world.irecv(np.empty(1), source) for source in sources])
            world.isend(one, 1)
        elif handle.rank == 1:
            world.isend(world.irecv(np.empty(1), 0).wait(), 0)
        elif is_rescued:
            time.sleep(A_WHILE)
            world.isend(one, 0)
        return handle.rank

    comms = start(workers=[0, 1, 2])
    assert comms.run(job, True) == [0, 1, 2]
    with pytest.raises(CollectiveMismatchError, match="wait for each other"):
        comms.run(job, False)


def test_a_backlog_behind_a_rank_that_raises_is_dropped(start, backend):
    def job(handle):
        if handle.rank == 1:
            time.sleep(0.5)
            raise ZeroDivisionError
        x = handle.xp.ones(1)
        for request in [handle.world.iallreduce(x) for _ in range(3000)]:
            request.wait()

    comms = start(backend, [0, 1])
    with pytest.raises(ZeroDivisionError):
        comms.run(job)
    assert_works(comms)


def test_threads_take_turns_on_one_communicator(start, backend):
    def job(handle):
        def add(value):
            return float(host(handle.world.allreduce(handle.xp.full(1, value)))[0])

        with ThreadPoolExecutor(2) as pool:
            request = pool.submit(handle.world.iallreduce, handle.xp.ones(1)).result()
            sums = [pool.submit(add, 1.0).result(), add(2.0), pool.submit(add, 3.0).result()]
        return [*sums, float(request.wait()[0])]

    assert start(backend, [0, 1]).run(job) == [[2, 4, 6, 2]] * 2


@on_hosts
def test_threads_communicate_at_once_on_their_own_communicators(start, backend):
    def job(handle):
        def work(comm):
            sizes = [1, 1000, 100_000] * 30
            return [comm.allreduce(np.full(n, step))[-1] for step, n in enumerate(sizes)]

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(work, [handle.world, handle.row, handle.col]))

    expected = [[size * step for step in range(90)] for size in (4, 2, 2)]
    assert start(backend).run(job) == [expected] * 4


def test_a_thread_that_has_yet_to_call_makes_no_circle(start):
    def job(handle):
        first, second = [handle.world, handle.col][:: 1 - 2 * handle.rank]
        late = threading.Timer(A_WHILE, second.barrier)
        late.start()
        first.barrier()
        late.join()
        return handle.rank

    assert start(workers=[0, 1]).run(job) == [0, 1]


def test_threads_in_another_order_are_a_mismatch(start, backend):
    def job(handle):
        with ThreadPoolExecutor(2) as pool:
            for op in ["sum", "max"][:: 1 - 2 * handle.rank]:
                pool.submit(lambda op=op: host(handle.world.allreduce(handle.xp.ones(1), op)))
                time.sleep(0.1)

    comms = start(backend, [0, 1])
    with pytest.raises(CollectiveMismatchError, match="disagree on call 1 on world"):
        comms.run(job)
    assert_works(comms)


def test_the_end_of_a_job_waits_for_a_thread_inside_a_call(start):
    def job(handle):
        out = handle.state["out"] = np.zeros(1)
        time.sleep(0.5 * handle.rank)
        threading.Thread(target=lambda: handle.world.allreduce(np.ones(1), out=out)).start()
        until(lambda: handle._context.recorder.collectives_begun())

    comms = start(workers=[0, 1])
    comms.run(job)
    assert comms.run(lambda handle: handle.state["out"][0]) == [2, 2]


def test_a_dask_task_is_no_thread_of_the_running_job(bare, start, flag):
    running, over = flag("running"), flag("over")
    comms = start(workers=[0])

    def intrude(session_id, dask_worker=None):
        with pytest.raises(CommsError, match="only the job's own threads"):
            local_handle(session_id, dask_worker).world.barrier()

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(comms.run, lambda handle: running.set() or over.wait())
        running.wait()
        try:
            bare.submit(intrude, comms.session_id, workers=comms.worker_addresses).result(DEADLINE)
            bare.run(intrude, comms.session_id, workers=comms.worker_addresses)
        finally:
            over.set()
        job.result(DEADLINE)


def test_a_failed_job_s_thread_cannot_join_the_next_job(start, flag):
    retrying = flag("retrying")

    def fail(handle):
        def late():
            retrying.wait()
            return handle.world.allreduce(1000)

        handle.state["pool"] = ThreadPoolExecutor(1)
        handle.state["late"] = handle.state["pool"].submit(late)
        raise ZeroDivisionError

    def retry(handle):
        handle.world.barrier()
        retrying.set()
        with handle.state["pool"]:
            return str(handle.state["late"].exception()), handle.world.allreduce(1)

    comms = start(workers=[0, 1])
    with pytest.raises(ZeroDivisionError):
        comms.run(fail)
    for refusal, total in comms.run(retry):
        assert "left behind when it failed" in refusal
        assert total == 2


def test_a_failed_job_s_thread_cannot_go_on_between_jobs(bare, start):
    def fail(handle):
        handle.state["pool"] = ThreadPoolExecutor(1)
        handle.state["pool"].submit(int).result()
        raise ZeroDivisionError

    def go_on(session_id, dask_worker):
        handle = local_handle(session_id, dask_worker)
        with handle.state["pool"] as pool:
            refusal = pool.submit(handle.world.allreduce, 1).exception()
            pool.submit(local_handle, session_id, dask_worker).result()
            return str(refusal), pool.submit(handle.world.allreduce, 1).result()

    comms = start(workers=[0])
    with pytest.raises(ZeroDivisionError):
        comms.run(fail)
    ((refusal, total),) = bare.run(go_on, comms.session_id, workers=comms.worker_addresses).values()
    assert "left it behind when it failed" in refusal
    assert total == 1


def test_a_pool_from_an_earlier_job_counts_while_it_has_work(start):
    def prepare(handle):
        handle.state["pool"] = ThreadPoolExecutor(1)
        handle.state["pool"].submit(int).result()

    def job(handle, is_rescued):
        world, x = handle.world, np.ones(1)
        if handle.rank == 0 and is_rescued:
            handle.state["pool"].submit(lambda: time.sleep(A_WHILE) or world.send(x, 1))
        world.recv(np.empty(1), 1 - handle.rank)
        return world.send(x, 0) if handle.rank else None

    comms = start(workers=[0, 1])
    comms.run(prepare)
    assert comms.run(job, True) == [None, None]
    with pytest.raises(CollectiveMismatchError, match="wait for each other"):
        comms.run(job, False)
    comms.run(lambda handle: handle.state["pool"].shutdown())


def test_looking_into_a_wait_keeps_no_array_of_the_job_alive(start):
    def job(handle):
        def look():
            x = np.ones(1)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(handle._context.snapshot).result()
            return weakref.ref(x)

        gc.disable()
        try:
            is_held = look()
            return until(lambda: is_held() is None, 5)
        finally:
            gc.enable()

    assert start(workers=[0]).run(job) == [True]
