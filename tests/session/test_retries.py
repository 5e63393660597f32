"""With ``retries``, a program that handles no failure ends with the right answer."""

import asyncio
import logging
import threading
import time
from concurrent.futures import CancelledError

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from ccl_session import Comms, CommsError, CommsTimeoutError, PerRank, WorkerLostError
from ccl_session.compat import _bridge
from tests.helpers import DEADLINE, assert_works, host, through, until
from tests.session.test_loss import die, kill


def die_once(handle, flag, rank=1):
    """The rank dies in the first attempt that comes here, after all have come here."""
    is_first = handle.world.broadcast_object(not flag.is_set())
    handle.world.barrier()
    if is_first and handle.rank == rank:
        flag.set()
        die()
    handle.world.barrier()


def size_after(handle, flag):
    die_once(handle, flag)
    return int(handle.world.allreduce(1))


@pytest.fixture
def shrinking(start):
    """A session of listed workers takes no replacement, so each loss leaves it smaller."""

    def shrinking(backend="tcp", **settings):
        return start(backend, [0, 1, 2], **{"retries": 2} | settings)

    return shrinking


def test_a_job_is_run_again_with_the_replacement(start, backend, method, flag, caplog):
    comms = start(backend, n_workers=4, retries=1)
    victim = comms.worker_addresses[1]
    with caplog.at_level(logging.WARNING, "ccl_session"):
        assert through(method, comms)(size_after, flag("died")) == [4] * 4
    assert f"'size_after' will be retried (1 of 1), because rank 1 ({victim}) died" in caplog.text
    assert (comms.generation, comms.status) == (1, "live")


def test_fewer_ranks_and_the_jobs_queued_behind(shrinking, backend, flag, bare):
    comms, argument = shrinking(backend), np.arange(20_000)

    def append(handle, values):
        handle.state["order"] = [*handle.state.get("order", ()), int(values[-1])]
        return values + handle.rank

    first = comms.submit(size_after, flag("died"))
    queued = []
    for number in range(3):
        argument[-1] = number  # Each job has its arguments as they were when it was submitted.
        queued.append(comms.submit(append, argument))
    dependent = bare.submit(sum, first[:2])
    once = comms.options(retries=0).submit(lambda handle: handle.state["order"])
    comms.release("order")
    assert comms.run(lambda handle: "order" in handle.state) == [False, False]
    assert (bare.gather(first), dependent.result()) == ([2, 2, None], 4)
    assert bare.gather(once) == [[0, 1, 2], [0, 1, 2], None]
    collected = comms.collect(queued[-1])
    expected = np.concatenate([argument, argument + 1])
    np.testing.assert_array_equal(collected.to_dask().compute(scheduler=bare), expected)
    assert sum(comms.run(lambda handle, x: int(x.sum()), collected)) == expected.sum()


def test_shards_of_every_kind_are_placed_again(bare, shrinking, backend, flag):
    comms, array = shrinking(backend), np.arange(24.0).reshape(12, 2)
    frame = dd.from_pandas(pd.DataFrame({"a": range(12)}), npartitions=4)
    local, rows = comms.distribute(array), comms.distribute(frame)
    blocks = comms.distribute(da.from_array(array, chunks=5), layout="blocks")
    aligned = comms.distribute(array[:, 0], like=rows)
    expected = array.copy()
    array[:] = -1

    def job(handle, local, positions, rows, aligned, blocks, died):
        die_once(handle, died)
        assert (host(local) == expected[positions]).all()
        assert handle.world.allreduce(float(blocks.sum())) == expected.sum()
        return rows.assign(b=host(aligned))

    futures = comms.submit(job, local, local.positions, rows, aligned, blocks, flag("died"))
    aligned.close()
    result = comms.collect(futures, like=rows).to_dask()
    assert (comms.size, result.divisions) == (2, frame.divisions)
    assert result.compute(scheduler=bare).to_dict("list") == {
        "a": [*range(12)],
        "b": [*expected[:, 0]],
    }
    kill(bare, comms.worker_addresses[0])
    np.testing.assert_array_equal(local.to_dask().compute(scheduler=bare), expected)
    assert comms.size == 1


def test_results_outlive_one_worker_after_another_and_the_session(bare, start, backend):
    comms = start(backend, retries=1)
    futures = comms.submit(lambda handle: host(handle.xp.full(50_000, handle.rank)))
    bare.gather(futures)
    members, key = comms.worker_addresses, futures[0].key
    comms.destroy()

    def holders(dask_scheduler):
        return dask_scheduler.plugins["ccl-session"].coordinator.replicas.locate(key).holders

    (backup,) = set(bare.run_on_scheduler(holders)) - {members[0]}
    for victim in (members[0], backup):
        kill(bare, victim)
        until(lambda: len(set(bare.run_on_scheduler(holders)) - {victim}) == 2)  # noqa: B023
        assert futures[0].result(DEADLINE).tolist() == [0] * 50_000


def test_without_retries_the_advice_for_a_lost_result_works(bare, start):
    comms = start(n_workers=4)
    x = comms.distribute(da.arange(8, chunks=2))

    def algorithm():
        return comms.collect(comms.submit(lambda handle, x: 2 * x, x), like=x).to_dask()

    result = algorithm()
    kill(bare, comms.worker_addresses[1])
    with pytest.raises(WorkerLostError, match=r"call recover\(\), and run the whole job"):
        result.compute(scheduler=bare)
    with pytest.raises(WorkerLostError, match=r"wait for n_workers=4, or list .* recover\(workers"):
        algorithm()
    comms.recover(workers=[w for w in comms.worker_addresses if w in bare.nthreads()])
    assert algorithm().compute(scheduler=bare).tolist() == list(range(0, 16, 2))


def test_the_last_error_lists_the_attempts(shrinking, method):
    comms = shrinking(retries=0)
    members = comms.worker_addresses
    with pytest.raises(WorkerLostError) as caught:
        through(method, comms.options(retries=1))(lambda handle: handle.rank or die())
    assert caught.value.workers == [members[1]]
    assert caught.value.__notes__[-1].splitlines() == [
        f"Attempt 1 of job 'lambda': rank 0 ({members[0]}) died or left the cluster",
        f"Attempt 2 of job 'lambda': rank 0 ({members[1]}) died or left the cluster",
        "No retry is left, with retries=1.",
    ]


@pytest.mark.parametrize("error", [KeyError("own"), WorkerLostError("own")])
def test_a_job_s_own_exception_is_not_retried(start, method, error):
    def fail(handle):
        handle.state["runs"] = handle.state.get("runs", 0) + 1
        handle.world.barrier()
        raise error

    comms = start(retries=3)
    with pytest.raises(type(error), match="own"):
        through(method, comms)(fail)
    assert comms.run(lambda handle: handle.state["runs"]) == [1] * 4


def test_per_rank_arguments_that_no_longer_fit(shrinking, flag):
    comms = shrinking()
    with pytest.raises(
        WorkerLostError, match="cannot be retried: PerRank has 3 values for 2 ranks"
    ):
        comms.run(size_after, PerRank([flag("died")] * 3))
    assert_works(comms)


def test_collect_never_changes_its_meaning(bare, shrinking, flag):
    comms = shrinking()
    x = comms.distribute(da.arange(12, chunks=2))
    y = comms.collect(comms.submit(lambda handle, x: x, x))

    def are_equal(handle, x, y):
        return x.tolist() == y.tolist()

    in_a_task = bare.submit(lambda comms, *args: comms.run(are_equal, *args), comms, x, y)
    assert in_a_task.result() == [True] * 3
    with pytest.raises(WorkerLostError, match="would not line up; pass like="):
        comms.run(lambda handle, x, y, died: size_after(handle, died), x, y, flag("died"))
    with pytest.raises(TypeError, match="a result to collect must be an array"):
        comms.collect(comms.submit(lambda handle: None if handle.rank else np.ones(1)))


def test_distribute_does_not_wait_for_dask_when_the_session_cannot_recover(bare, start, flag):
    comms, started, go = start("tcp", [0, 1], prows=2, retries=1), flag("started"), flag("go")
    never = dask.delayed(lambda: started.set() or go.wait())()
    threading.Thread(target=lambda: started.wait() or kill(bare, comms.worker_addresses[0])).start()
    with pytest.raises(ValueError, match="prows=2 does not fit 1 workers"):
        comms.distribute(da.from_delayed(never, (1,), float))
    go.set()


def test_the_state_for_rapids_is_filled_again(shrinking, flag):
    comms = shrinking()
    _bridge.open_on_ranks(comms, with_raft=False)
    comms.run(size_after, flag("died"))
    _bridge.open_on_ranks(comms, with_raft=False)
    assert comms.run(lambda handle: _bridge.state_of(handle)["nworkers"]) == [2, 2]


def test_lost_state_is_never_taken_for_absent(shrinking, flag):
    comms = shrinking()
    comms.run(lambda handle: handle.rank == 1 and handle.state.update(total=5, gone=1, freed=1))
    comms.run(lambda handle: handle.state.pop("gone", None))
    comms.release("freed")

    def add(handle, died):
        handle.state.setdefault("own", 0)  # The failed attempt stored this too.
        die_once(handle, died)
        assert (handle.state.get("gone"), "freed" in handle.state) == (None, False)
        return handle.state.get("total", 0) + 1

    with pytest.raises(CommsError, match=r"state\['total'\] was lost when the session was recov"):
        comms.run(add, flag("died"))
    for read in ("__getitem__", "__contains__", "pop", "setdefault"):
        with pytest.raises(CommsError, match="was lost"):
            comms.run(lambda handle, read: getattr(handle.state, read)("total"), read)
    comms.run(lambda handle: handle.state.update(total=7))
    assert comms.run(lambda handle: handle.state.pop("total")) == [7, 7]
    assert comms.run(lambda handle: (handle.state.pop("own"), handle.state)) == [(0, {})] * 2
    comms.run(lambda handle: handle.state.update(total=7))
    assert comms.recover().run(lambda handle: handle.state.get("total")) == [None, None]


def test_with_retries_repeats_jobs_that_depend_on_each_other(shrinking, flag):
    comms, sizes = shrinking(), []

    def read(handle, died):
        die_once(handle, died)
        return handle.state["square"]

    def algorithm(died):
        sizes.append(comms.size)
        comms.run(lambda handle: handle.state.update(square=handle.rank**2))
        return comms.client.gather(comms.submit(read, died))

    assert (comms.with_retries(algorithm, flag("died")), sizes) == ([0, 1], [3, 2])


def test_threads_share_one_recovery(shrinking, flag):
    comms, died, results = shrinking(retries=1), flag("died"), []
    threads = [
        threading.Thread(target=lambda: results.append(comms.run(size_after, died)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, comms.generation) == ([[2, 2]] * 4, 1)


def test_min_workers(bare, start, flag):
    began = time.monotonic()
    comms = start(n_workers=5, min_workers=3, init_timeout=2, retries=1)
    assert comms.size == 4
    assert time.monotonic() - began >= 2
    assert start(min_workers=2).size == 4
    with pytest.raises(CommsTimeoutError, match="only 4 of min_workers=5 workers"):
        start(n_workers=6, min_workers=5, init_timeout=0.2)
    with pytest.raises(ValueError, match="min_workers=3 is more than n_workers=2"):
        Comms(bare, n_workers=2, min_workers=3)
    with pytest.raises(ValueError, match="retries=-1 must be at least 0"):
        comms.options(retries=-1)


def test_a_grid_that_the_survivors_cannot_fill(start, flag):
    comms = start("tcp", [0, 1, 2, 3], prows=2, retries=1)
    with pytest.raises(ValueError, match="prows=2 does not fit 3 workers") as caught:
        comms.run(size_after, flag("died"))
    assert "Attempt 1 of job 'size_after': rank 1" in caught.value.__notes__[-1]


def test_a_given_grid_waits_for_the_replacement(start, flag):
    assert start(mesh={"a": 2, "b": 2}, retries=1).run(size_after, flag("died")) == [4] * 4


def test_a_member_that_dask_retires(bare, shrinking, flag):
    comms, running = shrinking(), flag("running")

    def job(handle):
        running.set()
        while handle.size == 3:
            handle.world.barrier()
        return np.full(50_000, handle.rank)

    futures = comms.submit(job)
    running.wait()
    # As --lifetime with --lifetime-restart does.
    bare.run(
        lambda dask_worker: dask_worker.loop.add_callback(dask_worker.close_gracefully, True),
        workers=comms.worker_addresses[2:],
    )
    assert [None if r is None else r[0] for r in bare.gather(futures)] == [0, 1, None]


def test_cancelling_and_dropping_futures_and_destroy(bare, start, flag):
    comms, running, ran = start(retries=1), flag("running"), flag("ran")

    def endless(handle):
        running.set()
        while True:
            handle.world.barrier()

    first, second = comms.submit(endless), comms.submit(lambda handle: 1 / 0)
    comms.submit(lambda handle: ran.set())
    last = comms.submit(lambda handle: handle.rank)
    running.wait()
    second[1].cancel()
    first[2].cancel()
    comms.destroy()
    assert (ran.is_set(), bare.gather(last)) == (True, [0, 1, 2, 3])
    until(lambda: all(future.cancelled() for future in first + second))


def test_an_asynchronous_client(bare, flag):
    async def main():
        async with Client(
            bare.scheduler.address, asynchronous=True, set_as_default=False
        ) as client:
            async with await Comms(client, backend="tcp", retries=1).init([0, 1, 2]) as comms:
                x = await comms.distribute(np.arange(6))
                futures = comms.submit(lambda h, x, died: x * size_after(h, died), x, flag("died"))
                result = await comms.collect(futures, like=x)
                return await client.compute(result.to_dask() + x.to_dask())

    assert asyncio.run(main()).tolist() == [0, 3, 6, 9, 12, 15]


def test_an_input_that_is_pinned_to_a_lost_worker_is_named(shrinking, bare, method):
    comms = shrinking(timeout=1)
    (outsider,) = set(bare.nthreads()) - set(comms.worker_addresses)
    x = bare.persist(da.ones((8, 2), chunks=2, name=f"pinned-{method}"), workers=[outsider])
    bare.compute(x.sum()).result()
    kill(bare, outsider)
    cause = f"may be computed only on {outsider}.*allow_other_workers"
    with pytest.raises(CommsTimeoutError, match=cause):
        comms.distribute(x + 1)
    total = bare.compute(x.sum())
    with pytest.raises(CommsTimeoutError, match=cause):
        through(method, comms)(lambda handle, total: total, total)
    nowhere = bare.submit(int, workers=["no-such-name"], pure=False)
    with pytest.raises(CommsTimeoutError, match="only on no-such-name"):
        comms.run(lambda handle, _: 1, nowhere)
    # Dask is still stuck on them, which is no reason to fail a job with a slow input.
    assert comms.run(lambda handle, _: 1, bare.submit(time.sleep, 1.3, pure=False)) == [1] * 3
    bare.cancel([x, nowhere])


def test_the_results_of_a_long_job_are_not_taken_for_pinned_inputs(shrinking, start):
    comms, other = shrinking(), start(workers=[3], timeout=1)
    futures = comms.submit(lambda handle: time.sleep(2.2) or np.ones(2))
    assert other.run(lambda handle, ones: ones.sum(), futures[0]) == [2]


def test_the_loss_of_scattered_data_is_explained(shrinking, bare):
    comms = shrinking()
    victim = comms.worker_addresses[1]
    future = bare.scatter(np.ones(4), workers=[victim], hash=False)
    x = da.from_delayed(future, (4,), float)
    shards = comms.distribute(x)
    kill(bare, victim)
    until(future.cancelled)
    for use in (lambda: comms.run(lambda handle, rows: 1, shards), lambda: comms.distribute(x)):
        with pytest.raises(CancelledError, match="scattered data if its worker is lost"):
            use()
