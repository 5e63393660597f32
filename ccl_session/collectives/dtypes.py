"""Element types: NumPy's own, and those of ml_dtypes.

ml_dtypes takes a second to import, so this module refers to its types by name, and imports it only
when one of them is asked for.
"""

from __future__ import annotations

import importlib
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BYTE = np.dtype(np.uint8)
FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_SHORT_NAMES = {name.removeprefix("float8_"): name for name in FP8}
_KINDS = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex"}
_NUMPY_TYPES = tuple(dict.fromkeys(map(np.dtype, "?bBhHiIqQefdgFDG")))

#: The family of every type that can be reduced with some operation, by name.
NUMBER_TYPES = {
    **{dtype.name: _KINDS[dtype.kind] for dtype in _NUMPY_TYPES},
    **dict.fromkeys(("bfloat16", *FP8), "float"),
}
#: The extended-precision types, which no GPU supports.
LONG_DOUBLES = tuple(dtype for dtype in map(np.dtype, "gG") if np.finfo(dtype).bits > 64)


def parse_dtype(dtype: Any) -> DType:
    name = _SHORT_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    parsed: DType
    with suppress(TypeError):
        parsed = np.dtype(name)
        return parsed
    importlib.import_module("ml_dtypes")  # The import registers its type names with NumPy.
    try:
        parsed = np.dtype(name)
    except TypeError:
        raise TypeError(f"dtype={dtype!r} is not a type that NumPy or ml_dtypes knows") from None
    return parsed


def family(dtype: DType) -> str:
    """Return "bool", "integer", "float", "complex" or "other".

    NumPy's ``dtype.kind`` is not used, because it is wrong for the types of ml_dtypes.
    """
    return NUMBER_TYPES.get(dtype.name, "other") if dtype.isnative else "other"


def float_limits(dtype: DType) -> Any:
    library = np if dtype in _NUMPY_TYPES else importlib.import_module("ml_dtypes")
    return library.finfo(dtype)
