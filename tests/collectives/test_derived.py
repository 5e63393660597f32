"""``dup``, ``group`` and ``free``: privacy, caching, misuse, and what a rebuild keeps."""

import numpy as np
import pytest

from ccl_session import CollectiveMismatchError, StaleCommunicatorError, wait_all
from ccl_session.collectives import derived
from tests.conftest import ALL_BACKENDS
from tests.helpers import assert_works, created, host
from tests.threads import ThreadComms


@pytest.fixture(params=ALL_BACKENDS)
def comms(request, session):
    return session(1, 3, request.param)


@pytest.fixture
def own():
    with ThreadComms(2, 2, grace=0.1) as comms:
        yield comms


def growth(comms, job):
    before = created(comms)
    results = comms.run(job)
    return results, [after - first for first, after in zip(before, created(comms), strict=True)]


def test_only_members_make_a_group_and_it_is_built_once_until_freed(comms):
    def use(handle):
        if handle.rank != 1:
            pair = handle.world.group(np.array([2, 0]))
            return pair.rank, host(pair.allgather(handle.xp.full(1, handle.rank))).tolist()
        return None

    expected = [(1, [2, 0]), None, (0, [2, 0])]
    for _ in range(2):
        assert growth(comms, use) == (expected, [1, 0, 1])
        assert growth(comms, use) == (expected, [0, 0, 0])
        comms.run(lambda handle: handle.rank == 1 or handle.world.group([2, 0]).free())
    assert_works(comms)


def test_messages_on_two_dups_do_not_cross(own):
    def job(handle):
        first, second = (handle.world.dup(name) for name in ("first", "second"))
        if handle.rank == 0:
            wait_all([first.isend(1, 1), second.isend(2, 1), handle.world.isend(3, 1)])
        elif handle.rank == 1:
            return [c.irecv(np.empty(1, int), 0).wait()[0] for c in (handle.world, second, first)]
        return None

    assert own.run(job)[1] == [3, 2, 1]
    assert own.stats()[0]["calls"]["world.dup('first')"]["isend"]["calls"] == 1


def test_one_color_of_a_split_is_freed_and_made_again(own):
    def job(handle):
        half = handle.world.split(handle.rank // 2)
        child, request = half.dup("child"), half.iallreduce(handle.rank)
        if handle.rank < 2:
            half.free()
            half.free()
            with pytest.raises(StaleCommunicatorError, match=r"split1\[0\] has been freed"):
                half.allreduce(np.ones(1))
        again = handle.world.split(handle.rank // 2)
        return again is half, request.wait(), again.allreduce(1), child.allreduce(2)

    results = [(False, 1, 2, 4)] * 2 + [(True, 5, 2, 4)] * 2
    assert growth(own, job) == (results, [3, 3, 2, 2])


def test_misuse_is_refused_before_anything_is_sent(own):
    def job(handle):
        world, other = handle.world, (handle.rank + 1) % 4
        for error, text, misuse in [
            (TypeError, "name must be a string", lambda: world.dup(1)),
            (TypeError, "ranks must be a sequence", lambda: world.group(2)),
            (TypeError, r"ranks\[0\] must be an integer", lambda: world.group([0.5])),
            (ValueError, r"ranks\[1\]=4 is not a rank", lambda: world.group([handle.rank, 4])),
            (ValueError, "names a rank twice", lambda: world.group([handle.rank] * 2)),
            (ValueError, "only the members", lambda: world.group([other])),
            (ValueError, "only the members", lambda: world.group([])),
            (ValueError, "belongs to the session", handle.row.free),
        ]:
            with pytest.raises(error, match=text):
                misuse()
        return world.allreduce(1)

    assert growth(own, job) == ([4] * 4, [0] * 4)


def test_a_message_that_is_left_does_not_reach_the_next_of_that_name(comms):
    def job(handle):
        private, received = handle.world.dup("reused"), []
        for text in "first", "second":
            if handle.rank == 0:
                private.send_object(text, 2, tag=5)
            with pytest.raises(CollectiveMismatchError, match=r"0 to rank 2, tag 5\): 1 not rec"):
                private.free()
            if handle.rank == 2:
                received.append(private.recv_object(0, tag=5))
            private.free()
            private = handle.world.dup("reused")
        private.free()
        return received

    assert comms.run(job) == [[], [], ["first", "second"]]


def test_free_lets_matched_requests_complete_and_refuses_a_receive_without_a_send(own):
    def job(handle):
        private, out = handle.world.dup("requests"), np.zeros(1)
        request = private.irecv(out, 0) if handle.rank == 1 else None
        with pytest.raises(CollectiveMismatchError, match="1 not sent"):
            private.free()
        if handle.rank == 0:
            request = private.isend(np.ones(1), 1)
        private.free()
        if request:
            request.wait()
        return out.item()

    assert own.run(job) == [0, 1, 0, 0]


def fail_while_others_wait(handle):
    if handle.rank == 0:
        raise KeyError("planned")
    handle.world.barrier()


def test_a_rebuild_keeps_what_all_members_have(own):
    def make(handle):
        private = handle.world.dup("library")
        # Each pair of neighbours is a group, so the groups overlap in a ring.
        pairs = sorted(sorted([handle.rank, (handle.rank + step) % 4]) for step in (-1, 1))
        handle.state["kept"] = [private.group(pair) for pair in pairs] + [handle.col.dup("c")]
        private.free()

    def use(handle):
        return wait_all([comm.iallreduce(handle.rank) for comm in handle.state["kept"]])

    own.run(make)
    with pytest.raises(KeyError):
        own.run(fail_while_others_wait)
    assert own.stats()[0]["rebuilds"] == 1
    assert own.run(use) == [[1, 3, 2], [1, 3, 4], [3, 5, 2], [3, 5, 4]]


def test_a_rebuild_drops_what_one_member_has_freed(own):
    def job(handle):
        handle.state["kept"] = private = handle.world.dup("library")
        if handle.rank == 0:
            # Take part in the call, as a rank does that fails just before it returns.
            derived._free(private._core)
        else:
            private.free()
        fail_while_others_wait(handle)

    def check(handle):
        why = "has been freed" if handle.rank else "was lost with the job"
        with pytest.raises(StaleCommunicatorError, match=why):
            handle.state["kept"].barrier()
        return handle.world.dup("library").allreduce(1)

    with pytest.raises(KeyError):
        own.run(job)
    assert own.run(check) == [4] * 4


DISAGREEMENTS = {
    "names": (lambda h: h.world.dup(f"lib{h.rank % 2}").size, r"called dup\(name='lib1'\)"),
    "order": (
        lambda h: h.rank < 2 and h.world.group([h.rank, 1 - h.rank]).size,
        r"(?s)wait for each other.*world.group\(\[1, 0\]\)",
    ),
    "absent": (lambda h: h.rank == 0 and h.world.group([0, 2]).size, "rank 2 left the job"),
    "free": (lambda h: h.world.dup("half freed").rank or h.world.dup("half freed").free(), "free"),
}


@pytest.mark.cluster
@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_disagreement_is_diagnosed(session, case):
    comms, (job, text) = session(1, 3), DISAGREEMENTS[case]
    with pytest.raises(CollectiveMismatchError, match=text):
        comms.run(job)
    assert comms.run(lambda handle: handle.world.dup("half freed").allreduce(1)) == [3] * 3


@pytest.mark.cluster
def test_a_communicator_from_before_recover_says_so(session):
    def keep(handle):
        import builtins

        builtins.kept = [handle.world, handle.world.dup("library")]
        for comm in builtins.kept:
            comm.allreduce(np.ones(1))

    def use(handle):
        import builtins

        for comm in vars(builtins).pop("kept"):
            for call in (comm.allreduce, comm.iallgather, comm.allgather_object):
                with pytest.raises(StaleCommunicatorError, match=r"recover\(\)"):
                    call(np.ones(1))
            with pytest.raises(StaleCommunicatorError, match=r"recover\(\)"):
                comm.dup("library")
        return handle.world.dup("library").allreduce(1)

    comms = session(1, 3)
    comms.run(keep)
    comms.recover(comms.worker_addresses)
    assert comms.run(use) == [3] * 3
