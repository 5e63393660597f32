"""Wire formats: exact conversions of a reduction that a backend lacks into one that it may have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from ccl_session.backends.protocol import Array
from ccl_session.collectives import fp8
from ccl_session.collectives.dtypes import BYTE, FP8, DType, family
from ccl_session.collectives.ops import LOGICAL

_INT32, _INT64, _FLOAT32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)


def _same(data: Array) -> Array:
    return data


@dataclass(frozen=True)
class WireFormat:
    """The type and operation in which data is sent and reduced, and the conversions.

    The result is ``decode(reduce(encode(data), op, dtype))``. Both functions take and return bytes,
    and ``encode`` returns ``growth`` times as many as it takes.
    """

    op: str
    dtype: DType
    encode: Callable[[Array], Array] = _same
    decode: Callable[[Array], Array] = _same
    growth: int = 1

    @property
    def keeps_bytes(self) -> bool:
        """Whether the data is only reinterpreted, and needs no conversion."""
        return self.encode is self.decode is _same


def find_wire_format(
    xp: ModuleType, op: str, dtype: DType, size: int, factor: Array
) -> WireFormat | None:
    """Return the wire format for this reduction on ``size`` ranks, or None if there is none."""
    kind = family(dtype)
    if op in LOGICAL:
        return _logical(op, dtype)
    if dtype.name in FP8:
        return _widened_fp8(xp, op, dtype)
    if kind == "bool":
        return WireFormat({"sum": "max", "prod": "min"}.get(op, op), BYTE)
    if kind == "complex":
        return None if op == "prod" else WireFormat(op, np.empty(0, dtype).real.dtype)
    if op == "avg" and kind == "integer":
        return _split_mean(xp, dtype, size) if dtype.itemsize == 8 else _wide_mean(xp, dtype, size)
    if dtype.itemsize == 2:
        return _widened(op, dtype, _INT32 if kind == "integer" else _FLOAT32)
    if xp is not np and dtype.itemsize > 8:
        return None
    if op == "avg":
        return _scaled_mean(dtype, size)
    if op == "premul_sum":
        scalar = dtype.type(factor)
        return WireFormat("sum", dtype, lambda data: (data.view(dtype) * scalar).view(BYTE))
    return None


def elementwise_wire_format(xp: ModuleType, op: str, dtype: DType) -> WireFormat:
    """Return a format whose operation and type the functions of NumPy and CuPy can compute."""
    if op in LOGICAL or dtype.name in (*FP8, "bool"):
        wire_format = find_wire_format(xp, op, dtype, 1, None)
        assert wire_format is not None
        return wire_format
    return _widened_bfloat16(xp, op) if dtype.name == "bfloat16" else WireFormat(op, dtype)


def _logical(op: str, dtype: DType) -> WireFormat:
    """Reduce zeros and ones. A sum keeps its lowest bit even if it wraps around."""
    native = {"land": "min", "lor": "max", "lxor": "sum"}[op]
    if dtype.kind == "b" and op != "lxor":
        return WireFormat(native, BYTE)
    integer = BYTE if dtype.kind == "b" else dtype
    return WireFormat(
        native,
        integer,
        lambda data: (data.view(integer) != 0).astype(integer).view(BYTE),
        lambda data: (data.view(integer) & integer.type(1)).view(BYTE),
    )


def _widened_fp8(xp: ModuleType, op: str, dtype: DType) -> WireFormat:
    return WireFormat(
        op,
        _FLOAT32,
        lambda data: fp8.widen(xp, data, dtype).view(BYTE),
        lambda data: fp8.narrow(xp, data.view(_FLOAT32), dtype),
        growth=4,
    )


def _widened_bfloat16(xp: ModuleType, op: str) -> WireFormat:
    """Convert by shifting bits, because not every CuPy has bfloat16 arrays."""

    def encode(data: Array) -> Array:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(BYTE)

    def decode(data: Array) -> Array:
        bits = data.view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        upper = xp.where(xp.isnan(data.view(_FLOAT32)), np.uint32(0x7FC0), nearest_even)
        return upper.astype(np.uint16).view(BYTE)

    return WireFormat(op, _FLOAT32, encode, decode, growth=2)


def _widened(op: str, dtype: DType, wide: DType) -> WireFormat:
    return WireFormat(
        op,
        wide,
        lambda data: data.view(dtype).astype(wide).view(BYTE),
        lambda data: data.view(wide).astype(dtype).view(BYTE),
        wide.itemsize // dtype.itemsize,
    )


def _scaled_mean(dtype: DType, size: int) -> WireFormat:
    """Scale by a power of two before summing, which is exact and prevents overflow."""
    scale = 0.5 ** (size - 1).bit_length()
    return WireFormat(
        "sum",
        dtype,
        lambda data: (data.view(dtype) * dtype.type(scale)).view(BYTE),
        lambda data: (data.view(dtype) / dtype.type(size * scale)).view(BYTE),
    )


def _wide_mean(xp: ModuleType, dtype: DType, size: int) -> WireFormat:
    """Sum integers as int64, and divide the total, rounding toward zero."""

    def decode(data: Array) -> Array:
        total = data.view(_INT64)
        return (xp.sign(total) * (abs(total) // size)).astype(dtype).view(BYTE)

    widened = _widened("sum", dtype, _INT64)
    return WireFormat("sum", _INT64, widened.encode, decode, widened.growth)


def _split_mean(xp: ModuleType, dtype: DType, size: int) -> WireFormat:
    """Sum the quotients and the remainders by ``size`` separately, as no wider type exists."""
    divisor = dtype.type(size)

    def encode(data: Array) -> Array:
        values = data.view(dtype)
        quotients = values // divisor
        return xp.stack([quotients, values - quotients * divisor], axis=1).reshape(-1).view(BYTE)

    def decode(data: Array) -> Array:
        sums = data.view(dtype)
        quotients, remainders = sums[0::2], sums[1::2]
        floor = quotients + remainders // divisor
        if dtype.kind == "i":
            floor += ((floor < 0) & (remainders % divisor != 0)).astype(dtype)
        return floor.view(BYTE)

    return WireFormat("sum", dtype, encode, decode, growth=2)
