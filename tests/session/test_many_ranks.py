"""Beyond a few ranks, only near pairs are connected at first, and the others when they talk."""

import errno
import os
import pickle
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ccl_session import ANY_SOURCE, CollectiveMismatchError, Comms, CommsTimeoutError, selftest
from ccl_session.backends import bootstrap, open_fabric
from ccl_session.backends.bootstrap import PeerInfo, make_bootstrap_infos
from ccl_session.backends.protocol import BackendOptions, Message
from ccl_session.backends.work import AbortSignal, CallHeader
from tests.conftest import HOST_BACKENDS, backend_options
from tests.helpers import DEADLINE, assert_works, engine_held, listeners, until


def test_what_the_scheduler_sends_a_rank_grows_with_the_logarithm():
    def largest(size):
        peer_infos = [PeerInfo(b"%0200d" % rank, "sm9.0") for rank in range(size)]
        return max(len(pickle.dumps(each)) for each in make_bootstrap_infos(peer_infos, b"secret"))

    assert largest(1024) < 2.2 * largest(32)


def test_forty_ranks_connect_few_pairs_until_all_talk():
    size, abort_signal = 40, AbortSignal(lambda error: None)
    options = BackendOptions("127.0.0.1", "lo", shared_memory=False)
    fabrics = [open_fabric("tcp", options, rank, size, abort_signal) for rank in range(size)]

    def talk_to_all(world):
        others = [peer for peer in range(size) if peer != world.rank]
        mine, heard = np.full(1, world.rank, np.uint8), np.full(size, world.rank, np.uint8)
        sends, receives = ([Message(p, p * step, 1) for p in others] for step in (0, 1))
        world.exchange(sends, receives).run(CallHeader(), mine, heard)
        return heard.tolist()

    def connections():
        return {len(fabric.transport.links) - 1 for fabric in fabrics}

    with ThreadPoolExecutor(size) as pool:
        try:
            each = make_bootstrap_infos([fabric.peer_info() for fabric in fabrics], b"secret")
            worlds = list(pool.map(lambda f: f.connect(each[f.rank]), fabrics, timeout=DEADLINE))
            assert connections() == {10}
            assert list(pool.map(talk_to_all, worlds, timeout=DEADLINE)) == [[*range(size)]] * size
            assert connections() == {size - 1}
        finally:
            abort_signal.set(RuntimeError("the test is over"))
    for fabric in fabrics:
        fabric.close()


@pytest.fixture
def start_sparse(client, monkeypatch):
    """Of six ranks in one column, those three apart are not introduced."""
    monkeypatch.setattr(bootstrap, "ALL_PAIRS_RANKS", 0)
    return lambda backend="tcp-network": Comms(
        client, prows=6, timeout=DEADLINE, **backend_options(backend)
    )


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_every_call_works_and_survives_a_rebuild(start_sparse, backend):
    options = {"dtypes": ["int32"], "operations": ["sum"], "all_roots": False}
    with start_sparse(backend) as comms:
        for width in (3, 30_000):
            with pytest.raises(ZeroDivisionError):
                comms.run(lambda h: 1 / h.rank and h.world.alltoall(np.ones(6)))
            (outcome,) = selftest.run(comms, communicators=["world"], width=width, **options)
            assert outcome.failures == []


def test_a_rank_listens_only_while_it_waits_for_a_far_peer(client, start_sparse, tmp_path):
    def job(handle):
        if handle.rank == 0:
            return handle.world.recv(np.zeros(1), 3).tolist()
        if handle.rank == 3:
            until((tmp_path / "go").exists)
            handle.world.send(np.full(1, 7.0), 0)
        return None

    def new_listeners():
        return [worker for worker, now in client.run(listeners).items() if now != before[worker]]

    before = client.run(listeners)
    with start_sparse() as comms:
        assert new_listeners() == []
        futures = comms.submit(job)
        assert until(new_listeners) == comms.worker_addresses[:1]
        (tmp_path / "go").touch()
        assert client.gather(futures)[0] == [7]
        assert new_listeners() == []


def test_a_far_peer_is_dialled_until_it_comes(start_sparse):
    def job(handle):
        time.sleep(0.5 * (handle.rank < 3))
        across = (handle.rank + 3) % 6
        return handle.world.sendrecv(np.array([handle.rank]), across, np.array([-1]), across)[0]

    with start_sparse() as comms:
        assert comms.run(job) == [3, 4, 5, 0, 1, 2]


@pytest.mark.parametrize("backend", HOST_BACKENDS[1:])
def test_any_source_hears_a_far_peer_in_both_directions(start_sparse, backend):
    def job(handle):
        world = handle.world
        if handle.rank in (0, 4):
            world.send_object(handle.rank, (handle.rank + 3) % 6)
        world.barrier()
        return world.recv_object(ANY_SOURCE) if handle.rank in (1, 3) else None

    with start_sparse(backend) as comms:
        assert comms.run(job) == [None, 4, None, 0, None, None]


def test_a_first_send_that_waits_for_its_far_receiver_is_reported(start_sparse):
    def job(handle):
        if handle.rank == 0:
            handle.world.send(np.ones(1), 3)
        handle.world.barrier()
        if handle.rank == 3:
            handle.world.recv(np.empty(1), 0)

    with start_sparse() as comms:
        with pytest.raises(CollectiveMismatchError, match="wait for each other"):
            comms.run(job)
        assert_works(comms)


def test_a_pending_far_peer_does_not_make_large_sends_to_a_near_one_a_mismatch(start_sparse):
    def job(handle):
        world = handle.world
        if handle.rank < 2:
            world.irecv(np.empty(1), handle.rank + 3)
            with engine_held(handle, seconds=1):  # As if it took a while.
                world.send(large := np.ones(2**22), 1 - handle.rank)
            world.recv(large, 1 - handle.rank)
        world.barrier()
        if handle.rank in (3, 4):
            world.isend(np.ones(1), handle.rank - 3)
        return handle.rank

    with start_sparse() as comms:
        assert comms.run(job) == [*range(6)]


def test_a_failed_job_ends_the_listening_before_any_rebuild(client, start_sparse, tmp_path):
    def job(handle):
        if handle.rank == 0:
            handle.world.recv(np.zeros(1), 3)
        if handle.rank == 3:
            until((tmp_path / "go").exists)

    before = client.run(listeners)
    with start_sparse() as comms:
        with pytest.raises(CommsTimeoutError):
            comms.options(timeout=1).run(job)
        until(lambda: client.run(listeners) == before)
        (tmp_path / "go").touch()


def test_a_fork_while_listening_does_not_hold_up_later_ranks(start_sparse):
    def job(handle):
        world, child = handle.world, None
        if handle.rank == 0:
            before, request = listeners(), world.irecv(np.empty(1), 3)
            until(lambda: listeners() != before)
            if not (child := os.fork()):
                time.sleep(DEADLINE)
                os._exit(0)
        world.barrier()
        if handle.rank == 3:
            world.isend(np.ones(1), 0).wait()
        if handle.rank != 0:
            return None
        request.wait()
        port = int(handle._context.fabric.transport.address().split()[1])
        with socket.socket() as knock:
            answer = knock.connect_ex(("127.0.0.1", port))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        return answer

    with start_sparse() as comms:
        assert comms.run(job)[0] == errno.ECONNREFUSED
