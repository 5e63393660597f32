"""A rank raises, is late, or disagrees. The processes live on, and so must the session."""

import contextlib
import dataclasses
import gc
import linecache
import logging
import re
import subprocess
import sys
import threading
import time
import traceback
from unittest import mock

import numpy as np
import pytest
from distributed import get_worker

from ccl_session import CollectiveMismatchError, CommsError, CommsTimeoutError, UnsupportedOpError
from ccl_session.session.messages import PLUGIN_NAME
from tests.conftest import HOST_BACKENDS
from tests.helpers import (
    DEADLINE,
    assert_works,
    created,
    engine_held,
    host,
    pids,
    sums,
    through,
    until,
)


class OwnError(Exception):
    def __init__(self, rank, *, where):
        super().__init__(f"rank {rank} in {where}")


def raise_while_others_wait(handle, where):
    if handle.rank == 1:
        raise OwnError(handle.rank, where=where)
    comms = [handle.row, handle.col, handle.world] if where == "all" else [getattr(handle, where)]
    results = [comm.allreduce(handle.xp.ones(1000)) for comm in comms]
    return [host(result) for result in results]


@pytest.mark.parametrize("where", ["world", "row", "col", "all"])
def test_one_rank_raises(start, backend, method, where):
    comms = start(backend)
    before = pids(comms)
    comms.run(lambda handle: handle.state.update(half=handle.world.split(handle.rank // 2)))
    with pytest.raises(OwnError, match=f"rank 1 in {where}") as caught:
        through(method, comms)(raise_while_others_wait, where)
    assert caught.value.__notes__ == [f"Raised on rank 1, worker {comms.worker_addresses[1]}."]
    assert "raise_while_others_wait" in "".join(traceback.format_exception(caught.value))
    if method == "run":
        frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
        assert frames == ["test_one_rank_raises", "raise_while_others_wait"]
    until(lambda: all(rank["rebuilds"] for rank in comms.stats()))
    assert_works(comms)
    assert pids(comms) == before
    assert comms.run(lambda handle: handle.state["half"].allreduce(handle.rank)) == [1, 1, 5, 5]
    assert [(r["rebuilds"], r["communicators_created"]) for r in comms.stats()] == [(1, 8)] * 4


def on_loop_soon(function, *args):
    # Not through Tornado, which takes the arguments' repr, and so copies an array at once.
    loop = get_worker().loop.asyncio_loop
    loop.call_soon_threadsafe(loop.call_later, 0.5, function, *args)


@pytest.mark.gpu
def test_garbage_cannot_freeze_a_rank_that_waits_in_a_copy(start, flag):
    littering = flag("littering")

    def litter(held):
        held.clear()
        littering.set()
        return [[] for _ in range(100_000)]

    def job(handle):
        if handle.rank == 0:
            littering.wait()
            time.sleep(2)
            raise OwnError(0, where="the way")
        gc.collect()  # The cycle stays young, so that a little litter has it collected.
        held = [[handle.xp.cuda.Stream.null.record(), handle.xp.cuda.Stream(non_blocking=True)]]
        held[0].append(held[0])
        total = handle.world.allreduce(ones(handle))
        on_loop_soon(litter, held)
        return total.get()

    comms = start("gpu", [0, 1], timeout=10)
    # A first call compiles and connects, and the rank would wait there instead of in the copy.
    comms.run(lambda handle: handle.world.allreduce(ones(handle)).get())
    with pytest.raises(OwnError):
        comms.options(timeout=DEADLINE).run(job)
    assert_works(comms)


@pytest.mark.gpu
def test_a_call_is_aborted_when_another_thread_copies_right_behind_it(bare, start, flag):
    copying = flag("copying")

    def copy_before_an_event():
        from cupy.cuda import runtime

        def record(*args, record=runtime.eventRecord):
            if (x := vars(threading.current_thread()).pop("to_copy", None)) is not None:
                threading.Thread(target=x.get).start()
                time.sleep(0.5)
                copying.set()
            record(*args)

        mock.patch.object(runtime, "eventRecord", record).start()

    def job(handle):
        x = ones(handle)
        if handle.rank == 0:
            copying.wait()
            raise OwnError(0, where="the way")
        threading.current_thread().to_copy = x
        return handle.world.allreduce(x).get()

    bare.run(copy_before_an_event)
    comms = start("gpu", [0, 1])  # It keeps the functions that it finds.
    bare.run(lambda: mock.patch.stopall())
    comms.run(lambda handle: handle.world.allreduce(ones(handle)).get())
    with pytest.raises(OwnError):
        comms.run(job)
    assert_works(comms)


def test_the_deadline_holds_while_the_loop_waits_for_the_call(start, backend, flag):
    blocked, released = flag("blocked"), flag("released")

    def wait_for_the_call(on_gpu):
        blocked.set()
        if on_gpu is not None:
            on_gpu.get()
        released.wait()

    def job(handle):
        x = ones(handle)
        if handle.rank == 0:
            blocked.wait()
            raise OwnError(0, where="the way")
        on_loop_soon(wait_for_the_call, None if handle.xp is np else x)
        try:
            host(handle.world.allreduce(x))
        finally:
            released.set()

    comms = start(backend, [0, 1], timeout=20)
    comms.run(lambda handle: host(handle.world.allreduce(ones(handle))))
    with pytest.raises(OwnError):
        comms.options(timeout=2).run(job)
    assert_works(comms)


def test_splits_outlive_a_rebuild_that_is_cut_short(start):
    def split_and_break_the_next_rebuild(handle):
        handle.state["splits"] = [handle.world.split(color) for color in range(3)]

        def fail_once(parts):
            del handle.world._make_group
            raise ConnectionError("the rebuild is cut short")

        # On one rank only. Another might be aborted first, and then fail a later rebuild.
        if handle.rank == 0:
            handle.world._make_group = fail_once

    comms = start()
    comms.run(split_and_break_the_next_rebuild)
    with pytest.raises(OwnError):
        comms.run(raise_while_others_wait, "world")
    with contextlib.suppress(ConnectionError):  # if this job comes first, and does the rebuild
        comms.run(sums)
    assert comms.run(lambda h: [part.allreduce(1) for part in h.state["splits"]]) == [[4] * 3] * 4


def test_jobs_behind_a_failed_one_still_run(bare, start, backend):
    comms = start(backend)
    failing, following = comms.submit(raise_while_others_wait, "world"), comms.submit(sums)
    assert following[0].result(DEADLINE) == [10, 3, 4]
    assert isinstance(failing[0].exception(DEADLINE), OwnError)


def test_a_rank_that_is_slow_to_begin_is_not_judged_by_its_rebuild(bare, start):
    def delay_second_job():
        from ccl_session.session.worker.member import Member

        def run(*args, original=Member.run, delays=[0.8, 0.3]):  # noqa: B006
            time.sleep(delays.pop())
            Member.run = run if delays else original
            return original(*args)

        Member.run = run

    comms = start()
    bare.run(delay_second_job, workers=comms.worker_addresses[1:2])
    comms.submit(raise_while_others_wait, "world")
    assert_works(comms)  # It is queued before the failure, and so makes the rebuild.


def test_an_error_on_all_ranks_needs_no_rebuild(start, backend):
    comms = start(backend)

    def agreed(handle):
        if handle.world.allreduce(handle.rank == 2, "max"):
            raise ValueError("bad data on some rank")

    with pytest.raises(ValueError, match="bad data"):
        comms.run(agreed)
    with pytest.raises(UnsupportedOpError):
        comms.run(lambda handle: handle.world.allreduce(1.0, "bxor"))
    assert_works(comms)
    assert created(comms) == [3] * 4


def recurse():
    return recurse()


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


def raise_frozen(handle):
    raise FrozenError(7)


class ResponseError(Exception):
    def __getattr__(self, name):
        return self.args[0].get(name)


class StrictResponseError(Exception):
    def __getattr__(self, name):
        return self.args[0][name]


def raising(make):
    def job(handle):
        raise make()

    return job


def with_broken_notes():
    error = LookupError()
    error.__notes__ = 3
    return error


@pytest.mark.parametrize(
    ("job", "error", "message"),
    [
        (raising(lambda: ResponseError({"code": 404})), Exception, "'code': 404"),
        (raising(lambda: StrictResponseError({"code": 404})), Exception, "'code': 404"),
        (raising(with_broken_notes), CommsError, "a LookupError was raised"),
        (lambda handle: sys.exit(3), CommsError, r"ended by SystemExit\(3\)"),
        (lambda handle: next(iter(())), StopIteration, None),
        (lambda handle: recurse(), RecursionError, None),
        (raise_frozen, Exception, "FrozenError|^7"),
        (lambda handle: {}[threading.Lock()], KeyError, "lock"),
        (lambda handle: "\udc80".encode(), UnicodeEncodeError, "surrogates not allowed"),
    ],
)
def test_awkward_exceptions(session, job, error, message):
    with pytest.raises(error, match=message):
        session(2, 1).run(job)
    assert_works(session(2, 1))


def ones(handle, count=4, dtype="float32"):
    return handle.xp.ones(count, dtype)


def other_call(handle, odd):
    return handle.world.allgather(ones(handle)) if odd else handle.world.allreduce(ones(handle))


def other_count(handle, odd):
    return handle.world.allreduce(ones(handle, 100_000 if odd else 4))


def other_type(handle, odd):
    return handle.world.allreduce(ones(handle, dtype="int32" if odd else "float32"))


def other_operation(handle, odd):
    return handle.world.allreduce(ones(handle), "max" if odd else "sum")


def other_root(handle, odd):
    return handle.world.broadcast(x := ones(handle), handle.rank if odd else 0, out=x)


def other_communicator(handle, odd):
    return (handle.row if odd else handle.world).allreduce(ones(handle))


def early_return(handle, odd):
    return None if odd else handle.world.allreduce(ones(handle))


def unreceived(handle, odd):
    return handle.world.send(ones(handle), 0) if odd else None


def all_receive_first(handle, odd):
    return handle.world.recv(ones(handle), (handle.rank + 1) % handle.size)


DISAGREEMENTS = {
    other_call: ["rank 2 called allgather(", "called allreduce("],
    other_count: ["rank 2 called allreduce(dtype=float32, shape=(100000,)", "shape=(4,)"],
    other_type: ["rank 2 called allreduce(dtype=int32", "dtype=float32"],
    other_operation: ["op=max", "op=sum"],
    other_root: ["root=2", "root=0"],
    other_communicator: [
        "wait for each other",
        "rank 2 waiting in allreduce",
        "on row 1",
        "on world",
    ],
    early_return: ["rank 2 left the job without making this call", "called allreduce("],
    unreceived: ["rank 0 left the job without receiving", "rank 2 called send("],
    all_receive_first: ["wait for each other", "rank 2 waiting in recv(", "from rank 3 to rank 2"],
}


def assert_mismatch(comms, method, job):
    with pytest.raises(CollectiveMismatchError) as caught:
        through(method, comms)(lambda handle: host(job(handle, handle.rank == 2)))
    for text in [*DISAGREEMENTS[job], f"{__file__}:{job.__code__.co_firstlineno + 1} in "]:
        assert text in str(caught.value)
    assert_works(comms)


@pytest.mark.parametrize("job", DISAGREEMENTS)
def test_ranks_disagree(start, backend, job):
    """The deadline is longer than the test may take, so it cannot be what ends the wait."""
    method = "submit" if job in (other_type, early_return) else "run"
    assert_mismatch(start(backend, timeout=3600), method, job)


def test_a_notebook_s_lines_are_shown_and_the_failure_is_logged(start, monkeypatch, caplog):
    cell, lines = "/nowhere/cell.py", ["job = lambda h: h.world.allreduce(1.0, ops[h.rank])\n"]
    monkeypatch.setitem(linecache.cache, cell, (0, None, lines, cell))
    names = {"ops": ["sum", "max"], "__name__": "__main__"}
    exec(compile(lines[0], cell, "exec"), names)
    comms = start(workers=[0, 1])
    with caplog.at_level(logging.INFO, "ccl_session"):
        with pytest.raises(
            CollectiveMismatchError, match=r"cell\.py:1 in <lambda>: job = lambda h"
        ):
            comms.options(name="odd").run(names["job"])
        assert_works(comms)
    assert re.search(r"job 'odd' .* failed: .*disagree(?s:.*)were rebuilt", caplog.text)


@pytest.mark.gpu
def test_check_stops_a_mismatch_before_it_runs(start, flag):
    comms, ran = start("gpu", check=True, timeout=3600), flag("ran")
    assert_works(comms)

    def job(handle):
        other_operation(handle, handle.rank == 2)
        ran.set()

    with pytest.raises(CollectiveMismatchError, match="op=max"):
        comms.run(job)
    for job in (other_count, other_communicator, unreceived):
        assert_mismatch(comms, "run", job)
    assert not ran.is_set()


def test_data_of_another_call_is_never_used(start, flag):
    comms, used = start(workers=[0, 1]), flag("used")

    def job(handle):
        handle.world.allreduce(np.ones(2), "max" if handle.rank else "min")
        used.set()

    with pytest.raises(CollectiveMismatchError):
        comms.run(job)
    assert_works(comms)
    assert not used.is_set()


def test_polling_for_a_message_that_will_never_come(start):
    def job(handle):
        request = handle.rank and handle.world.irecv(np.empty(1), 0)
        while request and not request.test():
            pass

    with pytest.raises(CollectiveMismatchError, match="rank 0 left the job without sending"):
        start(workers=[0, 1]).run(job)


def test_a_loop_that_tests_a_request_is_the_job_s_own_computing(start):
    def job(handle, seconds):
        stop, end = handle.world.irecv(np.empty(1), 1 - handle.rank), time.monotonic() + seconds
        while not stop.test() and time.monotonic() < end:
            time.sleep(0.01)
        handle.world.isend(np.ones(1), 1 - handle.rank)
        return stop.wait().item()

    comms = start(workers=[0, 1])
    assert comms.options(timeout=1).run(job, 1.5) == [1, 1]
    with pytest.raises(CommsTimeoutError, match="job_timeout"):
        comms.options(job_timeout=0.5).run(job, DEADLINE)
    assert_works(comms)


@pytest.mark.parametrize("host_backend", HOST_BACKENDS)
def test_a_pause_while_posting_a_message_is_no_circular_wait(start, host_backend):
    def job(handle):
        with engine_held(handle, seconds=0.8):
            handle.world.isend(np.ones(1), 0)
        return handle.world.irecv(np.zeros(1), 0).wait().tolist()

    assert start(host_backend, [0]).run(job) == [[1]]


def dawdle(handle, go):
    if handle.rank == 3:
        go.wait()
    return host(handle.col.allreduce(ones(handle)))


def test_a_slow_rank_is_waited_for_and_not_blamed(start, backend, flag):
    go = flag("go")
    comms = start(backend)
    threading.Timer(1, go.set).start()
    assert len(comms.run(dawdle, go)) == 4


def stuck_workers(dask_scheduler):
    return dask_scheduler.plugins[PLUGIN_NAME].coordinator.stuck_workers()


def test_a_late_rank_times_out_with_its_stack(bare, start, backend, method, flag):
    comms, go = start(backend), flag("go")
    assert_works(comms)
    impatient = through(method, comms.options(timeout=1))
    try:
        with pytest.raises(CommsTimeoutError) as caught:
            impatient(dawdle, go)
        assert isinstance(caught.value, TimeoutError)
        assert (caught.value.ranks, caught.value.workers) == ([3], comms.worker_addresses[3:])
        for text in ("rank 1 waiting in allreduce(", "on col 1", "for rank 3", "go.wait()"):
            assert text in str(caught.value)
        # Rank 1 is in that job too, until its abort has ended.
        until(lambda: len(bare.run_on_scheduler(stuck_workers)) == 1)
        with pytest.raises(CommsTimeoutError, match="an earlier job failed") as caught:
            impatient(sums)
        assert caught.value.ranks == [3]
    finally:
        go.set()
    assert_works(comms)


def test_a_deep_stack_shows_the_job_s_own_line(start, flag):
    def descend(depth, go):
        return descend(depth - 1, go) if depth else go.wait()

    comms, go = start(workers=[0]), flag("go")
    with pytest.raises(CommsTimeoutError, match=r"(?s)descend\(20, go\).*\.\.\."):
        comms.options(job_timeout=0.5).run(lambda handle: descend(20, go))
    go.set()


def test_only_job_timeout_limits_computing(start, flag):
    comms, go, never = start(), flag("go"), flag("never")
    threading.Timer(2.5, go.set).start()
    assert comms.options(timeout=1.5).run(lambda handle: go.wait()) == [None] * 4
    with pytest.raises(CommsTimeoutError, match=r"'nap' did not end within job_timeout") as caught:
        comms.options(job_timeout=1, name="nap").run(lambda h: h.rank == 1 and never.wait())
    assert caught.value.ranks == [1]
    comms.destroy()  # does not wait for the rank that is still at it
    never.set()


def test_a_running_job_s_stack_is_read_while_the_collector_is_busy():
    """On Python 3.11, a collection in the middle of that crashes the process."""
    script = """
import asyncio, gc, threading, time
from unittest import mock
from ccl_session.session.worker import job_thread

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def job():
    while True:
        for depth in 5, 400, 30:
            descend(depth)

def let_the_job_run(*_):
    if threading.current_thread() is threading.main_thread():
        time.sleep(1e-5)

async def main():
    thread = job_thread.JobThread(mock.Mock(), lambda: True)
    thread.submit(job)
    gc.freeze()
    gc.callbacks.append(let_the_job_run)
    gc.set_threshold(3)
    seen = 0
    while seen < 300:
        time.sleep(1e-5)
        seen += "descend" in thread.stack()
    gc.callbacks.clear()
    print(gc.isenabled())

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
