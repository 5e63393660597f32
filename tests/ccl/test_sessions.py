"""Sessions on the GPU backend, from init to destroy, on the stand-in library."""

import gc
import os
import warnings
from collections import Counter

import dask
import numpy as np
import pytest
from distributed import Client

from ccl_session import Comms
from tests.ccl.cluster import SIZE
from tests.ccl.jobs import RANK_SUMS, assert_counts_agree, library_of, rank_sums
from tests.ccl.processes import gpu_libraries_loaded, in_new_process


@pytest.mark.parametrize(("backend", "architecture"), [("rccl", "gfx942"), ("nccl", "sm90")])
def test_auto_finds_the_vendor_from_cupy(rig, backend, architecture):
    rig.equip(backend, architecture)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        comms = rig.start("auto")
    assert comms.backend == backend
    assert comms.nccl_initialized
    assert comms.run(lambda h: (h.backend, h.xp.__name__)) == [(backend, "cupy")] * SIZE
    assert comms.run(rank_sums) == RANK_SUMS


def test_results_stay_where_their_inputs_were(rig):
    def job(handle):
        host = np.arange(3.0) * (handle.rank + 1)
        on_device, on_host = map(handle.world.allreduce, (handle.xp.asarray(host), host))
        return type(on_device).__module__, on_device.tolist(), on_host

    for module, values, on_host in rig.start("rccl").run(job):
        assert module == "cupy"
        assert type(on_host) is np.ndarray
        assert values == on_host.tolist() == [0, 6, 12]


def test_three_communicators_serve_every_job_and_are_freed(rig):
    comms = rig.start("rccl")
    for _ in range(5):
        assert comms.run(rank_sums) == RANK_SUMS
    assert rig.client.gather(comms.submit(rank_sums)) == RANK_SUMS
    assert_counts_agree(rig, comms, [3, 3, 3])
    assert Counter(event.origin for event in rig.build.created()) == {"id": 3, "split": 6}
    assert len(rig.build.unfreed()) == 9 + 6  # The one-rank rows have no blocking child.
    comms.destroy()
    assert rig.build.unfreed() == set()


def test_later_sessions_and_rebuilds_take_no_further_streams(rig):
    def gather_and_list_streams(handle):
        assert handle.world.iallgatherv(handle.xp.ones(1)).wait().tolist() == [1] * SIZE
        return [each.ptr for each in gc.get_objects() if type(each) is handle.xp.cuda.Stream]

    seen = []
    for _ in range(3):
        with rig.start("rccl") as comms:
            seen.append(comms.run(gather_and_list_streams))
            with pytest.raises(ZeroDivisionError):
                comms.run(lambda handle: 1 / handle.rank and rank_sums(handle))
            seen.append(comms.run(gather_and_list_streams))
    for first, *later in zip(*seen, strict=True):
        assert set().union(*later) <= set(first)


def test_the_unique_id_reaches_every_rank_whole(rig):
    rig.start("rccl")
    (made,) = rig.events("id")
    assert made.id.startswith("00ff")
    assert [event.id for event in rig.events("join")] == [made.id] * SIZE


@pytest.mark.parametrize("prows", [1, 3])
def test_without_split_rows_and_columns_have_their_own_ids(rig, prows):
    rig.equip("rccl-2.17")
    comms = rig.start("rccl", prows=prows)
    expected = RANK_SUMS if prows == 3 else [[world, col, row] for world, row, col in RANK_SUMS]
    assert comms.run(rank_sums) == expected
    assert_counts_agree(rig, comms, [3, 3, 3])
    members = Counter(event.id for event in rig.events("join"))
    assert sorted(members.values()) == [1, 1, 1, 3, 3]
    assert sorted(members) == sorted(event.id for event in rig.events("id"))


@pytest.mark.parametrize("variant", ["rccl", "rccl-2.17"])
def test_a_split_is_ordered_by_key_and_built_once(rig, variant):
    def job(handle):
        pair = handle.world.split(None if handle.rank == 1 else 7, key=-handle.rank)
        return pair and (pair.rank, pair.allgather(handle.xp.full(1, handle.rank)).tolist())

    rig.equip(variant)
    comms = rig.start("rccl")
    for _ in range(2):
        assert comms.run(job) == [(1, [2, 0]), None, (0, [2, 0])]
    assert_counts_agree(rig, comms, [4, 3, 4])


def test_the_blocking_twin_is_counted_and_built_once(rig):
    def job(handle):
        x, twin = handle.xp.ones(1), handle.blocking_native_handle()
        status = library_of(handle).api.ncclAllReduce(x.data.ptr, x.data.ptr, 1, 8, 0, twin, 0)
        return status, x.item()

    comms = rig.start("rccl")
    for _ in range(2):
        assert comms.run(job) == [(0, 3)] * SIZE
    assert_counts_agree(rig, comms, [4, 4, 4])


def test_share_gpu_lets_ranks_use_one_gpu(rig):
    rig.equip("nccl", "sm90", bus_id="0000:07:00.0")
    assert rig.start("nccl", share_gpu=True).run(rank_sums) == RANK_SUMS


def test_the_id_is_made_on_a_worker_by_default(rig):
    rig.start("rccl")
    assert [event.pid for event in rig.events("id")] == rig.pids[:1]


def visit_as_new_client(address, library):
    """For each root location in turn, what the client and the scheduler have loaded after it."""
    loaded = {}
    with Client(address) as client, dask.config.set({"ccl-session.library": library}):
        for location in ("worker", "client", "scheduler"):
            with Comms(client, backend="rccl", nccl_root_location=location) as comms:
                assert comms.run(rank_sums) == RANK_SUMS
            loaded[location] = gpu_libraries_loaded(), client.run_on_scheduler(gpu_libraries_loaded)
        return loaded, [os.getpid(), client.run_on_scheduler(os.getpid)]


def test_only_the_root_location_loads_the_library_beside_the_workers(rig):
    address, library = rig.client.scheduler.address, rig.build.path("rccl")
    loaded, pids = in_new_process(visit_as_new_client, address, str(library))
    assert loaded == {
        "worker": (set(), set()),
        "client": ({library.name}, set()),
        "scheduler": ({library.name}, {library.name}),
    }
    assert [event.pid for event in rig.events("id")] == [rig.pids[0], *pids]


def test_shards_change_their_layout_on_the_device(rig):
    comms, X = rig.start("rccl", prows=1), np.arange(77.0).reshape(11, 7)
    blocks = comms.distribute(comms.distribute(X), layout="blocks")
    for shards, axis in [(blocks, 1), (comms.distribute(blocks), 0)]:
        parts = comms.run(lambda handle, part: part.get().tolist(), shards)
        assert parts == [part.tolist() for part in np.array_split(X, SIZE, axis)]
