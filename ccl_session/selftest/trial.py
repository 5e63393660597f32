"""One rank's run of the suite on one communicator: its inputs, comparisons and findings."""

from __future__ import annotations

import hashlib
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ccl_session import Communicator, Handle
from ccl_session.collectives.dtypes import LONG_DOUBLES, DType
from ccl_session.selftest.carriers import Carrier


class NonBlocking:
    """Makes each collective of a communicator through its non-blocking twin."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __getattr__(self, name: str) -> Any:
        if name in ("send", "recv") or not hasattr(self._comm, f"i{name}"):
            return getattr(self._comm, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            return getattr(self._comm, f"i{name}")(*args, **kwargs).wait()

        call.__name__ = f"i{name}"
        return call


class Trial:
    def __init__(
        self, handle: Handle, comm: Communicator, carrier: Carrier, width: int, all_roots: bool
    ) -> None:
        self.handle, self.comm, self.carrier, self.width = handle, comm, carrier, width
        self.on_gpu = handle.xp is not np
        self.verified = self.refused = 0
        self.failures: list[str] = []
        self.digests: dict[str, bytes] = {}
        #: Uneven parts, of which some are empty.
        self.counts = [(2 * rank + 1) % 3 + rank % 2 * 3 * (rank > 1) for rank in range(comm.size)]
        self._roots = None if all_roots else itertools.cycle(range(comm.size))

    def roots(self) -> Sequence[int]:
        return range(self.comm.size) if self._roots is None else [next(self._roots)]

    def random(self, *case: object) -> np.random.Generator:
        """The same on all ranks of this communicator, and different on its siblings."""
        return np.random.default_rng(zlib.crc32(repr((self.comm.ranks, case)).encode()))

    def wrap(self, values: Any) -> Any:
        return self.carrier.wrap(self.handle, values)

    def keywords(self, dtype: DType) -> dict[str, Any]:
        return self.carrier.keywords(self.handle, dtype)

    def fail(self, case: str, problem: str) -> None:
        self.failures.append(f"{case} among {self.comm.ranks}, rank {self.handle.rank}: {problem}")

    def require(self, case: str, got: object, expected: object) -> None:
        self.verified += 1
        if got != expected:
            self.fail(case, f"got {got!r}, expected {expected!r}")

    def compare(
        self,
        case: str,
        result: Any,
        like: Any,
        expected: Any,
        slack: Any = None,
        shared: bool = False,
    ) -> None:
        """Bit for bit, or with ``slack`` by value. A ``shared`` result is equal on all ranks."""
        if expected is None or result is None:
            return self.require(case, result is None, expected is None)
        got = self.carrier.unwrap(result, expected.dtype)
        form = type(result), got.dtype, got.shape
        self.require(case, form, (type(like), expected.dtype, expected.shape))
        if form[1:] != (expected.dtype, expected.shape) or not got.size:
            return None
        if slack is None:
            mine, theirs = (np.frombuffer(a.tobytes(), f"V{a.itemsize}") for a in (got, expected))
            right = (mine == theirs).reshape(got.shape)
        else:
            mine, theirs = exactly(got), exactly(expected)
            both_nan = np.isnan(mine) & np.isnan(theirs)
            right = (mine == theirs) | (abs(mine - theirs) <= slack) | both_nan
        if not right.all():
            at = tuple(map(int, np.argwhere(~right)[0]))
            self.fail(case, f"{(~right).sum()} wrong; at {at} got {got[at]}, not {expected[at]}")
        if shared:
            # A long double has padding, whose bytes mean nothing.
            bits = repr(got.tolist()).encode() if got.dtype in LONG_DOUBLES else got.tobytes()
            self.digests[f"{case} among {self.comm.ranks}"] = hashlib.sha256(bits).digest()
        return None


def exactly(values: Any) -> Any:
    """In a type that holds any float."""
    if values.dtype.kind == "c":
        return values.astype(np.clongdouble)
    return (values if values.itemsize > 2 else values.astype(np.float32)).astype(np.longdouble)


def part(values: Any, counts: Sequence[int], rank: int) -> Any:
    start = sum(counts[:rank])
    return values[start : start + counts[rank]]
