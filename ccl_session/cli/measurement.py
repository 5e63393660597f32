"""One rank's timing and verification of one collective at one size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from ccl_session import Communicator, Handle

#: Inputs repeat with this period, a prime, so that a misplaced block is not right by chance.
_PERIOD = 1021
#: Each operation's function, and its identity for the inputs used here.
OPERATIONS: dict[str, tuple[np.ufunc, int]] = {
    "sum": (np.add, 0),
    "prod": (np.multiply, 1),
    "min": (np.minimum, 8),
    "max": (np.maximum, 0),
}


@dataclass(frozen=True)
class CollectiveInfo:
    #: Bus bandwidth over algorithm bandwidth, for so many ranks, as nccl-tests defines it.
    bus_factor: Callable[[int], float]
    #: Whether the input, and the output, is one rank's chunk of the full size.
    sends_chunk: bool = False
    receives_chunk: bool = False
    divides: bool = False
    reduces: bool = False
    rooted: bool = False
    in_place: bool = False


def _remote_fraction(ranks: int) -> float:
    return (ranks - 1) / ranks


COLLECTIVES = {
    "allreduce": CollectiveInfo(
        lambda ranks: 2 * _remote_fraction(ranks), reduces=True, in_place=True
    ),
    "reduce": CollectiveInfo(lambda _: 1, reduces=True, rooted=True, in_place=True),
    "broadcast": CollectiveInfo(lambda _: 1, rooted=True, in_place=True),
    "allgather": CollectiveInfo(_remote_fraction, divides=True, sends_chunk=True),
    "gather": CollectiveInfo(_remote_fraction, divides=True, sends_chunk=True, rooted=True),
    "reduce_scatter": CollectiveInfo(
        _remote_fraction, divides=True, receives_chunk=True, reduces=True
    ),
    "scatter": CollectiveInfo(_remote_fraction, divides=True, receives_chunk=True, rooted=True),
    "alltoall": CollectiveInfo(_remote_fraction, divides=True),
    "sendrecv": CollectiveInfo(lambda _: 1),
}


@dataclass(frozen=True)
class BenchCase:
    """One collective at one size. A rooted collective has rank 0 as its root."""

    collective: str
    communicator: str
    dtype: np.dtype[Any]
    op: str
    #: Elements in the larger of input and output. Whole chunks, if the collective divides.
    elements: int
    warmups: int
    iterations: int


def measure(handle: Handle, case: BenchCase, in_place: bool) -> tuple[float, int]:
    """Return the mean seconds for a call, and the number of wrong elements in one result."""
    xp, comm = handle.xp, getattr(handle, case.communicator)
    kind, chunk = COLLECTIVES[case.collective], case.elements // comm.size
    # CuPy has no arrays of fp8, so such types travel as unsigned integers.
    bits = np.dtype(f"u{case.dtype.itemsize}")
    array_dtype = case.dtype if xp is np or case.dtype.type.__module__ == "numpy" else bits
    patterns = _patterns(case, comm.size)

    def tile(pattern: Any, start: int, length: int) -> Any:
        period = xp.asarray(np.roll(pattern, -start).astype(case.dtype).view(bits))
        return xp.tile(period, -(-length // _PERIOD))[:length]

    x = tile(patterns[comm.rank], 0, chunk if kind.sends_chunk else case.elements).view(array_dtype)
    blank = xp.full(chunk if kind.receives_chunk else case.elements, np.iinfo(bits).max, bits)
    out = x if in_place else blank.view(array_dtype)
    call = _bind(comm, case, x, out, {} if array_dtype == case.dtype else {"dtype": case.dtype})

    call()
    wrong = done = 0
    for pattern, start, length in _expected(case, patterns, comm.rank):
        got = out.view(bits)[done : done + length]
        wrong += int(xp.count_nonzero(got != tile(pattern, start, length)))
        done += length

    # Repeated in-place calls overflow, which does not affect the timing.
    with np.errstate(all="ignore"):
        _repeat(xp, call, case.warmups)
        handle.world.barrier()
        return _repeat(xp, call, case.iterations) / case.iterations, wrong


def _patterns(case: BenchCase, ranks: int) -> Any:
    """Return one period of each rank's input. All partial results are exact, even in fp8."""
    random = np.random.default_rng(0)
    if not COLLECTIVES[case.collective].reduces:
        return random.integers(0, 9, (ranks, _PERIOD))
    patterns, places = np.full((ranks, _PERIOD), OPERATIONS[case.op][1]), np.arange(_PERIOD)
    # At each position only two ranks have a value that matters, and the pair rotates.
    patterns[places % ranks, places] = random.integers(1, 3, _PERIOD)
    patterns[(places + 1) % ranks, places] = random.integers(1, 5, _PERIOD)
    return patterns


def _expected(case: BenchCase, patterns: Any, rank: int) -> list[tuple[Any, int, int]]:
    """Return the pieces of the right result, each as a pattern, an offset in it and a length."""
    chunk, combined = case.elements // len(patterns), OPERATIONS[case.op][0].reduce(patterns)
    whole = [(combined, 0, case.elements)]
    joined = [(pattern, 0, chunk) for pattern in patterns]
    return {
        "allreduce": whole,
        "reduce": [] if rank else whole,
        "broadcast": [(patterns[0], 0, case.elements)],
        "allgather": joined,
        "gather": [] if rank else joined,
        "reduce_scatter": [(combined, rank * chunk, chunk)],
        "scatter": [(patterns[0], rank * chunk, chunk)],
        "alltoall": [(pattern, rank * chunk, chunk) for pattern in patterns],
        "sendrecv": [(patterns[rank - 1], 0, case.elements)],
    }[case.collective]


def _bind(
    comm: Communicator, case: BenchCase, x: Any, out: Any, keywords: dict[str, Any]
) -> Callable[[], object]:
    if case.collective == "sendrecv":
        dest, source = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        return lambda: comm.sendrecv(x, dest, out, source, **keywords)
    if COLLECTIVES[case.collective].reduces:
        keywords = keywords | {"op": case.op}
    method = getattr(comm, case.collective)
    return lambda: method(x, out=out, **keywords)


def _repeat(xp: Any, call: Callable[[], object], times: int) -> float:
    finish = (lambda: None) if xp is np else xp.cuda.get_current_stream().synchronize
    finish()
    start = perf_counter()
    for _ in range(times):
        call()
    finish()
    return perf_counter() - start
