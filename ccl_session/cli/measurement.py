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
#: Each operation's function, and an operand that changes no result here.
OPERATIONS: dict[str, tuple[np.ufunc, int]] = {
    "sum": (np.add, 0),
    "prod": (np.multiply, 1),
    "min": (np.minimum, 8),
    "max": (np.maximum, 0),
}


@dataclass(frozen=True)
class Collective:
    #: Bus bandwidth over algorithm bandwidth, for so many ranks, as nccl-tests defines it.
    bus_factor: Callable[[int], float]
    #: Whether the input, and the output, is one rank's share of the size.
    sends_share: bool = False
    receives_share: bool = False
    divides: bool = False
    reduces: bool = False
    rooted: bool = False
    in_place: bool = False


def _all_but_mine(ranks: int) -> float:
    return (ranks - 1) / ranks


COLLECTIVES = {
    "allreduce": Collective(lambda ranks: 2 * _all_but_mine(ranks), reduces=True, in_place=True),
    "reduce": Collective(lambda _: 1, reduces=True, rooted=True, in_place=True),
    "broadcast": Collective(lambda _: 1, rooted=True, in_place=True),
    "allgather": Collective(_all_but_mine, divides=True, sends_share=True),
    "gather": Collective(_all_but_mine, divides=True, sends_share=True, rooted=True),
    "reduce_scatter": Collective(_all_but_mine, divides=True, receives_share=True, reduces=True),
    "scatter": Collective(_all_but_mine, divides=True, receives_share=True, rooted=True),
    "alltoall": Collective(_all_but_mine, divides=True),
    "sendrecv": Collective(lambda _: 1),
}


@dataclass(frozen=True)
class Case:
    """The root is rank 0."""

    collective: str
    communicator: str
    dtype: np.dtype[Any]
    op: str
    #: Elements in the larger of input and output. Whole shares, if the collective divides.
    elements: int
    warmups: int
    iterations: int


def measure(handle: Handle, case: Case, in_place: bool) -> tuple[float, int]:
    """The mean seconds of a call, and the wrong elements in the result of one."""
    xp, comm = handle.xp, getattr(handle, case.communicator)
    kind, share = COLLECTIVES[case.collective], case.elements // comm.size
    # CuPy has no arrays of fp8, so such types travel as unsigned integers.
    bits = np.dtype(f"u{case.dtype.itemsize}")
    held = case.dtype if xp is np or case.dtype.type.__module__ == "numpy" else bits
    patterns = _patterns(case, comm.size)

    def stretch(pattern: Any, start: int, length: int) -> Any:
        period = xp.asarray(np.roll(pattern, -start).astype(case.dtype).view(bits))
        return xp.tile(period, -(-length // _PERIOD))[:length]

    x = stretch(patterns[comm.rank], 0, share if kind.sends_share else case.elements).view(held)
    blank = xp.full(share if kind.receives_share else case.elements, np.iinfo(bits).max, bits)
    out = x if in_place else blank.view(held)
    call = _bind(comm, case, x, out, {} if held == case.dtype else {"dtype": case.dtype})

    call()
    wrong = done = 0
    for pattern, start, length in _expected(case, patterns, comm.rank):
        got = out.view(bits)[done : done + length]
        wrong += int(xp.count_nonzero(got != stretch(pattern, start, length)))
        done += length

    # Repeats in place overflow, which is no concern of a timing.
    with np.errstate(all="ignore"):
        _repeat(xp, call, case.warmups)
        handle.world.barrier()
        return _repeat(xp, call, case.iterations) / case.iterations, wrong


def _patterns(case: Case, ranks: int) -> Any:
    """A period of each rank's input. Every partial result is exact in every type, fp8 too."""
    random = np.random.default_rng(0)
    if not COLLECTIVES[case.collective].reduces:
        return random.integers(0, 9, (ranks, _PERIOD))
    patterns, places = np.full((ranks, _PERIOD), OPERATIONS[case.op][1]), np.arange(_PERIOD)
    # Two ranks count at each place, and they take turns.
    patterns[places % ranks, places] = random.integers(1, 3, _PERIOD)
    patterns[(places + 1) % ranks, places] = random.integers(1, 5, _PERIOD)
    return patterns


def _expected(case: Case, patterns: Any, rank: int) -> list[tuple[Any, int, int]]:
    """The result's parts, each as a pattern, where in it the part starts, and its length."""
    share, combined = case.elements // len(patterns), OPERATIONS[case.op][0].reduce(patterns)
    whole = [(combined, 0, case.elements)]
    joined = [(pattern, 0, share) for pattern in patterns]
    return {
        "allreduce": whole,
        "reduce": [] if rank else whole,
        "broadcast": [(patterns[0], 0, case.elements)],
        "allgather": joined,
        "gather": [] if rank else joined,
        "reduce_scatter": [(combined, rank * share, share)],
        "scatter": [(patterns[0], rank * share, share)],
        "alltoall": [(pattern, rank * share, share) for pattern in patterns],
        "sendrecv": [(patterns[rank - 1], 0, case.elements)],
    }[case.collective]


def _bind(
    comm: Communicator, case: Case, x: Any, out: Any, keywords: dict[str, Any]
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
