"""Which reductions the library does correctly by itself, and their codes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ccl_session.backends.ccl.vendors import Fp8Support
from ccl_session.backends.protocol import Array

BYTE = 1
FLOAT32 = 7
FIRST_FP8 = 10
_TYPES = {
    "int8": 0,
    "uint8": BYTE,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": FLOAT32,
    "float64": 8,
    "bfloat16": 9,
}
#: A pre-multiplied sum gets its code when it is created on a communicator.
OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4, "premul_sum": -1}


class CclKernel(NamedTuple):
    type_code: int
    op_code: int
    itemsize: int
    #: The factor of a pre-multiplied sum, in the elements' own encoding.
    scalar: bytes | None = None


def ccl_kernel(
    op: str, dtype: np.dtype[Any], size: int, factor: Array, fp8: Fp8Support
) -> CclKernel | None:
    if op not in OPS:
        return None
    if dtype.name in _TYPES:
        if op == "avg" and dtype.kind in "iu":
            return None  # The library's sum wraps before it divides.
        code = _TYPES[dtype.name]
    elif fp8.family is not None and dtype.name in fp8.family.value:
        # For avg the library rounds 1/n to fp8, and RCCL even to the wrong family. For a single
        # rank it has no fp8 kernels at all.
        if op == "avg" or op in fp8.faulty_ops or size == 1:
            return None
        if op in ("min", "max") and dtype.name == "float8_e5m2":
            return None  # The library turns an infinity into the largest finite value.
        code = FIRST_FP8 + fp8.family.value.index(dtype.name)
    else:
        return None
    scalar = None if factor is None else np.asarray(factor, dtype).tobytes()
    return CclKernel(code, OPS[op], dtype.itemsize, scalar)
