"""Host collectives beside PyTorch's Gloo, in the same worker processes, and beside MPICH."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from distributed import Client

from benchmarks.harness import Row, local_cluster, medians
from ccl_session import Comms, Handle

KIB, MIB = 2**10, 2**20
SIZES = [8, KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]


def _label(nbytes: int) -> str:
    return next(
        f"{nbytes // n} {unit}" for unit, n in (("MiB", MIB), ("KiB", KIB), ("B", 1)) if nbytes >= n
    )


def _time(call: Callable[[], object], barrier: Callable[[], object], nbytes: int) -> float:
    calls = max(2, min(300, 32 * MIB // nbytes))
    call()
    barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _measure(
    name: str,
    nbytes: int,
    size: int,
    bind: Callable[..., Callable[[], object]],
    barrier: Callable[[], object],
) -> float:
    """``nbytes`` is the larger of the two buffers. Checks one result, then times on zeros."""
    whole, share = (np.zeros(count, np.float32) for count in (nbytes // 4, nbytes // 4 // size))
    x, out = {
        "allreduce": (whole, whole),
        "allgather": (share, whole),
        "reduce_scatter": (whole, share),
        "alltoall": (whole, whole.copy()),
    }[name]
    call = bind(x, out)
    x[:] = 1
    call()
    assert (out == (size if "reduce" in name else 1)).all()
    x[:] = 0
    return _time(call, barrier, nbytes)


def _ours(handle: Handle, name: str, nbytes: int) -> float:
    world = handle.world
    return _measure(
        name,
        nbytes,
        world.size,
        lambda x, out: partial(getattr(world, name), x, out=out),
        world.barrier,
    )


def _gloo(handle: Handle, name: str, nbytes: int) -> float:
    import torch
    import torch.distributed as dist

    def bind(x: np.ndarray, out: np.ndarray) -> Callable[[], object]:
        tensors = torch.from_numpy(out), torch.from_numpy(x)
        if name == "allreduce":
            return partial(dist.all_reduce, tensors[0])
        calls = {
            "allgather": dist.all_gather_into_tensor,
            "reduce_scatter": dist.reduce_scatter_tensor,
            "alltoall": dist.all_to_all_single,
        }
        return partial(calls[name], *tensors)

    return _measure(name, nbytes, handle.size, bind, dist.barrier)


def _start_gloo(handle: Handle, store: str) -> None:
    import warnings

    import torch.distributed as dist

    warnings.simplefilter("ignore", FutureWarning)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=handle.rank, world_size=handle.size)


def _mpich(nbytes: int) -> float:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [shutil.which("mpiexec", path=search) or "mpiexec", "-n", "2", sys.executable]
    output = subprocess.check_output([*command, "-m", __spec__.name, str(nbytes)], text=True)
    return max(map(float, output.split()))


def _mpi_rank(nbytes: int) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    seconds = _measure(
        "allreduce",
        nbytes,
        2,
        lambda x, _: partial(world.Allreduce, MPI.IN_PLACE, x),
        world.Barrier,
    )
    slowest = world.allreduce(seconds, MPI.MAX)
    if world.rank == 0:
        print(slowest)


@contextmanager
def _sessions(size: int) -> Iterator[dict[str, Comms]]:
    with (
        local_cluster(size) as cluster,
        Client(cluster) as client,
        Comms(client, backend="tcp") as tcp,
        Comms(client, backend="ucx") as ucx,
        tempfile.TemporaryDirectory() as folder,
    ):
        tcp.run(_start_gloo, f"{folder}/store")
        yield {"tcp": tcp, "ucx": ucx}


def _compare(
    sessions: dict[str, Comms], name: str, nbytes: int, mpich: bool = False
) -> dict[str, float]:
    def slowest(comms: Comms, job: Callable[..., float]) -> float:
        return max(comms.run(job, name, nbytes))

    contenders = {backend: partial(slowest, comms, _ours) for backend, comms in sessions.items()}
    contenders["Gloo"] = partial(slowest, sessions["tcp"], _gloo)
    if mpich:
        contenders["MPICH"] = partial(_mpich, nbytes)
    return medians(contenders, rounds=5)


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
    with _sessions(2) as sessions:
        for nbytes in SIZES:
            times = _compare(sessions, "allreduce", nbytes, mpich=nbytes == 8 or nbytes >= MIB)
            work = f"allreduce, 2 ranks, {_label(nbytes)}"
            yield Row(f"tcp {work}", times["tcp"], "Gloo", times["Gloo"], 5 if nbytes == 8 else 1)
            if nbytes < MIB:
                yield Row(
                    f"ucx {work}", times["ucx"], "Gloo", times["Gloo"], 8 if nbytes == 8 else None
                )
            if "MPICH" in times:
                yield Row(
                    f"ucx {work}",
                    times["ucx"],
                    "MPICH",
                    times["MPICH"],
                    1 if nbytes >= MIB else None,
                )
        for name in ("allgather", "reduce_scatter", "alltoall"):
            for nbytes in (8, 16 * MIB):
                times = _compare(sessions, name, nbytes)
                for backend in sessions:
                    work = f"{backend} {name}, 2 ranks, {_label(nbytes)}"
                    yield Row(work, times[backend], "Gloo", times["Gloo"])
        for backend, comms in sessions.items():
            seconds, extra = map(max, zip(*comms.run(_extra_memory), strict=True))
            note = f"{extra / MIB:.1f} MiB more memory (goal: 64)"
            yield Row(f"{backend} allreduce in place, 2 ranks, 1 GiB", seconds, note=note)
    with _sessions(4) as sessions:
        times = _compare(sessions, "allreduce", 8)
        for backend, comms in sessions.items():
            note = f"a 2 s wait keeps the worker {comms.run(_cpu_while_waiting)[0]:.0%} busy"
            yield Row(
                f"{backend} allreduce, 4 ranks, 8 B", times[backend], "Gloo", times["Gloo"], 2, note
            )


if __name__ == "__main__":
    _mpi_rank(int(sys.argv[1]))
