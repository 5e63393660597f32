"""Element types, NumPy's own and those of ml_dtypes."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BYTE = np.dtype(np.uint8)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_FP8_NAMES = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
FP8 = tuple(np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in _FP8_NAMES)
_SHORT_NAMES = dict(zip(_FP8_NAMES, FP8, strict=True))

#: Every type that can be reduced with some operation.
NUMBER_TYPES: tuple[DType, ...] = tuple(
    dict.fromkeys([*map(np.dtype, "?bBhHiIqQefdgFDG"), BFLOAT16, *FP8])
)
#: No GPU computes with these.
LONG_DOUBLES = tuple(dtype for dtype in map(np.dtype, "gG") if np.finfo(dtype).bits > 64)


def parse_dtype(dtype: Any) -> DType:
    if isinstance(dtype, str):
        dtype = _SHORT_NAMES.get(dtype, dtype)
    try:
        parsed: DType = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype={dtype!r} is not a type that NumPy or ml_dtypes knows") from None
    return parsed


def family(dtype: DType) -> str:
    """bool, integer, float, complex or other. NumPy's ``kind`` misfiles the types of ml_dtypes."""
    if dtype == BFLOAT16 or dtype in FP8:
        return "float"
    kinds = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex"}
    return kinds.get(dtype.kind, "other") if dtype in NUMBER_TYPES else "other"


def largest(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype).max
