"""A failure on the GPU backend ends in one error, frees what it broke, and spoils no later job."""

import gc
import subprocess
import sys
import threading
import time
from contextlib import nullcontext

import pytest

from ccl_session import CollectiveMismatchError, CommsError, CommsTimeoutError
from tests.ccl.jobs import RANK_SUMS, assert_counts_agree, library_of, rank_sums, state_of
from tests.helpers import Flag, until


def assert_rebuilt(rig, comms, children=2):
    """On the 3x1 grid, the world and the column each have a blocking child."""
    assert comms.run(rank_sums) == RANK_SUMS
    assert_counts_agree(rig, comms, [6, 6, 6])
    assert len(rig.build.unfreed()) == 3 * (3 + children)


def assert_init_left_nothing(rig):
    assert rig.events("create")
    deadline = time.monotonic() + 10  # The error does not wait for the workers to tidy up.
    while rig.build.unfreed() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert rig.build.unfreed() == set()
    rig.equip()
    assert rig.start("rccl").run(rank_sums) == RANK_SUMS


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("init-fails", "ncclCommInitRankConfig with result 2.*simulated failure of init"),
        ("split-fails", "ncclCommSplit with result 2.*simulated failure of split"),
        ("link-breaks", "result 6"),
    ],
)
def test_a_failed_init_gives_the_librarys_reason_and_frees_all(rig, fault, expected):
    rig.set_fault(1, fault)
    with pytest.raises(CommsError, match=expected):
        rig.start("rccl")
    assert_init_left_nothing(rig)


@pytest.mark.parametrize(
    ("architecture", "fault"),
    [
        ("gfx942", "never-joins"),
        ("gfx942", "never-connects"),
        ("sm90", "never-connects"),
        ("gfx942", "kernels-stall"),
        ("gfx90a", "kernels-stall"),
    ],
    ids=["rendezvous", "connecting", "connecting-with-revoke", "first-barrier", "fp8-probe"],
)
def test_an_init_that_hangs_is_aborted(rig, architecture, fault):
    backend = "nccl" if architecture == "sm90" else "rccl"
    rig.equip(backend, architecture)
    rig.set_fault(1, fault)
    with pytest.raises(CommsTimeoutError, match="init_timeout=1 s"):
        rig.start(backend, init_timeout=1)
    assert_init_left_nothing(rig)


@pytest.mark.parametrize("variant", ["rccl", "rccl-2.17"])
def test_a_failing_rank_frees_peers_stuck_on_several_communicators(rig, variant):
    def job(handle):
        handle.state["kept"] = handle.rank
        if handle.rank == 1:
            time.sleep(0.1)  # for the others to queue both calls
            raise KeyError("rank one's own")
        x = handle.xp.ones(4)
        return handle.col.allreduce(handle.world.allreduce(x)).get()

    rig.equip(variant)
    comms = rig.start("rccl")
    with pytest.raises(KeyError, match="rank one's own") as caught:
        comms.run(job)
    assert any("rank 1" in note for note in caught.value.__notes__)
    assert_rebuilt(rig, comms, children=0 if variant == "rccl-2.17" else 2)
    assert comms.run(lambda handle: handle.state["kept"]) == [0, 1, 2]


def test_a_call_is_aborted_while_its_event_cannot_be_recorded(rig):
    def job(handle):
        if handle.rank == 1:
            time.sleep(0.3)  # for the others to queue the call
            raise KeyError("rank one's own")
        return handle.world.allreduce(handle.xp.ones(4)).get()

    comms = rig.start("rccl")
    rig.set_fault(0, "copy-in-the-way")
    with pytest.raises(KeyError, match="rank one's own"):
        comms.run(job)
    assert_rebuilt(rig, comms)


def test_ranks_that_fail_alike_keep_their_communicators(rig):
    def job(handle):
        handle.world.allreduce(handle.xp.ones(4))
        raise KeyError("everyone's")

    comms = rig.start("rccl")
    with pytest.raises(KeyError, match="everyone's"):
        comms.run(job)
    assert comms.run(rank_sums) == RANK_SUMS
    assert_counts_agree(rig, comms, [3, 3, 3])


@pytest.mark.parametrize(
    ("fault", "error", "expected"),
    [("link-breaks", CommsError, "result 6"), ("kernels-stall", CommsTimeoutError, "allreduce")],
)
def test_what_an_aborted_kernel_left_is_never_a_result(rig, fault, error, expected):
    comms = rig.start("rccl")
    rig.set_fault(2, fault)
    launcher = comms.options(timeout=20 if fault == "link-breaks" else 0.5)
    with pytest.raises(error, match=expected):
        launcher.run(lambda handle: handle.world.allreduce(handle.xp.ones(4)).get())
    rig.set_fault(2, "")
    assert_rebuilt(rig, comms)


def disagree(handle):
    handle.world.allreduce(handle.xp.ones(4), "max" if handle.rank == 2 else "sum")


@pytest.mark.parametrize("fault", ["", "mismatch-is-invalid", "mismatch-breaks-link"])
def test_a_mismatch_that_hangs_or_fails_the_library_is_explained(rig, fault):
    rig.equip(fault=fault)
    comms = rig.start("rccl")
    with pytest.raises(CollectiveMismatchError, match="op=max"):
        comms.run(disagree)
    assert rig.events("mismatch")
    assert_rebuilt(rig, comms)


@pytest.mark.parametrize("form", ["allreduce", "iallreduce"])
def test_a_mismatch_is_explained_behind_more_calls_than_may_be_in_flight(rig, form):
    def job(handle):
        x = handle.xp.ones(4)
        for step in range(200):
            getattr(handle.world, form)(x, "max" if (handle.rank, step) == (2, 3) else "min")

    comms = rig.start("rccl")
    with pytest.raises(CollectiveMismatchError, match="op=max"):
        comms.run(job)
    assert_rebuilt(rig, comms)


@pytest.mark.parametrize("form", ["iallreduce", "iallgatherv"])
def test_a_request_that_nobody_waits_for_has_a_deadline(rig, tmp_path, form):
    ended = Flag(tmp_path, "ended")

    def job(handle):
        if handle.rank != 1:
            getattr(handle.world, form)(handle.xp.ones(4))
        ended.wait()

    comms = rig.start("rccl")
    try:
        with pytest.raises(CommsTimeoutError, match=form) as caught:
            comms.options(timeout=0.5).run(job)
    finally:
        ended.set()
    assert caught.value.ranks == [1]
    assert_rebuilt(rig, comms)


def miscount(handle):
    if handle.rank == 0:
        handle.world.send(handle.xp.ones(4), 1)
    elif handle.rank == 1:
        handle.world.recv(handle.xp.empty(5), 0)


@pytest.mark.parametrize(("job", "expected"), [(disagree, "op=max"), (miscount, "count=5")])
def test_check_keeps_a_mismatch_from_the_library(rig, job, expected):
    comms = rig.start("rccl", check=True)
    assert comms.run(rank_sums) == RANK_SUMS
    with pytest.raises(CollectiveMismatchError, match=expected):
        comms.run(job)
    assert rig.events("mismatch") == []
    assert "float64" not in {event.type for event in rig.events("reduce")}
    assert comms.run(rank_sums) == RANK_SUMS


def test_recover_frees_the_old_communicators(rig):
    comms = rig.start("rccl")
    comms.recover(rig.workers[:2])
    assert comms.run(rank_sums) == [[3, 1, 3], [3, 2, 3]]
    assert sorted(pid for pid, _ in rig.build.unfreed()) == sorted(rig.pids[:2] * 5)


def test_a_lent_communicator_is_left_to_its_borrower(rig):
    """Polling it from a second thread races with the borrower inside the library."""

    def job(handle):
        library, comm, x = library_of(handle), handle.world.native_handle, handle.xp.ones(2)
        library.api.ncclAllReduce(x.data.ptr, x.data.ptr, 2, 8, 0, comm, 0)
        time.sleep(0.1)
        while state_of(library, comm):
            pass
        return x.tolist()

    assert rig.start("rccl").run(job) == [[3, 3]] * 3
    assert rig.events("misuse") == []


@pytest.mark.parametrize("fails", [False, True])
def test_only_the_job_collects_garbage_while_its_calls_are_queued(rig, tmp_path, fails):
    def job(handle):
        x, threads, kept = handle.xp.ones(2), [], []
        if handle.rank == 0:
            until(lambda: [bool(file.read_text()) for file in tmp_path.iterdir()] == [True] * 2)
            if fails:
                raise ZeroDivisionError
            handle.world.allreduce(x)
            handle.world.allreduce(x)
            return
        handle.world.allreduce(x)
        gc.callbacks.append(lambda *_: threads.append(threading.current_thread().name))
        litter = threading.Thread(target=lambda: kept.extend([] for _ in range(50_000)))
        litter.start()
        litter.join()
        handle.world.allreduce(x)
        gc.callbacks.pop()
        (tmp_path / str(handle.rank)).write_text(" ".join(set(threads)))

    comms = rig.start()
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        comms.run(job)
    assert {file.read_text() for file in tmp_path.iterdir()} == {"ccl-session-jobs"}
    until(lambda: all(rig.client.run(gc.isenabled).values()))


def test_a_child_forked_during_the_pause_collects_garbage():
    script = """
import gc, os
from ccl_session.backends.garbage import collector_pause
collector_pause.update(("a call",))
if not os.fork():
    os._exit(gc.isenabled())
print(gc.isenabled(), os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"1"]
