"""What every benchmark shares: taking turns with a peer, and one form of result."""

from __future__ import annotations

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

from distributed import LocalCluster


@dataclass(frozen=True)
class Row:
    """Median seconds of ours and of a peer. ``goal`` is the least ``peer / ours`` we aim for."""

    work: str
    ours: float
    peer_name: str | None = None
    peer: float | None = None
    goal: float | None = None
    note: str = ""


def local_cluster(n_workers: int) -> LocalCluster:
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )


@contextmanager
def empty_kernel_caches() -> Iterator[None]:
    """Workers that start inside this context find no compiled GPU kernels."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, CUPY_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1"),
    ):
        yield


def per_call(work: Callable[[], object], calls: int) -> Callable[[], float]:
    return lambda: seconds(lambda: [work() for _ in range(calls)]) / calls


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int = 7) -> dict[str, float]:
    """Runs the contenders in turn, so that noise hits all alike. Each returns its own seconds."""
    for measure in contenders.values():
        measure()
    samples = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}
