"""How a backend computes a reduction: natively, in a wire format, or by exchanging the data.

``choose_reduction`` picks the strategy for an operation and a dtype, or refuses them. Each strategy
builds the schedules of allreduce, reduce and reduce_scatter.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from ccl_session.backends.protocol import Array, Group, Kernel, Rounds, messages_of
from ccl_session.backends.work import CallHeader, Schedule
from ccl_session.collectives.buffers import flat_bytes
from ccl_session.collectives.dtypes import BYTE, DType, family, float_limits
from ccl_session.collectives.ops import BITWISE, LOGICAL, ParsedOp
from ccl_session.collectives.wire_formats import WireFormat, find_wire_format
from ccl_session.errors import UnsupportedOpError

#: Data is converted in pieces of this size, which limits the temporary memory.
_HOST_PIECE_BYTES = 1 << 21
_DEVICE_PIECE_BYTES = 1 << 26


class Capabilities(Protocol):
    """The part of a ``Fabric`` that the choice of a strategy depends on."""

    xp: ModuleType

    def kernel(self, op: str, dtype: DType, size: int, factor: Array) -> Kernel | None: ...


class NativeReduction:
    """The backend's own reduction."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def allreduce(self, group: Group, nbytes: int) -> Schedule:
        return group.allreduce(nbytes, self.kernel)

    def reduce(self, group: Group, nbytes: int, root: int) -> Schedule:
        return group.reduce(nbytes, self.kernel, root)

    def reduce_scatter(self, group: Group, counts: Sequence[int]) -> Schedule:
        return group.reduce_scatter(counts, self.kernel)


class ConvertedReduction:
    """Encodes the data in a wire format, reduces that with ``inner``, and decodes the result."""

    def __init__(self, xp: ModuleType, wire_format: WireFormat, inner: ReductionStrategy) -> None:
        self._xp, self._wire_format, self._inner = xp, wire_format, inner

    def allreduce(self, group: Group, nbytes: int) -> Schedule:
        return self._in_pieces(group, nbytes, lambda size: self._inner.allreduce(group, size))

    def reduce(self, group: Group, nbytes: int, root: int) -> Schedule:
        return self._in_pieces(group, nbytes, lambda size: self._inner.reduce(group, size, root))

    def reduce_scatter(self, group: Group, counts: Sequence[int]) -> Schedule:
        grown = [count * self._wire_format.growth for count in counts]
        return on_bytes(group, partial(self._through, self._inner.reduce_scatter(group, grown)))

    def _in_pieces(self, group: Group, nbytes: int, plan: Callable[[int], Schedule]) -> Schedule:
        step = _HOST_PIECE_BYTES if self._xp is np else _DEVICE_PIECE_BYTES
        sizes = {min(step, nbytes), nbytes % step} - {0}
        schedules = {size: plan(size * self._wire_format.growth) for size in sizes}

        def rounds(call: CallHeader, src: Array, dst: Array) -> None:
            for start in range(0, nbytes, step):
                piece = src[start : start + step]
                result = None if dst is None else dst[start : start + step]
                self._through(schedules[len(piece)], call, piece, result)

        return on_bytes(group, rounds)

    def _through(self, inner: Schedule, call: CallHeader, src: Array, dst: Array) -> None:
        wire_format = self._wire_format
        total = None if dst is None else self._xp.empty(len(dst) * wire_format.growth, BYTE)
        inner.run(call, wire_format.encode(src), total)
        if dst is not None and len(dst):
            dst[:] = wire_format.decode(total)


class ExchangeReduction:
    """Sends each rank everyone's values for its share of the elements, to combine locally.

    This is what ``emulate=True`` allows.
    """

    def __init__(self, xp: ModuleType, combine: Callable[[Array, Array], Array], dtype: DType):
        self._xp, self._combine, self._dtype = xp, combine, dtype

    def allreduce(self, group: Group, nbytes: int) -> Schedule:
        itemsize, size = self._dtype.itemsize, group.size
        share, extra = divmod(nbytes // itemsize, size)
        counts = [(share + (rank < extra)) * itemsize for rank in range(size)]
        reduce_scatter, allgather = self.reduce_scatter(group, counts), group.allgather(counts)

        def rounds(call: CallHeader, src: Array, dst: Array) -> None:
            mine = self._xp.empty(counts[group.rank], BYTE)
            reduce_scatter.run(call, src, mine)
            allgather.run(call, mine, self._xp.empty_like(src) if dst is None else dst)

        return group.composite(rounds)

    def reduce(self, group: Group, nbytes: int, root: int) -> Schedule:
        return self.allreduce(group, nbytes)

    def reduce_scatter(self, group: Group, counts: Sequence[int]) -> Schedule:
        share = counts[group.rank]
        exchange = group.exchange(messages_of(counts), messages_of([share] * group.size))

        def rounds(call: CallHeader, src: Array, dst: Array) -> None:
            terms = self._xp.empty((group.size, share), BYTE)
            exchange.run(call, src, terms)
            if share:
                dst[:] = reduce(self._combine, terms.view(self._dtype)).view(BYTE)

        return on_bytes(group, rounds)


def on_bytes(group: Group, rounds: Rounds) -> Schedule:
    """Return a composite schedule whose rounds see ``src`` and ``dst`` as flat bytes."""
    return group.composite(
        lambda call, src, dst: rounds(
            call, flat_bytes(src), None if dst is None else flat_bytes(dst)
        )
    )


ReductionStrategy = NativeReduction | ConvertedReduction | ExchangeReduction


def choose_reduction(
    backend: Capabilities, name: str, op: ParsedOp, dtype: DType, size: int, emulate: bool
) -> ReductionStrategy:
    """Return the strategy for this operation and dtype. ``name`` names the backend in errors."""
    require_defined(op, dtype)
    factor = None if op.factor is None else _round_factor(op.factor, dtype)
    if reduction := _native_or_converted(backend, op.name, dtype, size, factor):
        return reduction
    xp = backend.xp
    if op.name in BITWISE:
        exchanged = ExchangeReduction(xp, getattr(xp, f"bitwise_{op.name[1:]}"), BYTE)
    elif op.name == "prod" and dtype.kind == "c" and dtype.itemsize <= 16:
        exchanged = ExchangeReduction(xp, xp.multiply, dtype)
    else:
        raise UnsupportedOpError(
            f"{op.name} of {dtype.name} is refused: {name} has no arithmetic of that precision"
        )
    if not emulate:
        raise UnsupportedOpError(
            f"{name} has no {op.name} of {dtype.name}. Pass emulate=True to compute it from "
            "an exchange of the data."
        )
    return exchanged


def _native_or_converted(
    backend: Capabilities, op: str, dtype: DType, size: int, factor: Array
) -> ReductionStrategy | None:
    if (kernel := backend.kernel(op, dtype, size, factor)) is not None:
        return NativeReduction(kernel)
    wire_format = find_wire_format(backend.xp, op, dtype, size, factor)
    if wire_format is None:
        return None
    if wire_format.op != "premul_sum":
        factor = None
    inner = _native_or_converted(backend, wire_format.op, wire_format.dtype, size, factor)
    if wire_format.keeps_bytes:
        return inner
    return inner and ConvertedReduction(backend.xp, wire_format, inner)


def require_defined(op: ParsedOp, dtype: DType) -> None:
    if reason := _undefined(op, family(dtype)):
        raise UnsupportedOpError(f"{op.name} of {dtype.name} is refused: {reason}")


def _undefined(op: ParsedOp, kind: str) -> str | None:
    """Return why the operation is undefined for this family of types, or None."""
    if kind == "other":
        return "it is not a number type. It can be moved, but not reduced"
    if op.name in BITWISE and kind not in ("integer", "bool"):
        return "bitwise operations are for integers and bool"
    if op.name in LOGICAL and kind not in ("integer", "bool"):
        return "logical operations are for integers and bool. Pass x != 0"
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
