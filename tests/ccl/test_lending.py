"""A shared library that keeps, splits and aborts the blocking communicator, as RAFT does."""

import ctypes
import functools
import time

import numpy as np
import pytest

from ccl_session import Comms, CommsError, CommsTimeoutError, local_handle
from ccl_session.backends.ccl.binding import INVALID_USAGE
from tests.ccl.borrower import Borrower, build_borrower
from tests.conftest import backend_options
from tests.helpers import DEADLINE, assert_works, until

PLACES = "child", "connecting", "split"


@functools.cache
def kept():
    """One for each process, as a library's own variables would be."""
    return {}


def borrow(handle, path):
    ctypes.PyDLL(path)
    kept()["world"] = Borrower(path, handle.blocking_native_handle(path), handle.xp)
    kept()["child"] = kept()["world"].split(0)


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    """Builds the library against a session's NCCL, and lends it a communicator."""
    paths = {}

    def link(comms):
        nccl = comms.members[0]["path"]
        if nccl not in paths:
            paths[nccl] = build_borrower(nccl, tmp_path_factory.mktemp("borrower"))
        comms.run(borrow, paths[nccl])
        return paths[nccl]

    return link


@pytest.fixture(scope="module")
def _real(client):
    with Comms(client, n_workers=3, timeout=20, **backend_options("gpu")) as comms:
        yield comms


@pytest.fixture(params=["nccl", pytest.param("real", marks=pytest.mark.gpu)])
def comms(request):
    """Three ranks, of the stand-in or on a real GPU. The stand-in sees a use after abort."""
    if request.param == "real":
        return request.getfixturevalue("_real")
    rig = request.getfixturevalue("rig")
    rig.equip(request.param, "sm90")
    return rig.start("nccl")


def sums(handle):
    return [kept()[name].sum(handle.rank) for name in ("world", "child")]


def assert_it_can_start_again(comms, path):
    def use_old(handle):
        world, child = kept()["world"], kept()["child"]
        x = handle.xp.ones(1)
        return world.start_sum(x), child.start_sum(x), child.call("CommDestroy", child.comm)

    assert_works(comms)
    assert comms.run(use_old) == [(INVALID_USAGE, INVALID_USAGE, 0)] * 3
    comms.run(borrow, path)
    assert comms.run(sums) == [[3, 3]] * 3


def test_calls_groups_and_splits_work(comms, link):
    def job(handle):
        world, xs = kept()["world"], [handle.xp.full(1, n, "float64") for n in (1, 2)]
        pair = world.split(handle.rank // 2)
        statuses = world.call("GroupStart"), *map(world.start_sum, xs), world.call("GroupEnd")
        assert (statuses, world.query("CommGetAsyncError")) == ((0,) * 4, (0, 0))
        return [x.item() for x in xs], pair.query("CommCount")[1], pair.sum(1)

    link(comms)
    assert comms.run(job) == [([3, 6], 2, 2), ([3, 6], 2, 2), ([3, 6], 1, 1)]


@pytest.mark.parametrize(
    ("comms", "stuck_in"),
    [
        *(("nccl", place) for place in PLACES),
        ("nccl-2.23", "child"),  # It has no ncclCommRevoke.
        *(pytest.param("real", place, marks=pytest.mark.gpu) for place in PLACES),
    ],
    indirect=["comms"],
)
def test_a_failure_frees_ranks_that_use_what_they_kept(comms, link, stuck_in):
    def job(handle):
        if handle.rank == 1:
            time.sleep(0.2)
            raise KeyError("rank one's own")
        if stuck_in == "split":
            kept()["world"].split(0)
        kept()["child"].sum(1)

    path = link(comms)
    if stuck_in != "connecting":
        comms.run(sums)
    with pytest.raises(KeyError, match="rank one's own"):
        comms.run(job)
    assert_it_can_start_again(comms, path)


def test_an_abort_by_the_library_is_not_repeated(comms, link):
    def job(handle):
        if handle.rank == 0:
            return kept()["world"].call("CommAbort", kept()["world"].comm)
        return kept()["child"].sum(1)

    path = link(comms)
    with pytest.raises(CommsError, match="native code has aborted"):
        comms.run(job)
    assert_it_can_start_again(comms, path)


@pytest.fixture
def standin(rig):
    rig.equip("nccl", "sm90")
    return rig.start("nccl")


def test_an_asynchronous_error_fails_the_job(rig, standin, link):
    path = link(standin)
    rig.set_fault(2, "link-breaks")
    with pytest.raises(CommsError, match="remote error"):
        standin.run(sums)
    rig.set_fault(2, "")
    assert_it_can_start_again(standin, path)


def test_a_call_has_the_usual_deadline_in_a_job_and_in_a_task(rig, link):
    rig.equip("nccl", "sm90")
    comms = rig.start("nccl", timeout=3)
    path = link(comms)
    with pytest.raises(CommsTimeoutError, match="rank 0 waiting in a call by native") as caught:
        comms.options(timeout=0.5).run(lambda handle: handle.rank or kept()["child"].sum(1))
    assert list(caught.value.ranks) == [1, 2]
    assert_it_can_start_again(comms, path)
    task = comms.client.submit(lambda: kept()["child"].sum(1), workers=rig.workers[:1], pure=False)
    with pytest.raises(RuntimeError, match=f"result is {INVALID_USAGE}"):
        task.result(timeout=DEADLINE)
    assert_it_can_start_again(comms, path)


def test_any_failed_job_leads_to_a_rebuild(standin, link):
    path = link(standin)
    with pytest.raises(ZeroDivisionError):
        standin.run(lambda handle: 1 / 0)
    assert_it_can_start_again(standin, path)


@pytest.mark.parametrize("end", ["recover", "destroy"])
def test_the_end_of_a_session_frees_a_task(standin, link, end):
    def is_in_a_call(session_id, dask_worker):
        return bool(local_handle(session_id, dask_worker)._context.fabric.longest_lent_call())

    link(standin)
    client, first = standin.client, standin.worker_addresses[:1]
    task = client.submit(lambda: kept()["child"].sum(1), workers=first, pure=False)
    until(lambda: any(client.run(is_in_a_call, standin.session_id).values()))
    getattr(standin, end)()
    with pytest.raises(RuntimeError, match=f"result is {INVALID_USAGE}"):
        task.result(timeout=DEADLINE)


def test_other_communicators_pass_through(standin, link):
    def job(handle, path):
        return Borrower(path, handle.blocking_native_handle(), handle.xp).sum(1)

    assert standin.run(job, link(standin)) == [3] * 3


def test_a_library_without_the_sessions_nccl_is_refused(standin):
    for path in (np._core._multiarray_umath.__file__, "/no/such/library.so"):
        with pytest.raises(ValueError, match="must be loaded, and linked to the session's copy"):
            standin.run(lambda handle, path: handle.blocking_native_handle(path), path)
