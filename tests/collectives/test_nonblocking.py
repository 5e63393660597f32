"""Requests: they advance by themselves, in any order, and are never left behind."""

import inspect
import pickle
import time

import numpy as np
import pytest

from ccl_session import Communicator, wait_all, wait_any
from tests.conftest import ALL_BACKENDS, HOST_BACKENDS
from tests.helpers import Flag, host, until

everywhere = pytest.mark.parametrize("backend", ALL_BACKENDS)
on_hosts = pytest.mark.parametrize("backend", HOST_BACKENDS)


def test_every_collective_has_a_twin_with_its_arguments():
    others = {"send", "recv", "sendrecv", "shift", "send_object", "recv_object", "probe"}
    others |= {"split", "dup", "group", "free"}
    names = {n for n, _ in inspect.getmembers(Communicator, inspect.isfunction) if n[0] not in "_i"}
    assert len(names - others) == 21
    for name in names - others:
        blocking, twin = (inspect.signature(getattr(Communicator, n)) for n in (name, f"i{name}"))
        assert twin.parameters == blocking.parameters


@everywhere
def test_many_requests_are_waited_for_in_any_order(session, backend):
    def job(handle):
        xp, world, rank = handle.xp, handle.world, handle.rank
        requests = []
        for n in (1, 3, 50_000):
            x = xp.full(4 * n, rank + 1.0)
            requests += [
                world.iallreduce(x),
                handle.row.iallreduce(x, "avg"),
                world.iallgatherv(x[: rank * n]),
                handle.col.ibroadcast(x, 1),
                world.ialltoall(x),
                world.ireduce_scatter(x, "max"),
            ]
            assert float(world.allreduce(x[:1])[0]) == 10
        order = np.random.default_rng(rank).permutation(len(requests))
        results = {index: float(requests[index].wait().sum()) for index in order}
        return [results[index] for index in range(len(requests))]

    for rank, got in enumerate(session(2, 2, backend).run(job)):
        each = [40, 4 * (rank // 2 * 2 + 1.5), 20, 4 * (rank % 2 + 3), 10, 4]
        assert got == [n * value for n in (1, 3, 50_000) for value in each]


@everywhere
def test_starting_waits_for_no_peer(session, backend, tmp_path):
    started = Flag(tmp_path, "started")

    def job(handle):
        world, x = handle.world, handle.xp.ones(2)
        if handle.rank == 1:
            started.wait()
        requests = [world.iallreduce(x) for _ in range(50)]
        requests += [world.ibarrier(), world.ialltoallv(x, [1, 1]), world.iallgather_object(7)]
        early = handle.rank == 0 and any(request.test() for request in requests)
        started.set()
        *sums, nothing, (_, counts), objects = wait_all(requests)
        return early, {float(total[0]) for total in sums}, nothing, counts, objects

    assert session(2, 1, backend).run(job) == [(False, {2}, None, [1, 1], [7, 7])] * 2


@pytest.mark.cluster
@on_hosts
@pytest.mark.parametrize("call", ["iallreduce", "mean", "iallgatherv", "isend", "irecv"])
@pytest.mark.parametrize("busy", [False, True], ids=["sleeping", "computing"])
def test_a_request_advances_without_its_rank(session, backend, call, busy, tmp_path):
    done = Flag(tmp_path, "done")

    def job(handle):
        world, x, is_away = handle.world, np.full(2**21, handle.rank + 1.0), handle.rank == 0
        if call in ("isend", "irecv"):
            sends = is_away == (call == "isend")
            request = (world.isend if sends else world.irecv)(x, 1 - handle.rank)
        else:
            request = world.iallreduce(x, "avg") if call == "mean" else getattr(world, call)(x)
        if is_away and busy:
            while not done.is_set():
                sum(range(10_000))
        elif is_away:
            done.wait()
        result = request.wait()
        done.set()
        return float((x if result is None else result).mean())

    expected = {"iallreduce": 3, "isend": 1, "irecv": 2}.get(call, 1.5)
    assert session(2, 1, backend).run(job) == [expected] * 2


@everywhere
def test_the_blocking_form_matches_its_twin(session, backend):
    def job(handle):
        x = handle.xp.arange(3.0)
        return host(handle.world.iallreduce(x).wait() if handle.rank else handle.world.allreduce(x))

    comms = session(2, 1, backend)
    assert np.array_equal(comms.run(job), [[0, 2, 4]] * 2)
    assert comms.stats()[1]["calls"]["world"]["iallreduce"]["bytes"] >= 24


@everywhere
def test_the_end_of_a_job_completes_what_is_left(session, backend):
    def job(handle):
        handle.state["out"] = handle.xp.zeros(6)
        handle.world.iallreduce(handle.xp.ones(3), out=handle.state["out"][::2])

    comms = session(2, 1, backend)
    comms.run(job)
    assert np.array_equal(comms.run(lambda h: host(h.state.pop("out"))), [[2, 0] * 3] * 2)


@on_hosts
def test_wait_any_reports_each_request_once_as_they_complete(session, backend):
    def job(handle):
        world = handle.world
        if handle.rank == 1:
            for tag in (2, 0, 1):
                world.isend(np.full(1, 10.0 + tag), 0, tag).wait()
                world.recv(np.empty(0), 0)
            return None
        requests, seen = [world.irecv(np.empty(1), 1, tag) for tag in range(3)], []
        for _ in requests:
            index, result = wait_any(requests)
            seen.append((index, result[0]))
            world.send(np.empty(0), 1)
        with pytest.raises(ValueError, match="has reported them all"):
            wait_any(requests)
        return seen

    assert session(2, 1, backend).run(job)[0] == [(2, 12), (0, 10), (1, 11)]


def test_what_is_not_a_list_of_requests_is_named(session):
    def job(handle):
        request = handle.world.ibarrier()
        with pytest.raises(
            TypeError, match=r"must be a list of Request objects, not <Request ibar"
        ):
            wait_all(request)
        with pytest.raises(TypeError, match=r"requests\[1\] must be a Request.* not ndarray"):
            wait_any([request, np.ones(1)])
        with pytest.raises(ValueError, match="requests is empty"):
            wait_any([])
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(request)
        return wait_all(iter([request, request])), wait_all([])

    assert session(2).run(job) == [([None, None], [])] * 2


@everywhere
def test_a_wrong_out_raises_on_its_own_rank_and_leaves_no_other_waiting(session, backend):
    def job(handle):
        request = handle.world.iallgatherv(handle.xp.ones(2), out=handle.xp.empty(3 + handle.rank))
        if handle.rank == 0:
            for _ in range(2):
                with pytest.raises(ValueError, match=r"out has shape \(3,\), but .* \(4,\)"):
                    request.wait()
        return float(handle.world.allreduce(request.wait().sum() if handle.rank else np.array(0.0)))

    assert session(2, 1, backend).run(job) == [4, 4]


@on_hosts
def test_polling_completes_a_request(session, backend):
    def job(handle):
        time.sleep(0.05 * handle.rank)
        out = np.zeros(4)
        until(handle.world.iallreduce(np.ones(2), out=out[::2]).test)
        return out.tolist()

    assert session(2, 1, backend).run(job) == [[2, 0, 2, 0]] * 2


@everywhere
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_mean_of_subnormals_is_within_the_documented_bound(session, backend, dtype):
    tiny, multiples = np.finfo(dtype).smallest_subnormal, np.array([1, 3, 1001])

    def job(handle):
        return host(handle.world.allreduce((multiples * tiny).astype(dtype), "avg")) / tiny

    relative = (4 + 1) * float(np.finfo(dtype).eps) / 2 * multiples
    for got in session(2, 2, backend).run(job):
        assert (abs(got - multiples) <= relative + (4 + 1)).all()
