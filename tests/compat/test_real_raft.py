"""RAFT's own C++ self-tests, on four NCCL ranks of a session, and dask-cuda's cluster."""

import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from distributed import Client, get_worker

from ccl_session import UnsupportedOpError
from ccl_session.compat import cugraph
from ccl_session.compat.raft import Comms, local_handle
from tests.compat.pinned import on_each_member
from tests.helpers import assert_works, created

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not importlib.util.find_spec("raft_dask"), reason="no raft-dask"),
]

ROOTED = ["allreduce", "reduce", "reducescatter", "bcast", "allgather", "gather", "gatherv"]
BETWEEN_DEVICES = ["device_send_or_recv", "device_sendrecv", "device_multicast_sendrecv"]


def perform(session_id, name, argument):
    import raft_dask.common
    from pylibraft.common.handle import Handle

    handle = local_handle(session_id)
    assert type(handle) is Handle
    return getattr(raft_dask.common, f"perform_test_{name}")(handle, argument)


@pytest.fixture(scope="module")
def comms(client):
    with Comms(client=client, n_workers=4, share_gpu=True, raft_handle=True, timeout=60) as comms:
        yield comms


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        *((f"comms_{name}", root) for name in ROOTED for root in (0, 3)),
        *((f"comms_{name}", 2) for name in BETWEEN_DEVICES),
        ("comm_split", 2),
    ],
)
def test_raft_s_collectives(comms, name, argument):
    assert on_each_member(comms, perform, name, argument) == [True] * 4
    assert created(comms) == [4] * 4


def test_tagged_host_messages_need_comms_p2p(client, comms):
    with pytest.raises(RuntimeError, match="UCX"):
        on_each_member(comms, perform, "comms_send_recv", 1)
    with Comms(True, client, n_workers=4, share_gpu=True, raft_handle=True, timeout=60) as tagged:
        assert on_each_member(tagged, perform, "comms_send_recv", 5) == [True] * 4
        with pytest.raises(ZeroDivisionError):
            tagged.run(lambda handle: handle.world.allreduce(1 / handle.rank))
        assert_works(tagged)
        assert on_each_member(tagged, perform, "comms_send_recv", 1) == [True] * 4


def test_any_thread_of_a_job_may_ask_for_the_ucx_handles(client):
    def job(handle):
        with ThreadPoolExecutor(1) as other_thread:
            first = other_thread.submit(handle.native_ucx_handles).result()
        return first == handle.native_ucx_handles(), len(first[1])

    with Comms(True, client, n_workers=2, share_gpu=True, raft_handle=False, timeout=60) as comms:
        assert comms.run(job) == [(True, 2)] * 2


def test_a_refused_call_for_ucx_handles_leaves_none_half_made(client):
    def job(handle):
        with handle.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            with pytest.raises(UnsupportedOpError, match="CUDA graph"):
                handle.native_ucx_handles()
            stream.end_capture()
        return len(handle.native_ucx_handles()[1])

    with Comms(True, client, n_workers=2, share_gpu=True, raft_handle=False, timeout=60) as comms:
        assert comms.run(job) == [2, 2]


def test_raft_works_again_after_a_failed_job(comms):
    with pytest.raises(ZeroDivisionError):
        comms.run(lambda handle: handle.world.allreduce(1 / handle.rank))
    assert_works(comms)
    assert on_each_member(comms, perform, "comms_allreduce", 0) == [True] * 4
    assert created(comms) == [8] * 4


def test_raft_dask_s_own_lookup_finds_the_session(comms):
    def task(session_id):
        from raft_dask.common import perform_test_comms_allreduce
        from raft_dask.common.comms import get_raft_comm_state

        state = get_raft_comm_state(session_id, get_worker())
        return state["wid"], state["nworkers"], perform_test_comms_allreduce(state["handle"], 0)

    assert on_each_member(comms, task) == [(rank, 4, True) for rank in range(4)]


@pytest.mark.parametrize(("name", "argument"), [("comms_allreduce", 0), ("comm_split", 2)])
def test_a_failure_frees_ranks_from_raft_s_calls(comms, name, argument):
    def job(handle, session_id, fails):
        if fails and handle.rank == 1:
            time.sleep(0.5)
            raise KeyError("rank one's own")
        return perform(session_id, name, argument)

    assert comms.run(job, comms.sessionId, False) == [True] * 4
    with pytest.raises(KeyError, match="rank one's own"):
        comms.run(job, comms.sessionId, True)
    assert comms.run(job, comms.sessionId, False) == [True] * 4


def test_cugraph_s_usual_start(client):
    settings = {"ccl-session.share-gpu": True, "ccl-session.n-workers": 4}
    with client.as_current(), dask.config.set(settings):
        cugraph.initialize(p2p=True)
    try:
        comms = cugraph.get_comms()
        assert (comms.ucx_initialized, cugraph.get_2D_partition()) == (True, (2, 2, 1))
        assert all(comms.run(lambda _, *args: perform(*args), comms.sessionId, "comm_split", 2))
        assert client.submit(lambda: cugraph.get_default_handle().getHandle()).result()
    finally:
        cugraph.destroy()


def test_on_a_local_cuda_cluster():
    from dask_cuda import LocalCUDACluster

    cluster = LocalCUDACluster(host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster) as client, Comms() as comms:
        assert (comms.backend, comms.size) == ("nccl", len(client.nthreads()))
        assert_works(comms)
        assert all(on_each_member(comms, perform, "comms_allreduce", 0))
