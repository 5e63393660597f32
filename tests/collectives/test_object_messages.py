"""``send_object``, ``recv_object`` and ``probe``, None as a peer, and their diagnosis."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ccl_session import (
    ANY_SOURCE,
    ANY_TAG,
    CollectiveMismatchError,
    CommsTimeoutError,
    wait_all,
    wait_any,
)
from ccl_session.collectives.snapshots import STALL_SECONDS
from tests.conftest import ALL_BACKENDS
from tests.helpers import assert_works, host, until


@pytest.fixture(params=ALL_BACKENDS)
def comms(request, session):
    return session(1, 3, request.param)


def farm(handle, tasks):
    """Rank 0 hands out tasks to whichever rank asks."""
    world = handle.world
    if handle.rank:
        world.send_object(None, 0)
        while (task := world.recv_object(0)) is not None:
            world.send_object(task**2, 0, tag=task)
        return None
    squares, todo, busy = {}, list(range(1, tasks + 1)), world.size - 1
    while busy:
        source, tag, _ = world.probe()
        squares[tag] = world.recv_object(source, tag)
        busy -= not todo
        world.send_object(todo.pop() if todo else None, source)
    return squares


def test_a_task_farm(comms):
    assert comms.run(farm, 200)[0] == {0: None} | {task: task**2 for task in range(1, 201)}


def test_sends_of_any_size_do_not_wait_and_take_a_copy(comms):
    def job(handle):
        world, data = handle.world, np.full(3_000_000, handle.rank)
        for dest in range(3):
            world.send_object(data, dest)
        data[:] = -1
        world.barrier()
        received = [world.recv_object(source) for source in range(3)]
        return [(x.min(), x.max(), x.flags.writeable) for x in received]

    assert comms.run(job) == [[(rank, rank, True) for rank in range(3)]] * 3


def test_objects_match_neither_arrays_nor_other_communicators(session):
    def job(handle):
        world, private = handle.world, handle.world.dup("objects")
        if handle.rank == 0:
            world.isend(7, 1)
            world.send_object("world", 1)
            private.send_object("private", 1, 2**64 - 1)
        elif handle.rank == 1:
            first = private.recv_object(ANY_SOURCE, ANY_TAG), world.recv_object(0, ANY_TAG)
            return *first, world.iprobe(), world.irecv(np.empty(1, int), 0).wait()[0]
        return None

    assert session(1, 3).run(job)[1] == ("private", "world", None, 7)


def test_sources_are_ranks_of_the_communicator(session):
    def job(handle):
        backwards = handle.world.group([2, 1, 0])
        backwards.send_object(handle.rank, (backwards.rank + 1) % 3, 5)
        status = until(backwards.iprobe)
        return status.source, status.tag, backwards.recv_object(status.source, 5)

    assert session(1, 3).run(job) == [(1, 5, 1), (0, 5, 2), (2, 5, 0)]


def test_threads_receive_each_message_once(session):
    def job(handle):
        for number in range(100):
            handle.world.send_object((handle.rank, number), 0, number % 3)
        if handle.rank:
            return None
        with ThreadPoolExecutor(3) as pool:
            return sorted(pool.map(handle.world.recv_object, [ANY_SOURCE] * 300, [ANY_TAG] * 300))

    assert session(1, 3).run(job)[0] == [(rank, n) for rank in range(3) for n in range(100)]


def test_sent_objects_are_not_kept_until_the_job_ends(session):
    def job(handle):
        source, dest = handle.world.shift(1, periodic=True)
        for _ in range(50):
            handle.world.send_object(bytes(1 << 20), dest)
            handle.world.recv_object(source)
            handle.world.barrier()
        return len(handle._context.requests)

    assert max(session(1, 3).run(job)) <= 1


def test_a_halo_exchange_needs_no_special_case_at_the_ends(comms):
    def job(handle):
        world, xp = handle.world, handle.xp
        padded = xp.asarray(np.array([-1, 10 * handle.rank, 10 * handle.rank + 1, -1]))
        before, after = world.shift(1)
        world.sendrecv(padded[2:3], after, padded[:1], before)
        world.send(padded[1:2], before)
        world.recv(padded[3:], after)
        return host(padded).tolist()

    assert comms.run(job) == [[-1, 0, 1, 10], [1, 10, 11, 20], [11, 20, 21, -1]]


def test_without_a_peer_nothing_happens(session):
    def job(handle):
        world, out = handle.world, np.ones(1)
        requests = [world.isend(out, None), world.irecv(out, None)]
        assert wait_any(requests) == (0, None)
        assert wait_all(requests)[1] is world.sendrecv(2.0, None, out, None) is out
        assert requests[1].test()
        assert world.recv_object(None) is world.probe(None) is world.iprobe(None) is None
        return out[0], [world.shift(*args) for args in [(0,), (-2,), (3,), (4, True)]]

    assert session(1, 3).run(job)[0] == (1, [(0, 0), (2, None), (None, None), (2, 1)])


def test_misuse_is_refused_before_anything_is_sent(session):
    def job(handle):
        world, x = handle.world, np.ones(1)
        for error, text, misuse in [
            (ValueError, "source=-1 is not a rank", lambda: world.recv_object(-1)),
            (ValueError, "tag=-1 must be from 0", lambda: world.probe(0, -1)),
            (ValueError, "must be from 0 to 2", lambda: world.send_object(1, 0, 2**64)),
            (TypeError, "not ANY_TAG; only", lambda: world.send_object(1, 0, ANY_TAG)),
            (TypeError, "not ANY_TAG; only", lambda: world.recv_object(ANY_TAG)),
            (TypeError, "not ANY_SOURCE; only recv_object", lambda: world.irecv(x, ANY_SOURCE)),
            (TypeError, "cannot be pickled", lambda: world.send_object(world, 0)),
            (TypeError, "n must be an integer", lambda: world.shift(0.5)),
            (TypeError, "root must be an integer", lambda: world.gather_object(1, None)),
            (ValueError, "2 entries for 3 ranks", lambda: world.alltoall_object([1, 2])),
            (TypeError, "not dict", lambda: world.alltoall_object({0: 0, 1: 1, 2: 2})),
            (TypeError, "not NoneType", lambda: world.scatter_object(None, world.rank)),
        ]:
            with pytest.raises(error, match=text):
                misuse()
        return world.allreduce(1)

    assert session(1, 3).run(job) == [3] * 3


def in_turn(*calls):
    """A job in which each rank makes its own call on the world, or none."""
    return lambda handle: calls[handle.rank] and calls[handle.rank](handle.world)


def any_message(world):
    return world.recv_object(ANY_SOURCE, ANY_TAG)


def barrier(world):
    world.barrier()


def send_tag_1_and_wait(world):
    world.send_object(None, 0, 1)
    world.barrier()


DEADLOCKS = {
    "the sender left": (
        in_turn(lambda world: world.recv_object(1, 4), None, None),
        r"rank 1 left the job without sending.*recv_object.*from rank 1 to rank 0, tag 4",
    ),
    "all senders left": (
        in_turn(lambda world: world.probe(), None, None),
        r"no rank can send .* rank 0 .*probe.*from any rank .*any tag.*ranks 1, 2 left",
    ),
    "all receive": (in_turn(any_message, any_message, any_message), "no rank can send"),
    "another tag": (
        in_turn(lambda world: world.recv_object(ANY_SOURCE, 2), send_tag_1_and_wait, barrier),
        r"no rank can send .*tag 2.*ranks 1, 2 waiting in barrier",
    ),
    "never received": (
        in_turn(lambda world: world.send_object(1, 2), None, None),
        r"rank 2 left the job without receiving.*send_object",
    ),
}


@pytest.mark.cluster
@pytest.mark.parametrize("case", DEADLOCKS)
def test_a_deadlock_is_diagnosed_before_the_deadline(session, case):
    comms, (job, text) = session(1, 3), DEADLOCKS[case]
    with pytest.raises(CollectiveMismatchError, match=f"(?s){text}"):
        comms.run(job)
    assert comms.run(lambda handle: handle.world.iprobe()) == [None] * 3
    assert_works(comms)


def slow_sender(world):
    time.sleep(5 * STALL_SECONDS)
    world.send_object("late", 0)


@pytest.mark.cluster
def test_one_sender_that_still_runs_is_no_deadlock(session):
    def relay(world):
        world.send_object(any_message(world), 1)

    job = in_turn(relay, any_message, slow_sender)
    assert session(1, 3).run(job) == [None, "late", None]


@pytest.mark.cluster
def test_a_timeout_names_the_rank_that_could_still_send(session):
    comms = session(1, 3)
    with pytest.raises(CommsTimeoutError, match="from any rank to rank 0") as caught:
        comms.options(timeout=2 * STALL_SECONDS).run(in_turn(any_message, None, slow_sender))
    assert caught.value.ranks == [2]
    assert_works(comms)
