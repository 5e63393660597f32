"""Times one collective on one rank, in the same way for this library and for mpi4py."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import lru_cache, partial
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


@lru_cache(2)
def _buffers(name: str, nbytes: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """``nbytes`` is the larger of the two."""
    count = max(nbytes // 4 // size, 1)
    is_cut = name in ("allgather", "reduce_scatter", "alltoall")
    whole, share = count * size if is_cut else nbytes // 4, count
    if name in ("allreduce", "broadcast", "barrier"):
        return (np.empty(whole, np.float32),) * 2
    lengths = share if name == "allgather" else whole, share if name == "reduce_scatter" else whole
    return np.empty(lengths[0], np.float32), np.empty(lengths[1], np.float32)


def _measure(
    name: str, nbytes: int, rank: int, size: int, bind: Callable[..., Call], barrier: Call
) -> float:
    """Checks one result, and then times on zeros."""
    x, out = _buffers(name, nbytes, size)
    call = bind(x, out)
    out[:] = -1
    x[:] = name != "broadcast" or rank == 0
    call()
    assert (out == (size if "reduce" in name else 1)).all()
    x[:] = 0
    calls = max(2, min(2000, 64 * MIB // max(nbytes, 1)))
    barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls
