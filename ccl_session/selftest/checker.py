"""One rank's run of the suite on one communicator: its inputs, comparisons and failures."""

from __future__ import annotations

import hashlib
import itertools
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ccl_session import Communicator, Handle
from ccl_session.collectives.dtypes import LONG_DOUBLES, DType
from ccl_session.selftest.buffer_kinds import BufferKind


class NonBlocking:
    """Wraps a communicator, so that each collective runs in its non-blocking form."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __getattr__(self, name: str) -> Any:
        if name in ("send", "recv", "probe") or not hasattr(self._comm, f"i{name}"):
            return getattr(self._comm, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            return getattr(self._comm, f"i{name}")(*args, **kwargs).wait()

        call.__name__ = f"i{name}"
        return call


class Checker:
    """Makes one rank's test inputs, compares the results, and records the failures."""

    def __init__(
        self,
        handle: Handle,
        comm: Communicator,
        buffer_kind: BufferKind,
        width: int,
        all_roots: bool,
    ) -> None:
        self.handle, self.comm, self.buffer_kind, self.width = handle, comm, buffer_kind, width
        self.on_gpu = handle.xp is not np
        self.verified = self.refused = 0
        self.failures: list[str] = []
        self.digests: dict[str, bytes] = {}
        #: Rows for each rank in the v-collectives. They are uneven, and some are zero.
        self.counts = [(2 * rank + 1) % 3 + rank % 2 * 3 * (rank > 1) for rank in range(comm.size)]
        self._roots = None if all_roots else itertools.cycle(range(comm.size))
        self._scans = itertools.cycle(("scan", "exscan"))

    def roots(self) -> Sequence[int]:
        return range(self.comm.size) if self._roots is None else [next(self._roots)]

    def scans(self) -> Sequence[str]:
        """Return both scans, or one of them in turn if the roots take turns too."""
        return ("scan", "exscan") if self._roots is None else [next(self._scans)]

    def random(self, *case: object) -> np.random.Generator:
        """Return a generator that is equal on all ranks of this communicator, and only on them."""
        return np.random.default_rng(zlib.crc32(repr((self.comm.ranks, case)).encode()))

    def wrap(self, values: Any) -> Any:
        return self.buffer_kind.wrap(self.handle, values)

    def keywords(self, dtype: DType) -> dict[str, Any]:
        return self.buffer_kind.keywords(self.handle, dtype)

    def fail(self, case: str, problem: str) -> None:
        self.failures.append(f"{case} among {self.comm.ranks}, rank {self.handle.rank}: {problem}")

    def check_equal(self, case: str, got: object, expected: object) -> None:
        self.verified += 1
        if got != expected:
            self.fail(case, f"got {got!r}, expected {expected!r}")

    def compare(
        self,
        case: str,
        result: Any,
        like: Any,
        expected: Any,
        tolerance: Any = None,
        shared: bool = False,
    ) -> None:
        """Compare a result bit for bit, or by value within ``tolerance``.

        A ``shared`` result must also have the same bits on all ranks, so its digest is recorded.
        """
        if expected is None or result is None:
            return self.check_equal(case, result is None, expected is None)
        got = self.buffer_kind.unwrap(result, expected.dtype)
        form = type(result), got.dtype, got.shape
        self.check_equal(case, form, (type(like), expected.dtype, expected.shape))
        if form[1:] != (expected.dtype, expected.shape) or not got.size:
            return None
        bits = got.tobytes()
        if bits != expected.tobytes() and (wrong := _wrong(got, expected, tolerance)).any():
            at = tuple(map(int, np.argwhere(wrong)[0]))
            self.fail(case, f"{wrong.sum()} wrong; at {at} got {got[at]}, not {expected[at]}")
        if shared:
            if got.dtype in LONG_DOUBLES:  # They have padding, whose bytes mean nothing.
                bits = repr(got.tolist()).encode()
            self.digests[f"{case} among {self.comm.ranks}"] = hashlib.sha256(bits).digest()
        return None


def _wrong(got: Any, expected: Any, tolerance: Any) -> Any:
    if tolerance is None:
        mine, theirs = (np.frombuffer(a.tobytes(), f"V{a.itemsize}") for a in (got, expected))
        return (mine != theirs).reshape(got.shape)
    mine, theirs = widen(got), widen(expected)
    both_nan = np.isnan(mine) & np.isnan(theirs)
    return ~((mine == theirs) | (abs(mine - theirs) <= tolerance) | both_nan)


def widen(values: Any) -> Any:
    """Convert floats to a type that holds any of them exactly."""
    if values.dtype.kind == "c":
        return values.astype(np.clongdouble)
    return (values if values.itemsize > 2 else values.astype(np.float32)).astype(np.longdouble)


def rank_slice(values: Any, counts: Sequence[int], rank: int) -> Any:
    start = sum(counts[:rank])
    return values[start : start + counts[rank]]
