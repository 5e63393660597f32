"""Host collectives on one machine, beside mpi4py on MPICH."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil
from distributed import Client

from benchmarks.calls import KIB, MIB, label, time_ours
from benchmarks.harness import Row, local_cluster, medians
from benchmarks.mpi import mpi_ranks
from ccl_session import Comms, Handle

#: By size, for 2 ranks. For more it is 1.25 throughout.
ALLREDUCE_GOALS = {8: 1.5, KIB: 1.5, 64 * KIB: 1.25, MIB: 1.25, 64 * MIB: 2}
OTHER_CALLS = [
    *(
        (name, nbytes)
        for name in ("broadcast", "allgather", "reduce_scatter", "alltoall", "ping-pong")
        for nbytes in (8, MIB, 64 * MIB)
    ),
    ("barrier", 0),
]


def slowest(comms: Comms, name: str, nbytes: int) -> float:
    return max(comms.run(time_ours, name, nbytes))


def _beside_mpich(size: int) -> Iterator[Row]:
    goals = {("allreduce", n): goal if size == 2 else 1.25 for n, goal in ALLREDUCE_GOALS.items()}
    goals |= dict.fromkeys(OTHER_CALLS, 1)
    with (
        local_cluster(size) as cluster,
        Client(cluster) as client,
        Comms(client) as comms,
        mpi_ranks([[]] * size) as mpich,
    ):
        for call, goal in goals.items():
            times = medians(
                {"ours": partial(slowest, comms, *call), "MPICH": partial(mpich, *call)}
            )
            work = f"{call[0]}, {size} ranks" + (f", {label(call[1])}" if call[1] else "")
            yield Row(work, times["ours"], "MPICH", times["MPICH"], goal)


def _extra_memory(handle: Handle) -> tuple[float, int]:
    x, process, done = np.ones(2**28, np.float32), psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def sample() -> None:
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=sample).start()
    start = time.perf_counter()
    handle.world.allreduce(x, out=x)
    seconds = time.perf_counter() - start
    done.set()
    assert x.min() == x.max() == handle.size
    return seconds, max(seen) - seen[0]


def _cpu_while_waiting(handle: Handle) -> float:
    time.sleep(2 * (handle.rank == 3))
    start = time.process_time()
    handle.world.barrier()
    return (time.process_time() - start) / 2


def cpu() -> Iterator[Row]:
    warnings.filterwarnings("ignore", "backend='auto' leaves GPUs unused")
    cores = len(os.sched_getaffinity(0))
    yield from _beside_mpich(2)
    if cores >= 8:
        yield from _beside_mpich(8)
    with local_cluster(4) as cluster, Client(cluster) as client:
        with Comms(client, n_workers=2) as comms:
            seconds, extra = map(max, zip(*comms.run(_extra_memory), strict=True))
            note = f"{extra / MIB:.1f} MiB more memory (goal: 64)"
            yield Row("allreduce in place, 2 ranks, 1 GiB", seconds, note=note)
        with Comms(client) as comms:
            seconds = medians({"ours": partial(slowest, comms, "allreduce", 8)})["ours"]
            note = f"a 2 s wait keeps the worker {comms.run(_cpu_while_waiting)[0]:.0%} busy"
            yield Row(f"allreduce, 4 ranks on {cores} cores, 8 B", seconds, note=note)
