"""Whole fits on placed data, on 2 CPU workers, beside scikit-learn with 2 threads.

Each pair must agree on its result before it is timed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from distributed import Client
from sklearn import cluster, decomposition, linear_model, neighbors
from sklearn.datasets import make_blobs
from threadpoolctl import threadpool_limits

from benchmarks.harness import Row, local_cluster, medians, seconds
from ccl_session import Comms, Shards, ml

QUERIES = 5000


class Case(NamedTuple):
    work: str
    peer: Any
    data: Callable[[], tuple[np.ndarray, np.ndarray]]
    tolerance: float = 1e-6


def _linear(length: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((length, width))
    return X, X[:, :20] @ rng.standard_normal(min(width, 20)) + rng.standard_normal(length)


def _classes(length: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = _linear(length, width)
    return X, (y > 0).astype(int)


def _blobs(length: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    return make_blobs(length, width, centers=20, random_state=0)


CASES = [
    Case("PCA, 500,000 x 64", decomposition.PCA(8), partial(_blobs, 500_000, 64)),
    Case(
        "LinearRegression, 500,000 x 64",
        linear_model.LinearRegression(),
        partial(_linear, 500_000, 64),
    ),
    Case(
        "LogisticRegression, 500,000 x 64",
        linear_model.LogisticRegression(tol=1e-6),
        partial(_classes, 500_000, 64),
        1e-3,
    ),
    Case("Ridge, 3,000 x 1,500", linear_model.Ridge(), partial(_linear, 3000, 1500)),
    Case("Ridge, 6,000 x 5,000", linear_model.Ridge(), partial(_linear, 6000, 5000)),
    Case("Lasso, 200,000 x 100", linear_model.Lasso(0.01), partial(_linear, 200_000, 100), 1e-3),
    Case(
        "ElasticNet, 200,000 x 100",
        linear_model.ElasticNet(0.01),
        partial(_linear, 200_000, 100),
        1e-3,
    ),
    Case(
        "LogisticRegression with L1, 50,000 x 100 (peer: saga)",
        linear_model.LogisticRegression(C=0.01, l1_ratio=1, solver="saga"),
        partial(_classes, 50_000, 100),
        1e-2,
    ),
    Case(
        "KNeighborsClassifier, 50,000 x 32, with 5,000 predictions",
        neighbors.KNeighborsClassifier(),
        partial(_classes, 50_000, 32),
    ),
    Case(
        "KNeighborsRegressor, 500,000 x 3, with 5,000 predictions",
        neighbors.KNeighborsRegressor(n_jobs=2),
        partial(_linear, 500_000, 3),
    ),
    Case("DBSCAN, 200,000 x 2", cluster.DBSCAN(0.1, n_jobs=2), partial(_blobs, 200_000, 2)),
    Case("DBSCAN, 20,000 x 32", cluster.DBSCAN(6), partial(_blobs, 20_000, 32)),
]


def _result(model: Any, X: Any, y: Any, queries: np.ndarray) -> Any:
    model.fit(X, y)
    if hasattr(model, "kneighbors"):
        return model.predict(queries)
    return next(getattr(model, x) for x in ("coef_", "labels_", "components_") if hasattr(model, x))


def _measure(comms: Comms, case: Case) -> Row:
    X, y = case.data()
    ours, queries = getattr(ml, type(case.peer).__name__)(comms=comms), X[:QUERIES] + 0.01
    shared = ours.get_params().keys() & case.peer.get_params().keys()
    ours.set_params(**{name: getattr(case.peer, name) for name in shared})
    shards = comms.distribute(X)
    fits = {
        "ours": partial(_result, ours, shards, comms.distribute(y, like=shards), queries),
        "peer": partial(_result, case.peer, X, y, queries),
    }
    found = fits["ours"]()
    found = found.to_dask().compute() if isinstance(found, Shards) else found
    np.testing.assert_allclose(found, fits["peer"](), atol=case.tolerance, err_msg=case.work)
    times = medians({name: partial(seconds, fit) for name, fit in fits.items()}, rounds=3)
    return Row(case.work, times["ours"], "scikit-learn, 2 threads", times["peer"], goal=0.5)


def cpu() -> Iterator[Row]:
    with (
        local_cluster(2) as workers,
        Client(workers) as client,
        Comms(client, backend="tcp") as comms,
        threadpool_limits(2),
    ):
        for case in CASES:
            yield _measure(comms, case)
