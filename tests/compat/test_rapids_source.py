"""The real Python code of cuGraph, cuML and raft-dask, with stand-ins for all that is compiled.

``make test-rapids`` installs it, and names its folder in ``CCL_SESSION_TEST_RAPIDS``. The workers
keep these imports, so no other test should follow in the same run.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import dask.array as da
import numpy as np
import pytest
from distributed import wait

from ccl_session.compat.cuml import use_session
from tests.compat import standins
from tests.helpers import created

SITE = os.environ.get("CCL_SESSION_TEST_RAPIDS")
pytestmark = pytest.mark.skipif(not SITE, reason="make test-rapids runs this")

#: Packages whose modules are real, but whose ``__init__`` would load compiled code.
BARE = "cuml", "raft_dask", "raft_dask.common", "cugraph", "cugraph.dask", "cugraph.dask.common"
REAL = "cuml.dask", "raft_dask.common.comms", "raft_dask.common.utils", "cugraph.dask"
REPLACED = "cudf", "cuml", "cupy", "cupyx", "dask_cuda", "dask_cudf", "raft_dask"


class Model:
    """A multi-GPU model, which counts the rows of all ranks over its handle."""

    def __init__(self, handle=None, **parameters):
        self.handle = handle

    def _validate_fit_params(self):
        pass

    def validate(self, X, rank, size):
        assert (rank, size) == (self.handle.rank, 3)

    def fit(self, parts, *layout, **options):
        rows = sum(len(part[0] if isinstance(part, tuple) else part) for part in parts)
        self.n_rows_, self.labels_ = self.handle.world.sum(rows), np.zeros(rows, int)
        self.inertia_ = 1.0
        if layout:  # The total, the columns, each partition's rank and rows, and this rank.
            assert (layout[0], layout[3]) == (self.n_rows_, self.handle.rank)
            assert sum(n for rank, n in layout[2] if rank == self.handle.rank) == rows
        return self


class AnyModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "Base" or name.endswith("MG"):
            return Model
        if name == "check_random_seed":
            return lambda seed: 0
        if name[0].isupper() or name == "ndarray":
            return type(name, (), {})
        return np.zeros if name == "zeros" else AnyModule(name)


class Finder:
    def find_spec(self, name, path=None, target=None):
        is_real = any(name == real or name.startswith(f"{real}.") for real in REAL)
        if name.partition(".")[0] in REPLACED and not is_real:
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return AnyModule(spec.name)

    def exec_module(self, module):
        pass


def load_rapids(site):
    if "STANDIN_DEVICE" in os.environ:
        importlib.import_module("cupy")  # A worker needs the stand-in that works.
    importlib.import_module("dask.dataframe")  # Before it could mistake the stand-ins for cuDF.
    sys.meta_path.insert(0, Finder())
    for name in BARE:
        standins.add_module(name, __path__=[str(Path(site, *name.split(".")))])
    sys.modules["raft_dask.common.comms_utils"].inject_comms_on_handle = None
    importlib.import_module("cuml.dask")
    return importlib.import_module("cugraph.dask.comms.comms").__file__


@pytest.fixture
def comms(rig, start_raft, _borrower):
    standins.install(_borrower)
    rig.client.run_on_scheduler(standins.install, _borrower)
    rig.client.run_on_scheduler(load_rapids, SITE)
    files = {load_rapids(SITE), *rig.client.run(load_rapids, SITE).values()}
    assert files == {str(Path(SITE, "cugraph/dask/comms/comms.py"))}
    return start_raft(prows=1)


def spread(comms, *shape):
    """An array with two partitions on each member, and each of another length."""
    parts = [
        (comms.client.submit(np.ones, (rows, *shape), workers=[worker], pure=False), rows)
        for rows, worker in enumerate(comms.worker_addresses[::-1] * 2, start=1)
    ]
    wait([part for part, _ in parts])
    return da.concatenate([da.from_delayed(part, (rows, *shape), float) for part, rows in parts])


def test_cugraph_and_cuml_on_one_session(comms):
    import cugraph.dask.comms.comms as cugraph_comms
    from cuml.dask.cluster import KMeans
    from cuml.dask.decomposition import PCA
    from cuml.dask.linear_model import LinearRegression, Ridge

    def task(session_id):
        import cugraph.dask.comms.comms as cugraph_comms

        handle = cugraph_comms.get_handle(session_id)
        sizes = [comm.sum(1) for comm in (handle.world, handle.row, handle.col)]
        return cugraph_comms.get_n_workers(session_id), sizes

    client, X, y = comms.client, spread(comms, 2), spread(comms)
    cugraph_comms.initialize(comms=comms)
    session_id, workers = cugraph_comms.get_session_id(), cugraph_comms.rank_to_worker(client)
    assert client.run(cugraph_comms.get_worker_id, session_id) == {w: r for r, w in workers.items()}
    tasks = [client.submit(task, session_id, workers=[w], pure=False) for w in workers.values()]
    assert client.gather(tasks) == [(3, [3, 3, 1])] * 3

    with use_session(comms):
        models = [KMeans(n_clusters=2).fit(X), PCA().fit(X)]
        models += [kind().fit(X, y) for kind in (LinearRegression, Ridge)]
    assert [model.get_combined_model().n_rows_ for model in models] == [21] * 4
    assert created(comms) == [4] * 3

    cugraph_comms.destroy()
    assert comms.status == "closed"
