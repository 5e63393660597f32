"""init and destroy: who becomes a member, and what is refused."""

import gc
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import pytest
from distributed import Client, get_worker

from ccl_session import (
    BackendUnavailableError,
    Comms,
    CommsTimeoutError,
    SessionClosedError,
    local_handle,
)
from ccl_session.session.messages import PLUGIN_NAME
from ccl_session.session.settings import Settings
from tests.conftest import backend_options, gpu_backend, local_cluster, needs_ucx
from tests.helpers import assert_nothing_left, assert_works, created, sums


@pytest.mark.parametrize(
    ("size", "given", "shape"),
    [
        (1, {}, (1, 1)),
        (2, {}, (2, 1)),
        (6, {}, (3, 2)),
        (7, {}, (7, 1)),
        (8, {}, (4, 2)),
        (12, {}, (4, 3)),
        (6, {"prows": 2}, (2, 3)),
        (6, {"pcols": 6}, (1, 6)),
    ],
)
def test_the_grid(size, given, shape):
    assert Settings.resolve(**given).grid(size) == shape


def test_ranks_know_their_place(session):
    comms = session(2, 3)

    def place(handle):
        where = get_worker().address, handle.rank, handle.coords, handle.shape, handle.backend
        return *where, handle.row.ranks, handle.col.ranks, handle.row.rank, handle.col.rank

    for rank, found in enumerate(comms.run(place)):
        row, col = divmod(rank, 3)
        in_row = [3 * row, 3 * row + 1, 3 * row + 2]
        address = comms.worker_addresses[rank]
        assert found == (address, rank, (row, col), (2, 3), "tcp", in_row, [col, col + 3], col, row)


def test_eight_workers_give_eight_ranks_and_a_subset_touches_no_other():
    with local_cluster(0) as cluster, Client(cluster, set_as_default=False) as client:
        with pytest.raises(ValueError, match=r"no workers.*n_workers="):
            Comms(client).init()
        with pytest.raises(CommsTimeoutError, match="only 0 of n_workers=2"):
            Comms(client, n_workers=2, init_timeout=0.2).init()
        assert_nothing_left(client)

        threading.Timer(0.2, cluster.scale, [8]).start()
        with Comms(client, backend="tcp", n_workers=2) as comms:
            client.wait_for_workers(8)
            assert_works(comms)
            comms.submit(sums)[0].result()
            touched = client.run(lambda dask_worker: PLUGIN_NAME in dask_worker.plugins)
            assert {worker for worker in touched if touched[worker]} == set(comms.worker_addresses)
        with Comms(client, backend="tcp") as comms:
            assert (comms.size, comms.shape) == (8, (4, 2))
            assert comms.run(lambda handle: get_worker().name) == list(range(8))
            assert_works(comms)


def test_a_list_of_names_or_addresses_is_the_rank_order(bare, start):
    addresses = {
        name: address for address, name in bare.run(lambda dask_worker: dask_worker.name).items()
    }
    comms = start(workers=[3, addresses[0], 2])
    assert comms.worker_addresses == [addresses[3], addresses[0], addresses[2]]
    assert comms.run(lambda handle: get_worker().name) == [3, 0, 2]
    assert comms.worker_info([addresses[2]]) == {addresses[2]: {"rank": 2}}


@pytest.mark.parametrize(
    ("settings", "workers", "error", "message"),
    [
        ({"prows": 3}, None, ValueError, "prows=3 does not fit 4 workers.*4x1, 2x2, 1x4"),
        ({}, [0, "tcp://nowhere:1"], ValueError, "'tcp://nowhere:1', which is not in the cluster"),
        ({}, [0, 1, 0], ValueError, "more than once"),
        ({}, [threading.Lock()], TypeError, "addresses or names"),
        ({}, [], ValueError, "workers is empty"),
        ({"n_workers": 3}, [0, 1], ValueError, "lists 2, but n_workers=3"),
        (
            {"interface": "nonesuch0"},
            None,
            ValueError,
            r"'nonesuch0' is not.*choose one of \[.*'lo",
        ),
        ({"backend": "rccl"}, None, BackendUnavailableError, r"'rccl' cannot run: on tcp://.*CuPy"),
    ],
)
def test_a_refused_init_leaves_nothing(bare, settings, workers, error, message):
    if settings.get("backend") == gpu_backend() == "rccl":
        pytest.skip("this machine can run RCCL")
    comms = Comms(bare, **{"backend": "tcp"} | settings)
    with pytest.raises(error, match=message):
        comms.init(workers)
    assert comms.worker_addresses == []


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"backend": "mpi"}, ValueError),
        ({"prows": 0}, ValueError),
        ({"pcols": 1.5}, TypeError),
        ({"timeout": -1}, ValueError),
        ({"init_timeout": "soon"}, TypeError),
        ({"nccl_root_location": "moon"}, ValueError),
        ({"check": "yes"}, TypeError),
    ],
)
def test_a_bad_setting_is_named(client, settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        Comms(client, **settings)


def test_defaults_come_from_the_configuration(bare):
    with dask.config.set({"ccl-session": {**dask.config.get("ccl-session"), "pcols": 4}}):
        with dask.config.set({"ccl-session.backend": "tcp", "ccl-session.streams-per-handle": 2}):
            configured, explicit = Comms(bare), Comms(bare, pcols=1)
    with configured, explicit:
        assert (configured.shape, explicit.shape) == ((1, 4), (4, 1))
        assert configured.run(lambda handle: len(handle.streams)) == [2] * 4


def test_use_before_init_and_after_destroy(bare):
    comms = Comms(bare, backend="tcp")
    uses = [lambda: comms.run(id), lambda: comms.submit(id), comms.stats, comms.recover]
    uses.append(lambda: comms.distribute([1]))
    for use in uses:
        with pytest.raises(SessionClosedError, match=r"call init\(\) first"):
            use()
    assert comms.status == "new"
    with comms.init():
        assert comms.status == "live"
        futures = comms.submit(lambda handle: handle.rank)
        with pytest.warns(UserWarning, match="already") as caught:
            assert comms.init([0]).size == 4
        assert caught[0].filename == __file__
    assert comms.status == "closed"
    comms.destroy()
    comms.release("anything")
    assert bare.gather(futures) == [0, 1, 2, 3]
    for use in uses:
        with pytest.raises(SessionClosedError, match="destroyed"):
            use()
    with pytest.raises(SessionClosedError, match="not a member"):
        bare.submit(local_handle, comms.session_id).result()
    with comms:
        assert comms.generation == 1
        assert_works(comms)


def test_communicators_are_built_once(start, backend):
    comms = start(backend)
    for _ in range(10):
        assert_works(comms)
        comms.submit(sums)
    assert_works(comms)
    assert created(comms) == [3] * 4
    for rank in comms.stats():
        assert rank["jobs"] == 21
        assert list(rank["calls"]["row"]) == ["allreduce"]
        assert rank["calls"]["row"]["allreduce"] | {"seconds": 0} == {
            "calls": 21,
            "bytes": 168,
            "seconds": 0,
        }


@needs_ucx
@pytest.mark.filterwarnings("ignore:backend='auto' leaves GPUs unused")
def test_auto_takes_the_first_backend_that_all_can_run(bare, start):
    assert start("auto").backend == "ucx"
    one = sorted(bare.nthreads())[:1]

    def hide():
        get = sys.modules.get("ucxx")
        sys.modules["ucxx"], sys.modules["hidden_ucxx"] = None, get

    bare.run(hide, workers=one)
    try:
        assert start("auto").backend == "tcp"
        with pytest.raises(BackendUnavailableError, match=rf"on {one[0]}, UCXX.*install"):
            start("ucx")
    finally:
        bare.run(lambda: sys.modules.update(ucxx=sys.modules.pop("hidden_ucxx")), workers=one)


def test_a_dropped_session_is_freed_and_a_copy_does_not_own_it(bare):
    comms = Comms(bare, backend="tcp").init()
    copy = pickle.loads(pickle.dumps(comms))
    copy.destroy()
    assert_works(copy)
    comms = Comms(bare, backend="tcp").init()  # as when a notebook's cell runs again
    gc.collect()
    with pytest.raises(SessionClosedError):
        copy.run(sums)
    futures = comms.submit(sums)
    del comms
    assert len(bare.gather(futures)) == 4


def test_of_two_inits_at_once_one_stands(bare):
    comms = Comms(bare, backend="tcp")
    with ThreadPoolExecutor(2) as pool, warnings.catch_warnings(action="ignore"):
        attempts = [pool.submit(comms.init) for _ in range(2)]
        assert None in [attempt.exception() for attempt in attempts]
    assert_works(comms)
    comms.destroy()


def test_a_stored_reference_opens_without_its_cluster():
    """A pickled parameter search holds one."""
    comms = pickle.loads(Path(__file__).with_name("reference-1.pickle").read_bytes())
    assert (comms.shape, comms.backend, comms.members[0]["interface"]) == ((2, 1), "tcp", "lo")


def test_workers_in_one_process():
    options = {"processes": False, "protocol": "inproc://", "host": None}
    with local_cluster(3, **options) as cluster, Client(cluster, set_as_default=False) as client:
        with Comms(client, backend="tcp") as comms:
            assert_works(comms)
            assert client.gather(comms.submit(lambda handle: handle.rank)) == [0, 1, 2]


def test_importing_loads_no_heavy_library():
    script = (
        "import sys, distributed; before = set(sys.modules); import ccl_session; "
        "print(sorted({m.split('.')[0] for m in set(sys.modules) - before} "
        "& {'cupy', 'ucxx', 'scipy', 'pandas', 'sklearn', 'torch', 'ml_dtypes'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.gpu
@pytest.mark.parametrize("location", ["worker", "scheduler", "client"])
def test_the_unique_id_is_made_where_asked(location):
    # The script avoids conftest, which imports dask.array, and so CuPy.
    script = f"""
import sys, psutil
from distributed import Client
from ccl_session import Comms
from tests.helpers import assert_works
with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
    with Comms(client, nccl_root_location={location!r}, **{backend_options("gpu")}) as comms:
        assert_works(comms)
        assert comms.run(lambda handle: handle.xp.__name__) == ["cupy"] * 2
print("cupy" in sys.modules, any("ccl.so" in m.path for m in psutil.Process().memory_maps()))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output.split()[-2:] == ["False", str(location != "worker")]


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_are_refused():
    with local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
        first, second = client.nthreads()
        with pytest.raises(BackendUnavailableError, match=r"both use the GPU.*share_gpu") as caught:
            Comms(client, backend=gpu_backend()).init()
        assert first in str(caught.value)
        assert second in str(caught.value)
        with dask.config.set({"ccl-session.library": "/nowhere/libnccl.so.2"}):
            with pytest.raises(BackendUnavailableError, match="/nowhere/libnccl"):
                Comms(client, backend=gpu_backend(), share_gpu=True).init()
        assert_nothing_left(client)
        with pytest.warns(RuntimeWarning, match="leaves GPUs unused"), Comms(client) as comms:
            assert_works(comms)
