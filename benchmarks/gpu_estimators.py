"""Whole fits on rows that are already on one GPU, beside the same fits in plain PyTorch.

The peers centre the rows and compute in float64, as ours do. They are timed in the worker, so they
pay for no job. Each pair must agree on its result before it is timed.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.graphs import session
from benchmarks.harness import Row, empty_kernel_caches, medians, seconds
from ccl_session import Comms, Handle, Shards, ml

LENGTH, WIDTH, COMPONENTS = 10_000_000, 64, 8
QUERIES, NEIGHBOURS, BLOCK = 1000, 5, 1 << 18


def _rows(handle: Handle, length: int) -> Any:
    xp = handle.xp
    X = xp.random.default_rng(0).standard_normal((length, WIDTH), dtype=np.float32)
    return X * xp.linspace(1, 2, WIDTH, dtype=np.float32)


def _classes(handle: Handle, X: Any) -> Any:
    noise = handle.xp.random.default_rng(1).standard_normal(len(X), dtype=np.float32)
    return (X[:, :8].sum(axis=1) + 3 * noise > 0).astype(np.float32)


def _queries() -> np.ndarray:
    return np.random.default_rng(2).standard_normal((QUERIES, WIDTH), np.float32)


def _centred(X: Any) -> Any:
    X = X.double()
    return X.sub_(X.mean(0))


def _scaler(torch: Any, X: Any, y: Any) -> Any:
    return torch.var_mean(X.double(), 0, correction=0)[0]


def _pca(torch: Any, X: Any, y: Any) -> Any:
    X = _centred(X)
    return torch.linalg.eigh(X.T @ X)[0].flip(0)[:COMPONENTS] / (len(X) - 1)


def _ridge(torch: Any, X: Any, y: Any) -> Any:
    X = _centred(X)
    return torch.linalg.solve(X.T @ X + torch.eye(WIDTH, device=X.device), X.T @ _centred(y))


def _logistic(torch: Any, X: Any, y: Any) -> Any:
    X, y = _centred(X), y.double()
    point = X.new_zeros(WIDTH + 1, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [point], max_iter=1000, tolerance_grad=1e-6, line_search_fn="strong_wolfe"
    )

    def loss() -> Any:
        optimizer.zero_grad()
        logits, penalty = X @ point[:-1] + point[-1], point[:-1].square().sum() / (2 * len(X))
        total = torch.nn.functional.binary_cross_entropy_with_logits(logits, y) + penalty
        total.backward()
        return total

    optimizer.step(loss)
    return point.detach()[:-1]


def _kneighbors(torch: Any, X: Any, y: Any) -> Any:
    queries = torch.as_tensor(_queries(), device=X.device)
    nearest = [
        torch.cdist(queries, block).topk(NEIGHBOURS, largest=False)[0] for block in X.split(BLOCK)
    ]
    return torch.cat(nearest, 1).topk(NEIGHBOURS, largest=False)[0]


def _timed(handle: Handle, fit: Callable[..., Any], X: Any, y: Any) -> tuple[np.ndarray, float]:
    import torch

    tensors, found = (torch.from_dlpack(X), torch.from_dlpack(y)), []
    time = seconds(lambda: found.append(fit(torch, *tensors).cpu().numpy()))
    return found[0], time


def beside_pytorch(comms: Comms, length: int) -> Iterator[Row]:
    X: Shards = comms.collect(comms.submit(_rows, length))
    y: Shards = comms.collect(comms.submit(_classes, X), like=X)
    index = ml.NearestNeighbors(n_neighbors=NEIGHBOURS).fit(X)
    cases = [
        ("StandardScaler", lambda: ml.StandardScaler().fit(X).var_, _scaler, 1),
        ("PCA", lambda: ml.PCA(COMPONENTS).fit(X).explained_variance_, _pca, 1),
        ("Ridge", lambda: ml.Ridge().fit(X, y).coef_, _ridge, 1),
        ("LogisticRegression", lambda: ml.LogisticRegression().fit(X, y).coef_[0], _logistic, 1),
        (f"{QUERIES:,} kneighbors", lambda: index.kneighbors(_queries())[0], _kneighbors, 1.5),
    ]
    for name, ours, fit, goal in cases:
        peer = partial(comms.run, _timed, fit, X, y)
        np.testing.assert_allclose(ours(), peer()[0][0], rtol=1e-4, atol=1e-3, err_msg=name)
        times = medians({"ours": partial(seconds, ours), "peer": lambda run=peer: run()[0][1]})
        work = f"{name}, {length:,} x {WIDTH} float32"
        yield Row(work, times["ours"], "plain PyTorch", times["peer"], goal)


def fixed_cost(comms: Comms) -> Iterator[Row]:
    """What our fits pay however few the rows are, and the peers don't."""
    X: Shards = comms.collect(comms.submit(_rows, 1000))
    works = {
        "A job with one allreduce": partial(comms.run, lambda handle: handle.world.allreduce(1)),
        f"StandardScaler, 1,000 x {WIDTH} float32": partial(ml.StandardScaler().fit, X),
        f"PCA, 1,000 x {WIDTH} float32": partial(ml.PCA(COMPONENTS).fit, X),
    }
    for work, time in medians({name: partial(seconds, works[name]) for name in works}, 15).items():
        yield Row(work, time)


def _import(handle: Handle) -> None:
    importlib.import_module("ccl_session.ml")


def first_fits() -> Iterator[Row]:
    """Each fit is the first in a new worker, whose kernel cache is empty."""
    X = np.random.default_rng(0).standard_normal((100_000, WIDTH), np.float32)
    for name in "KMeans", "PCA", "LogisticRegression":
        with empty_kernel_caches(), session(1, "nccl") as comms:
            fit = partial(getattr(ml, name)().fit, comms.distribute(X), X[:, 0] > X[:, 1] ** 2)
            imports = seconds(partial(comms.run, _import))
            note = f"{imports:.2f} s of it is the worker's imports"
            yield Row(f"A first {name} fit, empty kernel cache", imports + seconds(fit), note=note)


def gpu() -> Iterator[Row]:
    with session(1, "nccl") as comms:
        yield from beside_pytorch(comms, LENGTH)
        yield from fixed_cost(comms)
    yield from first_fits()
