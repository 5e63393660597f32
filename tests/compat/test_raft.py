import pytest
from distributed import get_worker

from ccl_session import BackendUnavailableError, SessionClosedError
from ccl_session.compat.raft import Comms, get_raft_comm_state, local_handle
from tests.compat.pinned import on_each_member
from tests.helpers import created


@pytest.fixture
def comms(client):
    comms = Comms(False, client, False, 2, "Scheduler", backend="tcp")
    yield comms.init(workers=sorted(client.nthreads())[::-2])
    comms.destroy()


def as_cuml_does(session_id):
    state = get_raft_comm_state(session_id, get_worker())
    assert state["handle"] is local_handle(session_id) is local_handle(session_id, get_worker())
    handle = state["handle"]
    return state["wid"], state["nworkers"], handle.world.allreduce(1), len(handle.streams)


def test_pinned_tasks_find_their_state(comms):
    assert on_each_member(comms, as_cuml_does) == [(rank, 3, 3, 2) for rank in range(3)]
    info = comms.worker_info(comms.worker_addresses)
    assert [info[worker]["rank"] for worker in comms.worker_addresses] == [0, 1, 2]
    assert (comms.comms_p2p, comms.nccl_root_location) == (False, "scheduler")
    assert created(comms) == [3, 3, 3]


def test_state_keeps_the_caller_s_keys_until_recover(comms):
    def count(session_id):
        state = get_raft_comm_state(session_id)
        state["visits"] = state.get("visits", 0) + 1
        return state["visits"], state["nworkers"]

    on_each_member(comms, count)
    assert on_each_member(comms, count) == [(2, 3)] * 3
    comms.recover(comms.worker_addresses[:2])
    assert on_each_member(comms, count) == [(1, 2)] * 2


def test_a_destroyed_session_has_no_state(comms):
    comms.destroy()
    with pytest.raises(SessionClosedError, match="not a member"):
        on_each_member(comms, local_handle)


def test_the_scheduler_has_no_state(comms):
    def ask(session_id, dask_scheduler):
        get_raft_comm_state(session_id, dask_scheduler)

    with pytest.raises(TypeError, match="only workers"):
        comms.client.run_on_scheduler(ask, comms.sessionId)


def test_a_raft_handle_needs_nccl(client):
    comms = Comms(client=client, backend="tcp", n_workers=1, raft_handle=True)
    with pytest.raises(BackendUnavailableError, match="needs the nccl backend"):
        comms.init()
    with pytest.raises(SessionClosedError):
        comms.stats()
