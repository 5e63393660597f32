"""Jobs: their arguments, their order, and who may start them."""

import asyncio
import ctypes
import multiprocessing
import os
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client, get_client

from ccl_session import Comms, CommsError, CommsTimeoutError, PerRank, local_handle
from ccl_session.session.client.launcher import JobLauncher
from tests.helpers import DEADLINE, assert_works, created, sums, through, until


def append(handle, value):
    handle.state.setdefault("log", []).append(value)
    assert handle.world.allgather_object(value) == [value] * handle.size


def log_of(comms):
    logs = comms.run(lambda handle: handle.state.pop("log", []))
    assert logs == [logs[0]] * comms.size
    return logs[0]


def held(flag, value=None):
    flag.wait()
    return value


def test_arguments(bare, start, method):
    comms = start()
    futures = [bare.submit(abs, -rank) for rank in range(4)]

    def job(handle, plain, nested, *, fn, own):
        return plain, nested, fn, own

    results = through(method, comms)(
        job, "x", {"a": [futures[3], PerRank("abcd")]}, fn=futures[1], own=PerRank(futures)
    )
    assert results == [("x", {"a": [3, "abcd"[rank]]}, 1, rank) for rank in range(4)]
    with pytest.raises(ValueError, match="PerRank has 2 values for 4 ranks"):
        through(method, comms)(job, PerRank([1, 2]))


def test_large_arguments_and_results(session):
    data = np.arange(3_000_000)
    results = session(2, 1).run(lambda handle, x: x + handle.rank, data)
    np.testing.assert_array_equal(results, [data, data + 1])


def test_the_same_job_runs_as_often_as_it_is_submitted(start):
    comms = start()
    for _ in range(100):
        comms.submit(append, "same")
    assert log_of(comms) == ["same"] * 100


def test_a_thread_keeps_its_order_and_holds_back_no_other(bare, start, flag):
    comms, go = start(workers=[0, 1, 2]), flag("go")
    slow = bare.submit(held, go, "first", workers=[3])
    comms.submit(append, slow)
    comms.release("log")
    later = comms.submit(append, "second")
    with ThreadPoolExecutor(1) as other:
        other.submit(comms.run, append, "other thread").result(DEADLINE)
        assert other.submit(log_of, comms).result(DEADLINE) == ["other thread"]
    assert not later[0].done()
    go.set()
    assert log_of(comms) == ["second"]


def test_sessions_clients_and_threads_on_busy_workers(bare, start):
    with Client(bare.scheduler.address, set_as_default=False) as second:
        with Comms(second, backend="tcp").init([3, 2, 1]) as theirs:
            sessions = [start(workers=[0, 1, 2]), start(workers=[2, 0, 3]), theirs]
            busy = [bare.submit(time.sleep, 0.05, pure=False) for _ in range(20)]

            def drive(thread):
                comms = sessions[thread % 3]
                for number in range(15):
                    (comms.submit if number % 3 else comms.run)(append, (thread, number))
                comms.run(id)

            with ThreadPoolExecutor(6) as pool:
                list(pool.map(drive, range(6), timeout=DEADLINE))
            bare.gather(busy)
            for index, comms in enumerate(sessions):
                log = log_of(comms)
                for thread in (index, index + 3):
                    assert [n for t, n in log if t == thread] == list(range(15))


def test_jobs_from_dask_tasks_that_fill_every_worker(bare, start):
    comms = start()

    def task(comms, number):
        submitted = comms.submit(lambda handle: handle.rank)
        return comms.run(lambda handle: handle.world.allreduce(number))[0], submitted[3].result()

    futures = [bare.submit(task, comms, number) for number in range(6)]
    assert [f.result(DEADLINE) for f in futures] == [(4 * number, 3) for number in range(6)]


def test_release_through_a_copy(bare, start):
    comms = start()
    comms.run(append, "x")
    bare.submit(lambda copy: copy.release("log"), comms).result()
    until(lambda: comms.run(lambda handle: handle.state) == [{}] * 4)


@pytest.mark.parametrize("use", ["run", "submit", "stats"])
def test_a_job_cannot_start_a_job(session, use):
    comms = session(2, 1)
    with pytest.raises(CommsError, match="a job cannot start"):
        comms.run(lambda handle: getattr(comms, use)(*[id][: use != "stats"]))


def by_a_thread(handle, comms):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(comms.run, id).result()


def by_a_task(handle, comms):
    get_client().submit(lambda comms: comms.run(id), comms, pure=False).result()


@pytest.mark.parametrize("job", [by_a_thread, by_a_task])
def test_nor_can_it_by_a_detour(start, job):
    comms = start(workers=[0, 1])
    with pytest.raises(CommsError, match="a job cannot start"):
        comms.options(job_timeout=20).run(job, comms)
    assert_works(comms)


def test_a_copy_from_a_finished_job_gives_jobs(bare, start):
    comms = start(workers=[0, 1])
    copy = comms.submit(lambda handle, comms: comms, comms)[0]
    assert bare.submit(lambda comms: comms.run(lambda h: h.rank), copy).result(DEADLINE) == [0, 1]


def test_ctrl_c_inside_submit_holds_back_no_later_job(start, flag):
    comms, ran = start(workers=[0, 1]), flag("ran")
    interrupt = mock.patch.object(JobLauncher, "_start_tasks", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        comms.options(timeout=10 * DEADLINE).submit(lambda handle: ran.set())
    assert comms.submit(lambda handle: handle.rank)[1].result(DEADLINE) == 1
    assert not ran.is_set()


def test_a_job_from_before_a_recovery_holds_back_no_later_one(bare, start, flag):
    comms, go = start(workers=[0, 1]), flag("go")
    stale = comms.submit(append, bare.submit(held, go, workers=[3]))
    with ThreadPoolExecutor(1) as pool:  # In this thread it would wait behind the job.
        pool.submit(comms.recover, [1, 2]).result()
    assert "recovered after this job" in str(stale[0].exception(DEADLINE / 2))
    go.set()
    assert_works(comms)


@pytest.mark.parametrize("when", ["waiting", "running"])
def test_a_pause_of_the_scheduler_is_not_blamed_on_members(bare, start, flag, when):
    comms, started, go = start(workers=[0, 1], timeout=1), flag("started"), flag("go")

    def wait(*args):
        started.set()
        go.wait()

    if when == "waiting":
        futures = comms.submit(lambda handle, value: value, bare.submit(wait, workers=[3]))
    else:
        futures = comms.submit(wait)
    started.wait()
    time.sleep(0.5)
    ctypes.PyDLL(None).usleep(1_500_000)  # with Python's lock, which the scheduler shares
    time.sleep(0.3)
    go.set()
    assert bare.gather(futures) == [None, None]


def test_a_job_runs_whole_when_futures_are_dropped(bare, start, flag):
    comms, go = start(workers=[0, 1, 2]), flag("go")
    futures = comms.submit(append, bare.submit(held, go, "kept", workers=[3]))
    futures[0].release()
    del futures[1:]
    go.set()
    assert log_of(comms) == ["kept"]


def spin(handle, started):
    started.set()
    while True:
        handle.world.barrier()


@pytest.mark.parametrize("when", ["waiting", "running"])
def test_cancelling_one_future_cancels_the_job(bare, start, backend, flag, when):
    comms, started, go = start(backend, [0, 1, 2]), flag("started"), flag("go")
    if when == "waiting":
        futures = comms.submit(append, bare.submit(held, go, workers=[3]))
    else:
        futures = comms.submit(spin, started)
        started.wait()
    futures[1].cancel()
    for future in futures:
        with pytest.raises(CancelledError):
            future.result(DEADLINE)
    go.set()
    assert log_of(comms) == []
    assert_works(comms)


def test_an_input_that_failed(bare, start, method):
    comms = start()
    inputs = PerRank([0, 1, bare.submit(divmod, 1, 0), 3])
    with pytest.raises(ZeroDivisionError):
        through(method, comms)(append, inputs)
    assert log_of(comms) == []
    assert created(comms) == [3] * 4


def test_an_input_that_was_cancelled(bare, start):
    comms, gone = start(), bare.submit(abs, 1)
    gone.cancel()
    with pytest.raises(CancelledError):
        comms.run(append, gone)
    assert_works(comms)


def test_what_will_not_pickle(bare, start, method):
    comms = start()
    with pytest.raises(TypeError, match="pickle"):
        through(method, comms)(append, threading.Lock())
    with pytest.raises(TypeError, match=r"pickle|serialize"):
        through(method, comms)(lambda handle: threading.Lock())
    assert_works(comms)
    assert created(comms) == [3] * 4


class NeedsWhatIsMissing:
    def __reduce__(self):
        return __import__, ("nonesuch_module",)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [(threading.Lock, TypeError, "serialize"), (NeedsWhatIsMissing, ImportError, "nonesuch")],
)
def test_an_input_that_cannot_travel(bare, start, method, make, error, words):
    comms = start()
    holder, other = comms.worker_addresses[:2]
    stuck = bare.submit(make, workers=[holder], pure=False)
    for _ in range(2):
        with pytest.raises(error, match=words) as caught:
            through(method, comms)(append, PerRank([stuck, stuck, 2, 3]))
        assert stuck.key in caught.value.__notes__[-1]
        assert f"rank 1, worker {other}" in caught.value.__notes__[-1]
    assert log_of(comms) == []
    sound = bare.submit(abs, -1, workers=[holder], pure=False)
    assert comms.run(lambda handle, x: bool(x), PerRank([stuck, sound, 1, 1])) == [True] * 4
    assert created(comms) == [3] * 4


def test_annotations_neither_move_nor_repeat_a_rank(start):
    comms = start()

    def job(handle):
        append(handle, "once")
        raise KeyError

    with dask.annotate(retries=3, workers=[0], allow_other_workers=True):
        futures = comms.options(name="my <job>").submit(job)
    assert futures[0].key.startswith("my_job-")
    assert all(isinstance(future.exception(DEADLINE), KeyError) for future in futures)
    futures[0].retry()
    with pytest.raises(CommsError, match="never run again alone"):
        futures[0].result(DEADLINE)
    assert log_of(comms) == ["once"]


def test_a_task_that_dask_repeats_gives_none_again_but_runs_no_job(bare, start):
    def job(handle):
        handle.state["runs"] = handle.state.get("runs", 0) + 1
        return handle.rank or None

    async def forget_results(keys, dask_scheduler):
        for key in keys:
            dask_scheduler.transitions({key: "released"}, "test")

    comms = start(workers=[0, 1])
    futures = comms.submit(job)
    bare.gather(futures)
    bare.run_on_scheduler(forget_results, [future.key for future in futures])
    assert bare.submit(repr, futures[0]).result() == "None"
    with pytest.raises(CommsError, match="never run again"):
        bare.submit(repr, futures[1]).result()
    assert comms.run(lambda handle: handle.state["runs"]) == [1, 1]


def test_a_job_that_cannot_start_names_the_busy_worker(bare, start, flag):
    comms, go = start(), flag("go")
    blocker = bare.submit(held, go, workers=[comms.worker_addresses[2]])
    until(lambda: any(bare.call_stack().values()))
    assert_works(comms)
    with pytest.raises(CommsTimeoutError, match="busy or paused") as caught:
        through("submit", comms.options(timeout=2))(sums)
    assert caught.value.ranks == [2]
    go.set()
    blocker.result()


def test_local_handle_from_pinned_tasks(bare, start, backend, flag):
    comms, started = start(backend), flag("started")

    def pinned(task, workers=None):
        return [
            bare.submit(
                lambda sid: task(local_handle(sid)), comms.sessionId, workers=[w], pure=False
            )
            for w in workers or comms.worker_addresses
        ]

    assert bare.gather(pinned(sums)) == comms.run(sums)
    running = comms.submit(spin, started)
    started.wait()
    with pytest.raises(CommsError, match="a job of this session is running"):
        pinned(sums, comms.worker_addresses[:1])[0].result(DEADLINE)
    running[0].cancel()
    assert_works(comms)


def test_calls_outside_jobs_have_the_deadline(bare, start, backend):
    comms = start(backend, timeout=2)
    alone = bare.submit(lambda sid: sums(local_handle(sid)), comms.session_id, workers=[0])
    with pytest.raises(CommsTimeoutError, match=r"waited 2 s in allreduce"):
        alone.result(DEADLINE)
    until(lambda: created(comms) == [6] * 4)
    assert comms.options(timeout=DEADLINE).run(sums)[0] == [10, 3, 4]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused(session):
    def job(handle):
        reader, writer = multiprocessing.Pipe()
        if not (child := os.fork()):
            try:
                handle.world.barrier()
            except CommsError as error:
                writer.send(str(error))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return reader.poll() and reader.recv(), handle.world.allreduce(1)

    for message, total in session(2, 1).run(job):
        assert "forked process" in message
        assert total == 2


def test_an_asynchronous_client(bare, flag):
    async def main():
        async with Client(
            bare.scheduler.address, asynchronous=True, set_as_default=False
        ) as client:
            async with Comms(client, backend="tcp") as comms:
                first, second = await asyncio.gather(comms.run(sums), comms.run(sums))
                assert first == second == await client.gather(comms.submit(sums))
                shards = await comms.distribute(np.arange(10))
                doubled = await comms.collect(comms.submit(lambda _, x: 2 * x, shards), like=shards)
                assert list(await client.compute(doubled.to_dask())) == list(range(0, 20, 2))
                failing = comms.collect(comms.submit(lambda _: 1 / 0))
                with pytest.raises(CommsError, match="await the Shards"):
                    await comms.run(id, failing)
                for _ in range(2):
                    with pytest.raises(ZeroDivisionError):
                        await failing
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(comms.run(spin, flag("started")), 0.2)
                assert await comms.recover([0, 1]) is comms
                assert [rank["jobs"] for rank in await comms.stats()] == [0, 0]
            assert await comms.init() is comms
            await comms.destroy()

    asyncio.run(main())
