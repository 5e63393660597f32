"""Collectives run on blocking communicators, which must never hold a thread, and always abort."""

import os
import threading
import time

import pytest

from ccl_session import Comms
from ccl_session.backends.ccl.launcher import MAX_IN_FLIGHT
from tests.ccl.jobs import (
    RANK_SUMS,
    assert_counts_agree,
    library_of,
    rank_sums,
    raw_allreduce,
    state_of,
)
from tests.conftest import backend_options
from tests.helpers import Flag, assert_works, until


def all_kinds_of_call(handle):
    xp, world = handle.xp, handle.world
    for count in (3, 3 << 17):
        for dtype in ("float32", "int8"):
            x = xp.ones(count, dtype)
            world.allreduce(x), world.reduce(x), world.broadcast(x, out=x), world.reduce_scatter(x)
    x = xp.full(3, handle.rank, "int32")
    return world.alltoall(world.allgather(x)[::3]).tolist()


def launches(rig):
    return {(e.kind, e.blocking) for e in rig.events("launch") if e.size != "1"}


def test_collectives_block_but_never_connect_and_messages_do_not_block(rig):
    comms = rig.start("rccl")
    connected = rig.events("connect")
    assert len(connected) == 3 * 2 * 3  # Ranks, communicators with peers, algorithms.
    assert comms.run(all_kinds_of_call) == [[rank] * 3 for rank in range(3)]
    assert rig.events("connect") == connected
    assert launches(rig) == {("collective", "1"), ("message", "0")}


@pytest.mark.parametrize("mode", ["non-blocking"], indirect=True)
def test_the_setting_makes_all_communicators_non_blocking(rig, mode):
    assert_all_non_blocking(rig)


def test_so_does_the_librarys_variable(rig):
    rig.client.run(lambda: os.environ.update(NCCL_COMM_BLOCKING="0"))
    assert_all_non_blocking(rig)


def test_so_does_a_library_that_cannot_split(rig):
    rig.equip("rccl-2.17")
    assert_all_non_blocking(rig)


def assert_all_non_blocking(rig):
    comms = rig.start("rccl")
    assert comms.run(all_kinds_of_call) == [[rank] * 3 for rank in range(3)]
    assert {event.blocking for event in rig.events("create")} == {"0"}
    assert_counts_agree(rig, comms, [3, 3, 3])


def backlog(handle, form, raised):
    x = handle.xp.ones(2, "float32")
    if handle.rank == handle.size - 1:
        time.sleep(1)
        raised.set()
        raise KeyError("the last rank's own")
    for _ in range(3000):
        getattr(handle.world, form)(x, "max", out=x)


@pytest.mark.parametrize("form", ["allreduce", "iallreduce"])
def test_a_backlog_stays_outside_the_library(rig, mode, tmp_path, form):
    comms = rig.start("rccl")
    before = len(rig.events("launch"))
    with pytest.raises(KeyError, match="the last rank's own"):
        comms.run(backlog, form, Flag(tmp_path, "raised"))
    queued = [
        e for e in rig.events("launch")[before:] if e.comm == rig.events("launch")[before].comm
    ]
    assert len(queued) == 2 * MAX_IN_FLIGHT
    assert comms.run(rank_sums) == RANK_SUMS


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["allreduce", "iallreduce"])
@pytest.mark.parametrize("size", [2, 4])
def test_a_session_works_after_a_failure_behind_a_backlog(client, tmp_path, size, form):
    raised = Flag(tmp_path, "raised")
    with Comms(client, **backend_options("gpu")).init(range(size)) as comms:
        assert_works(comms)
        with pytest.raises(KeyError, match="the last rank's own"):
            comms.run(backlog, form, raised)
        assert_works(comms)


@pytest.mark.parametrize("variant", ["rccl", "rccl-2.17"])
def test_all_ranks_abort_once_one_does(rig, tmp_path, variant):
    """An abort waits for the other ranks of its host, also for one that is busy in the job."""
    freed = Flag(tmp_path, "freed")

    def job(handle):
        if handle.rank == 0:
            handle.world.allreduce(handle.xp.ones(4)).get()
        elif handle.rank == 1:
            time.sleep(0.2)
            raise KeyError("rank one's own")
        else:
            freed.wait()

    rig.equip(variant)
    comms = rig.start("rccl")
    try:
        with pytest.raises(KeyError, match="rank one's own"):
            comms.run(job)
        until(lambda: not rig.build.unfreed(), 20)
    finally:
        freed.set()
    assert comms.run(rank_sums) == RANK_SUMS


def test_a_rank_that_goes_on_after_its_abort_still_makes_the_others_abort(rig, tmp_path):
    freed = Flag(tmp_path, "freed")

    def job(handle):
        if handle.rank == 1:
            time.sleep(0.2)
            raise KeyError("rank one's own")
        if handle.rank == 0:
            handle.world.allreduce(handle.xp.ones(4)).get()
        freed.wait()

    comms = rig.start("rccl")
    try:
        with pytest.raises(KeyError, match="rank one's own"):
            comms.run(job)
        until(lambda: not rig.build.unfreed(), 20)
    finally:
        freed.set()
    assert comms.run(rank_sums) == RANK_SUMS


@pytest.mark.parametrize(
    ("variant", "architecture"), [("nccl-2.18", "sm80"), ("rccl-2.17", "gfx942")]
)
def test_an_old_library_is_aborted_by_one_thread_at_a_time(rig, variant, architecture):
    def job(handle):
        if handle.rank == 1:
            time.sleep(0.2)
            raise KeyError("rank one's own")
        return handle.world.allreduce(handle.col.allreduce(handle.xp.ones(4))).get()

    rig.equip(variant, architecture)
    comms = rig.start(variant[:4], share_gpu=True)  # Each rank is a host.
    with pytest.raises(KeyError, match="rank one's own"):
        comms.run(job)
    assert comms.run(rank_sums) == RANK_SUMS
    comms.destroy()
    assert rig.events("overlap") == []


def test_a_lent_communicator_is_revoked_and_outlives_the_job(rig):
    def job(handle):
        if handle.rank == 1:
            time.sleep(0.2)
            raise KeyError("rank one's own")
        comm = handle.world.native_handle
        raw_allreduce(handle, handle.xp.ones(4), 8, 0)
        time.sleep(0.2)
        state_of(library_of(handle), comm)

    rig.equip("nccl", "sm90")
    comms = rig.start("nccl")
    with pytest.raises(KeyError, match="rank one's own"):
        comms.run(job)
    assert comms.run(rank_sums) == RANK_SUMS
    assert {event.pid for event in rig.events("revoke")} == {rig.pids[0], rig.pids[2]}


def test_the_creation_of_the_blocking_twin_is_aborted_too(rig):
    def job(handle):
        if handle.rank == 1:
            threading.Timer(
                0.5, handle._context.abort_signal.set, [KeyError("rank one's own")]
            ).start()
        handle.blocking_native_handle()

    rig.equip("nccl", "sm90")
    comms = rig.start("nccl")
    rig.set_fault(1, "never-joins")
    with pytest.raises(KeyError, match="rank one's own"):
        comms.run(job)
    rig.set_fault(1, "")
    assert comms.options(timeout=5).run(rank_sums) == RANK_SUMS
