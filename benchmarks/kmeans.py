"""One k-means step beside scikit-learn, dask-ml and plain CuPy.

A step's time is the difference between a long and a short fit from the same centres, so it has
all that a step does and none of a fit's set-up. The data has no clusters, so no fit ends early.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, wait

from benchmarks.harness import Row, local_cluster, medians, seconds
from ccl_session import Comms, Handle, Shards, ml

WIDTH = CLUSTERS = 64
SHORT = 1

Fit = Callable[[int], np.ndarray]
"""Runs so many steps, and gives the centres."""


def _start() -> np.ndarray:
    return np.random.default_rng(1).standard_normal((CLUSTERS, WIDTH), np.float32) / 4


def _per_step(fit: Fit, steps: int) -> Callable[[], float]:
    return lambda: (seconds(lambda: fit(SHORT + steps)) - seconds(lambda: fit(SHORT))) / steps


def _fit_with(estimator: type, data: Any, **options: Any) -> Fit:
    def fit(steps: int) -> np.ndarray:
        model = estimator(CLUSTERS, init=_start(), max_iter=steps, tol=0, **options).fit(data)
        if model.n_iter_ != steps:
            raise AssertionError(f"{estimator} took {model.n_iter_} steps, not {steps}")
        return model.cluster_centers_

    return fit


def _check(fits: dict[str, Fit], exact: np.ndarray) -> None:
    """float32 may give a row on a border to the other centre, which moves both by about 1e-4."""
    for name, fit in fits.items():
        np.testing.assert_allclose(fit(1), exact, atol=1e-3, err_msg=name)


def cpu() -> Iterator[Row]:
    import dask_ml.cluster
    import sklearn.cluster
    from threadpoolctl import threadpool_limits

    X = np.random.default_rng(0).standard_normal((1_000_000, WIDTH), np.float32)
    with (
        local_cluster(2) as cluster,
        Client(cluster) as client,
        Comms(client, backend="tcp") as comms,
    ):
        halves = client.scatter(np.split(X, 2))
        chunked = da.concatenate(
            [da.from_delayed(h, (len(X) // 2, WIDTH), X.dtype) for h in halves]
        )
        wait(chunked := chunked.persist())
        fits = {
            "ours": _fit_with(ml.KMeans, comms.distribute(chunked), comms=comms),
            "scikit-learn": _fit_with(sklearn.cluster.KMeans, X),
            "dask-ml": _fit_with(dask_ml.cluster.KMeans, chunked),
        }
        steps = {"ours": 20, "scikit-learn": 20, "dask-ml": 5}
        with threadpool_limits(2):
            _check(fits, _fit_with(sklearn.cluster.KMeans, X.astype(np.float64))(1))
            times = medians({name: _per_step(fits[name], steps[name]) for name in fits}, rounds=5)
            whole = medians(
                {
                    name: partial(seconds, partial(fits[name], 20))
                    for name in ("ours", "scikit-learn")
                },
                3,
            )
    work = "k-means step, 1 M x 64 float32, k = 64, 2 CPU workers"
    yield Row(work, times["ours"], "dask-ml", times["dask-ml"], goal=4)
    yield Row(work, times["ours"], "scikit-learn, 2 threads", times["scikit-learn"], goal=1.2)
    work = "k-means, a whole fit of 20 steps on the same placed data"
    yield Row(work, whole["ours"], "scikit-learn, 2 threads", whole["scikit-learn"], goal=1.2)


def _random_rows(handle: Handle, length: int) -> Any:
    return handle.xp.random.default_rng(0).standard_normal((length, WIDTH), dtype=np.float32)


def _plain_cupy(handle: Handle, X: Any, steps: int, dtype: str) -> np.ndarray:
    cupy = handle.xp
    X, centres = X.astype(dtype, copy=False), cupy.asarray(_start(), dtype)
    for _ in range(steps):
        labels = ((centres * centres).sum(axis=1) - 2 * (X @ centres.T)).argmin(axis=1)
        sums = cupy.zeros_like(centres)
        cupy.add.at(sums, labels, X)
        centres = sums / cupy.bincount(labels, minlength=CLUSTERS).astype(dtype)[:, None]
    return centres.get()


def gpu() -> Iterator[Row]:
    with local_cluster(1) as cluster, Client(cluster) as client, Comms(client) as comms:
        if comms.backend not in ("nccl", "rccl"):
            raise RuntimeError(f"this benchmark needs a GPU, but the backend is {comms.backend}")
        X: Shards = comms.collect(comms.submit(_random_rows, 10_000_000))
        fits: dict[str, Fit] = {
            "ours": _fit_with(ml.KMeans, X, comms=comms),
            "plain": lambda steps: comms.run(_plain_cupy, X, steps, "float32")[0],
        }
        [exact] = comms.run(_plain_cupy, X, 1, "float64")
        _check(fits, exact)
        errors = {name: np.abs(fit(1) - exact).max() for name, fit in fits.items()}
        steps = {"ours": 100, "plain": 20}
        times = medians({name: _per_step(fits[name], steps[name]) for name in fits}, rounds=5)
    yield Row(
        "k-means step, 10 M x 64 float32, k = 64, one GPU",
        times["ours"],
        "plain CuPy",
        times["plain"],
        goal=10,
        note="error against float64: {ours:.0e}; plain CuPy {plain:.0e}".format(**errors),
    )
