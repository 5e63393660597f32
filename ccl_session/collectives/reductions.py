"""Decides how a backend computes an operation on a type, or refuses it, and then computes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from ccl_session.backends.protocol import Array, Group, Kernel, Ticket
from ccl_session.collectives.dtypes import BYTE, DType, family, float_limits
from ccl_session.collectives.ops import BITWISE, Operation
from ccl_session.collectives.recodings import Recoding, find_recoding
from ccl_session.errors import UnsupportedOpError

#: Recoded data goes in pieces, so that it needs little memory beside the buffers.
_HOST_PIECE_BYTES = 1 << 21
_DEVICE_PIECE_BYTES = 1 << 26


class Capabilities(Protocol):
    xp: ModuleType

    def kernel(self, op: str, dtype: DType, size: int, factor: Array) -> Kernel | None: ...


class Native:
    """The backend's own reduction."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def allreduce(self, call: Ticket, group: Group, src: Array, dst: Array) -> None:
        group.allreduce(call, src, dst, self.kernel)

    def reduce(self, call: Ticket, group: Group, src: Array, dst: Array, root: int) -> None:
        group.reduce(call, src, dst, self.kernel, root)

    def reduce_scatter(
        self, call: Ticket, group: Group, src: Array, dst: Array, counts: Sequence[int]
    ) -> None:
        group.reduce_scatter(call, src, dst, self.kernel, counts)


class Recoded:
    """Another reduction, between an encoding and a decoding."""

    def __init__(self, xp: ModuleType, recoding: Recoding, inner: Reduction) -> None:
        self._xp, self._recoding, self._inner = xp, recoding, inner

    def allreduce(self, call: Ticket, group: Group, src: Array, dst: Array) -> None:
        self._in_pieces(src, dst, lambda a, b: self._inner.allreduce(call, group, a, b))

    def reduce(self, call: Ticket, group: Group, src: Array, dst: Array, root: int) -> None:
        self._in_pieces(src, dst, lambda a, b: self._inner.reduce(call, group, a, b, root))

    def reduce_scatter(
        self, call: Ticket, group: Group, src: Array, dst: Array, counts: Sequence[int]
    ) -> None:
        grown = [count * self._recoding.growth for count in counts]
        self._through(src, dst, lambda a, b: self._inner.reduce_scatter(call, group, a, b, grown))

    def _in_pieces(self, src: Array, dst: Array, reduce: Callable[[Array, Array], None]) -> None:
        step = _HOST_PIECE_BYTES if self._xp is np else _DEVICE_PIECE_BYTES
        for start in range(0, len(src), step):
            piece = slice(start, start + step)
            self._through(src[piece], None if dst is None else dst[piece], reduce)

    def _through(self, src: Array, dst: Array, reduce: Callable[[Array, Array], None]) -> None:
        recoding = self._recoding
        total = None if dst is None else self._xp.empty(len(dst) * recoding.growth, BYTE)
        reduce(recoding.encode(src), total)
        if dst is not None and len(dst):
            dst[:] = recoding.decode(total)


class Folded:
    """Each rank is sent everyone's share of the elements, and combines them by itself."""

    def __init__(self, xp: ModuleType, combine: Callable[[Array, Array], Array], dtype: DType):
        self._xp, self._combine, self._dtype = xp, combine, dtype

    def allreduce(self, call: Ticket, group: Group, src: Array, dst: Array) -> None:
        itemsize, size = self._dtype.itemsize, group.size
        share, extra = divmod(len(src) // itemsize, size)
        counts = [(share + (rank < extra)) * itemsize for rank in range(size)]
        mine = self._xp.empty(counts[group.rank], BYTE)
        self.reduce_scatter(call, group, src, mine, counts)
        group.allgather(call, mine, dst, counts)

    def reduce(self, call: Ticket, group: Group, src: Array, dst: Array, root: int) -> None:
        self.allreduce(call, group, src, self._xp.empty_like(src) if dst is None else dst)

    def reduce_scatter(
        self, call: Ticket, group: Group, src: Array, dst: Array, counts: Sequence[int]
    ) -> None:
        ends = list(accumulate(counts, initial=0))
        others = [rank for rank in range(group.size) if rank != group.rank]
        terms = [self._xp.empty(len(dst), BYTE) for _ in others]
        sends = [(rank, call.tag, src[ends[rank] : ends[rank + 1]]) for rank in others]
        receives = [(rank, call.tag, term) for rank, term in zip(others, terms, strict=True)]
        group.exchange(call, sends, receives)
        if len(dst):
            total = src[ends[group.rank] : ends[group.rank + 1]].view(self._dtype)
            for term in terms:
                total = self._combine(total, term.view(self._dtype))
            dst[:] = total.view(BYTE)


Reduction = Native | Recoded | Folded


def plan_reduction(
    backend: Capabilities, name: str, op: Operation, dtype: DType, size: int, emulate: bool
) -> Reduction:
    """``name`` is the backend's, for messages."""
    if reason := _undefined(op, family(dtype)):
        raise UnsupportedOpError(f"{op.name} of {dtype.name} is refused: {reason}")
    factor = None if op.factor is None else _round_factor(op.factor, dtype)
    if reduction := _without_folding(backend, op.name, dtype, size, factor):
        return reduction
    xp = backend.xp
    if op.name in BITWISE:
        folded = Folded(xp, getattr(xp, f"bitwise_{op.name[1:]}"), BYTE)
    elif op.name == "prod" and dtype.kind == "c" and dtype.itemsize <= 16:
        folded = Folded(xp, xp.multiply, dtype)
    else:
        raise UnsupportedOpError(
            f"{op.name} of {dtype.name} is refused: {name} has no arithmetic of that precision"
        )
    if not emulate:
        raise UnsupportedOpError(
            f"{name} has no {op.name} of {dtype.name}. Pass emulate=True to compute it from "
            "an exchange of the data."
        )
    return folded


def _without_folding(
    backend: Capabilities, op: str, dtype: DType, size: int, factor: Array
) -> Reduction | None:
    if (kernel := backend.kernel(op, dtype, size, factor)) is not None:
        return Native(kernel)
    recoding = find_recoding(backend.xp, op, dtype, size, factor)
    if recoding is None:
        return None
    if recoding.op != "premul_sum":
        factor = None
    inner = _without_folding(backend, recoding.op, recoding.dtype, size, factor)
    return inner and Recoded(backend.xp, recoding, inner)


def _undefined(op: Operation, kind: str) -> str | None:
    if kind == "other":
        return "it is not a number type. It can be moved, but not reduced"
    if op.name in BITWISE and kind not in ("integer", "bool"):
        return "bitwise operations are for integers and bool"
    if op.name in ("min", "max") and kind == "complex":
        return "complex numbers have no order"
    if op.name in ("avg", "premul_sum") and kind == "bool":
        return "the result would not be a bool. Convert to a number type first"
    if op.propagates_nan and kind == "float":
        return (
            f"this NumPy function returns NaN if any operand is NaN, while {op.name!r} skips NaN. "
            f"Say {op.name!r} or np.f{op.name}"
        )
    return None


def _round_factor(factor: float, dtype: DType) -> Any:
    rounded: float | None
    if family(dtype) == "integer":
        limits = np.iinfo(dtype)
        fits = limits.min <= factor <= limits.max and factor == int(factor)
        rounded = int(factor) if fits else None
    else:
        real = np.empty(0, dtype).real.dtype if dtype.kind == "c" else dtype
        fits = math.isfinite(factor) and abs(factor) <= float(float_limits(real).max)
        rounded = float(np.array(float(factor)).astype(real)) if fits else None
        fits = fits and (rounded != 0 or factor == 0)
    if not fits:
        raise ValueError(f"premul_sum's factor={factor!r} cannot be held by {dtype.name}")
    return rounded
