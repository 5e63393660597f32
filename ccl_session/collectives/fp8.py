"""Conversion between fp8 bytes and float32 by lookup tables, because CuPy has no fp8 arrays."""

from __future__ import annotations

import functools
from types import ModuleType

import numpy as np

from ccl_session.backends.protocol import Array
from ccl_session.collectives.dtypes import BYTE, DType, float_limits


@functools.cache
def _values(dtype: DType) -> Array:
    return np.arange(256, dtype=BYTE).view(dtype).astype(np.float32)


@functools.cache
def _codes(dtype: DType) -> Array:
    """Return the fp8 bytes, indexed by a float32's upper 16 bits and whether a lower one is set."""
    index = np.arange(1 << 17, dtype=np.uint32)
    values = ((index >> 1) << 16 | index & 1).view(np.float32)
    limit = np.float32(float_limits(dtype).max)
    with np.errstate(invalid="ignore"):
        codes = np.clip(values, -limit, limit).astype(dtype)
        if np.isinf(_values(dtype)).any():
            codes[np.isinf(values)] = values[np.isinf(values)]
    return codes.view(BYTE)


def widen(xp: ModuleType, data: Array, dtype: DType) -> Array:
    return xp.asarray(_values(dtype))[data.astype(np.int32)]


def narrow(xp: ModuleType, values: Array, dtype: DType) -> Array:
    """Convert float32 to fp8, rounding to nearest even. Finite values out of range saturate."""
    bits = values.view(np.uint32)
    index = (bits >> 16) << 1 | ((bits & 0xFFFF) != 0).astype(np.uint32)
    return xp.asarray(_codes(dtype))[index.astype(np.int32)]
