"""Times one collective on one rank, in the same way for this library and for mpi4py."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

KIB, MIB = 2**10, 2**20
Call = Callable[[], object]


def label(nbytes: int) -> str:
    units = ("MiB", MIB), ("KiB", KIB), ("B", 1)
    return next(f"{nbytes // n} {unit}" for unit, n in units if nbytes >= n)


def time_ours(handle: Any, name: str, nbytes: int) -> float:
    world = handle.world

    def bind(x: np.ndarray, out: np.ndarray) -> Call:
        if name == "barrier":
            return world.barrier
        if name == "ping-pong":
            return _ping_pong(world.rank, world.send, world.recv, x, out)
        return partial(getattr(world, name), x, out=out)

    return _measure(name, nbytes, world.rank, world.size, bind, world.barrier)


def time_mpi(name: str, nbytes: int) -> float:
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def bind(x: np.ndarray, out: np.ndarray) -> Call:
        return {
            "allreduce": partial(world.Allreduce, MPI.IN_PLACE, x),
            "broadcast": partial(world.Bcast, x),
            "allgather": partial(world.Allgather, x, out),
            "reduce_scatter": partial(world.Reduce_scatter_block, x, out),
            "alltoall": partial(world.Alltoall, x, out),
            "barrier": world.Barrier,
            "ping-pong": _ping_pong(world.rank, world.Send, world.Recv, x, out),
        }[name]

    return _measure(name, nbytes, world.rank, world.size, bind, world.Barrier)


def _ping_pong(rank: int, send: Any, recv: Any, x: np.ndarray, out: np.ndarray) -> Call:
    """A round trip between neighbours."""
    peer = rank ^ 1
    if rank < peer:
        return lambda: (send(x, peer), recv(out, peer))
    return lambda: (recv(out, peer), send(x, peer))


def _measure(
    name: str, nbytes: int, rank: int, size: int, bind: Callable[..., Call], barrier: Call
) -> float:
    """``nbytes`` is the larger of the two buffers. Checks one result, then times on zeros."""
    count = max(nbytes // 4 // size, 1)
    is_cut = name in ("allgather", "reduce_scatter", "alltoall")
    whole = np.zeros(count * size if is_cut else nbytes // 4, np.float32)
    share = np.zeros(count, np.float32)
    x, out = {
        "allgather": (share, whole),
        "reduce_scatter": (whole, share),
        "alltoall": (whole, whole.copy()),
        "ping-pong": (whole, whole.copy()),
    }.get(name, (whole, whole))
    call = bind(x, out)
    x[:] = name != "broadcast" or rank == 0
    call()
    assert (out == (size if "reduce" in name else 1)).all()
    x[:] = 0
    calls = max(4, min(3000, 128 * MIB // max(nbytes, 1)))
    call()
    barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls
