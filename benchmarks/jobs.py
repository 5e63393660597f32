"""What a job costs beside plain Dask, and how that grows with the workers."""

from __future__ import annotations

import time
from collections.abc import Iterator

from distributed import Client

from benchmarks.harness import Row, local_cluster, medians, per_call, seconds
from ccl_session import Comms, Handle

JOBS = 20


def rank_of(handle: Handle) -> int:
    return handle.rank


def total(handle: Handle) -> int:
    return handle.world.allreduce(1)


def _cpu_seconds() -> float:
    return time.thread_time()


def _empty_jobs() -> Iterator[Row]:
    with (
        local_cluster(4) as cluster,
        Client(cluster) as client,
        Comms(client, backend="tcp") as comms,
    ):
        workers = comms.worker_addresses

        def pinned() -> list[int]:
            futures = [
                client.submit(int, rank, workers=[w], pure=False) for rank, w in enumerate(workers)
            ]
            return client.gather(futures)

        ways = {
            "run": lambda: comms.run(rank_of),
            "submit": lambda: client.gather(comms.submit(rank_of)),
            "pinned": pinned,
        }
        assert all(way() == [0, 1, 2, 3] for way in ways.values())
        times = medians({name: per_call(way, 30) for name, way in ways.items()}, rounds=11)
    for door, goal in (("run", 5), ("submit", 0.8)):
        work = f"`{door}` of an empty job, 4 workers"
        yield Row(work, times[door], "pinned `submit` + `gather`", times["pinned"], goal)


def _growth() -> Iterator[Row]:
    with local_cluster(2) as cluster, Client(cluster) as client:
        for size in (2, 4, 8, 16):
            cluster.scale(size)  # Idle workers would take their share of the cores.
            comms = Comms(client, backend="tcp", n_workers=size)

            def init(comms: Comms = comms) -> float:
                comms.destroy()
                return seconds(comms.init)

            yield Row(f"`init`, tcp, {size} workers", medians({"init": init})["init"])
            assert comms.run(total) == [size] * size
            job = per_call(lambda comms=comms: comms.run(total), JOBS)
            elapsed, before = medians({"job": job})["job"], client.run_on_scheduler(_cpu_seconds)
            job()
            busy = (client.run_on_scheduler(_cpu_seconds) - before) / JOBS
            note = f"the scheduler's thread computes for {1000 * busy:.1f} ms"
            yield Row(f"`run` of one allreduce, {size} workers", elapsed, note=note)
            comms.destroy()


def cpu() -> Iterator[Row]:
    yield from _empty_jobs()
    yield from _growth()
