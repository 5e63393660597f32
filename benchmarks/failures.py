"""How soon a failure reaches the client, and how soon the session works again."""

from __future__ import annotations

import os
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import dask
from distributed import Client

from benchmarks.harness import Row, local_cluster, seconds
from ccl_session import CollectiveMismatchError, Comms, Handle, WorkerLostError

RANKS = 4
ROUNDS = 3


def _job(handle: Handle, fault: str | None = None) -> float:
    x = handle.xp.ones(4)
    if handle.rank == 1 and fault is not None:
        if fault == "raise":
            raise ZeroDivisionError
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        x = x[:2]
    return float(handle.world.allreduce(x)[0])


def _backlog(handle: Handle) -> None:
    x = handle.xp.ones(2, "float32")
    if handle.rank == 1:
        time.sleep(1)  # The others queue as much as they can.
        raise ZeroDivisionError
    for _ in range(3000):
        handle.world.allreduce(x, "max", out=x)


def _until_raised(error: type[Exception], work: Callable[[], object]) -> float:
    start = time.perf_counter()
    try:
        work()
    except error:
        return time.perf_counter() - start
    raise AssertionError(f"no {error.__name__} was raised")


def _rows(backend: str, **options: Any) -> Iterator[Row]:
    samples = defaultdict(list)
    with (
        # Or the cluster gives up a worker that is killed twice in a short time.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1 day"}),
        local_cluster(RANKS) as cluster,
        Client(cluster) as client,
        Comms(client, backend=backend, **options) as comms,
    ):

        def works() -> None:
            assert comms.run(_job) == [RANKS] * RANKS

        def fail(fault: str, error: type[Exception]) -> float:
            return _until_raised(error, lambda: comms.run(_job, fault))

        works()
        for _ in range(ROUNDS):
            goal = 2 if backend == "nccl" else 1
            samples["a rank raises: its error", goal].append(fail("raise", ZeroDivisionError))
            samples["the next job, with its rebuild", None].append(seconds(works))
            if backend == "nccl":
                _until_raised(ZeroDivisionError, lambda: comms.run(_backlog))
                samples["the same, behind 3,000 queued calls", 3].append(seconds(works))
            samples["ranks disagree: the error", None].append(
                fail("differ", CollectiveMismatchError)
            )
            samples["a worker is killed: the error", 2].append(fail("kill", WorkerLostError))
            while len(set(client.nthreads()) - set(comms.worker_addresses)) < 1:
                time.sleep(0.05)
            samples["`recover()` with its replacement", 2].append(seconds(comms.recover))
            works()
    for (work, goal), times in samples.items():
        median = statistics.median(times)
        note = "" if goal is None else f"goal {goal} s: {'met' if median <= goal else '**missed**'}"
        yield Row(f"{backend}, {work}", median, note=note)


def cpu() -> Iterator[Row]:
    yield from _rows("tcp")
    yield from _rows("ucx")


def gpu() -> Iterator[Row]:
    yield from _rows("nccl", share_gpu=True)
