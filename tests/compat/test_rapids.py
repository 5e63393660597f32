"""What cuGraph and cuML need of a session. test_rapids_source.py runs their own Python code."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import get_worker, wait

from ccl_session import BackendUnavailableError, Handle
from ccl_session.compat import cuml, raft
from tests.compat import standins
from tests.compat.pinned import on_each_member
from tests.helpers import created, until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="NCCL exists only on Linux")


def state_of(session_id):
    """Looks where raft-dask's own ``get_raft_comm_state`` does."""
    return get_worker()._raft_comm_state[session_id]


def test_the_state_is_on_the_members_while_they_are_members(client):
    def look(session_id):
        state = state_of(session_id)
        assert state is raft.get_raft_comm_state(session_id)
        return state["wid"], state["nworkers"], type(state["handle"])

    def holders():
        found = client.run(lambda dask_worker: list(vars(dask_worker).get("_raft_comm_state", ())))
        return {worker for worker, ids in found.items() if session_id in ids}

    comms = raft.Comms(client=client, backend="tcp")
    session_id = comms.sessionId
    for start, workers in [(comms.init, [2, 0, 1]), (comms.recover, [1, 3])]:
        size = start(workers).size
        assert on_each_member(comms, look) == [(rank, size, Handle) for rank in range(size)]
        until(lambda: holders() == set(comms.worker_addresses))
    comms.destroy()
    assert holders() == set()
    assert len(on_each_member(comms.init([0]), look)) == 1
    comms.destroy()


@on_linux
def test_cugraph_s_subcommunicators_follow_a_rebuild_and_recover(start_raft):
    def sizes(session_id):
        handle = state_of(session_id)["handle"]
        return handle.row.sum(1), handle.col.sum(1)

    def fail_on_one(handle, session_id):
        state_of(session_id)["handle"].row.sum(1 / handle.rank)

    comms = start_raft(prows=1)
    assert on_each_member(comms, sizes) == [(3, 1)] * 3
    with pytest.raises(ZeroDivisionError):
        comms.run(fail_on_one, comms.sessionId)
    comms.run(lambda handle: None)
    assert on_each_member(comms, sizes) == [(3, 1)] * 3
    assert on_each_member(comms.recover(comms.worker_addresses[:2]), sizes) == [(2, 1)] * 2


class OwnComms:
    """raft-dask's class, which cannot build anything here."""

    def __init__(self, comms_p2p=False, client=None, streams_per_handle=0):
        self.comms_p2p, self.streams_per_handle = comms_p2p, streams_per_handle

    def init(self, workers=None):
        self.worker_addresses, self.sessionId = workers, b"own"

    def destroy(self):
        self.sessionId = b"destroyed"


@pytest.fixture
def estimators():
    for name in ("cuml", "cuml.dask"):
        standins.add_module(name)
    yield standins.add_module("cuml.dask.cluster", Comms=OwnComms)
    standins.uninstall()


def fit(estimators, session, always_destroy=False, fails=False):
    """Makes the calls that cuML's estimators make."""

    def task(session_id):
        total = state_of(session_id)["handle"].world.sum(1)
        return total / (not fails or state_of(session_id)["wid"])

    comms = estimators.Comms(comms_p2p=False)
    comms.init(workers=tuple(reversed(session.worker_addresses)))
    try:
        futures = [
            session.client.submit(task, comms.sessionId, workers=[worker], pure=False)
            for worker in comms.worker_info(comms.worker_addresses)
        ]
        wait(futures)
        results = session.client.gather(futures)
    except ZeroDivisionError:
        if always_destroy:
            comms.destroy()
        raise
    comms.destroy()
    return results


@on_linux
def test_cuml_s_fits_share_any_session(rig, start_raft, estimators):
    comms = rig.start("nccl")
    with cuml.use_session(comms):
        assert [fit(estimators, comms) for _ in range(3)] == [[3] * 3] * 3
        assert created(comms) == [4] * 3
        assert fit(estimators, comms.recover(comms.worker_addresses[:2])) == [2] * 2
        with ThreadPoolExecutor(1) as other_thread:
            assert type(other_thread.submit(estimators.Comms).result()) is OwnComms
    assert (estimators.Comms, comms.status) == (OwnComms, "live")


@on_linux
def test_a_failed_fit_is_followed_by_a_rebuild(start_raft, estimators):
    comms = start_raft()
    with cuml.use_session(comms):
        with pytest.raises(ZeroDivisionError):
            fit(estimators, comms, always_destroy=True, fails=True)
        assert fit(estimators, comms) == [3] * 3
    assert created(comms) == [8] * 3
    with pytest.raises(ZeroDivisionError), cuml.use_session(comms):
        fit(estimators, comms, fails=True)
    assert (comms.run(lambda handle: handle.rebuilds), estimators.Comms) == ([2] * 3, OwnComms)


@on_linux
def test_a_fit_that_the_session_cannot_serve_builds_its_own(start_raft, estimators):
    comms = start_raft()
    members = comms.worker_addresses
    with cuml.use_session(comms):
        for options, workers, reason in [
            ({}, members[:2], r"1 member\(s\) have none"),
            ({}, [*members, "another"], r"1 other worker\(s\)"),
            ({"comms_p2p": True}, members, "comms_p2p=True"),
            ({"streams_per_handle": 1}, members, "streams_per_handle=1"),
        ]:
            borrowed = estimators.Comms(**options)
            with pytest.warns(RuntimeWarning, match=reason):
                borrowed.init(workers=workers)
            assert (borrowed.sessionId, borrowed.worker_addresses) == (b"own", workers)
            borrowed.destroy()
            assert borrowed.sessionId == b"destroyed"


def test_cuml_needs_a_session_on_nccl(session, estimators):
    with pytest.raises(BackendUnavailableError, match="needs the nccl backend"):
        cuml.use_session(session(2, 1)).__enter__()
    with pytest.raises(TypeError, match="Comms"):
        cuml.use_session(None).__enter__()
    assert estimators.Comms is OwnComms
