"""What the launchers of this folder's ``.cu`` files share."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ccl_session._common import cuda

C_TYPES: dict[Any, str] = {np.dtype("float32"): "float", np.dtype("float64"): "double"}
#: The files that come before others, besides ``common.cu``.
NEEDS = {
    "close_pairs.cu": ("ptx.cu", "tiles.cu"),
    "gram.cu": ("ptx.cu",),
    "nearest_point.cu": ("ptx.cu", "tiles.cu"),
}
# Offsets inside a tile of rows have 32 bits.
MAX_WIDTH = 2**24 - 1


def supports(xp: Any, data: Any) -> bool:
    """Return whether the kernels can read this matrix."""
    return bool(
        cuda.kernels_available(xp)
        and isinstance(data, xp.ndarray)
        and data.dtype in C_TYPES
        and data.size > 0
        and data.shape[1] <= MAX_WIDTH
        and data.flags.c_contiguous
    )


def compile_together(*sources: tuple[Any, str]) -> None:
    """Compile a fit's files side by side, given their types, instead of each at its first use."""
    cuda.compile_together(*dict.fromkeys(source(np.dtype(dtype), file) for dtype, file in sources))


@functools.cache
def source(dtype: np.dtype[Any], file: str) -> cuda.Source:
    """Return a file's kernels for rows of this type. Each type is compiled separately."""
    macros = ("REAL", C_TYPES[dtype]), ("REAL_BITS", 8 * dtype.itemsize)
    return cuda.Source(__package__, ("common.cu", *NEEDS.get(file, ()), file), macros)
