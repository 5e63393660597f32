"""What the launchers of this folder's ``.cu`` files share."""

from __future__ import annotations

from ccl_session._common.arrays import Array, get_array_module
from ccl_session._common.cuda import Source

THREADS = 1024
MACROS = {"THREADS": THREADS, "LONGEST_SHARED_LIST": 2048, "LONGEST_SHORT_ROW": 128}


def source(file: str) -> Source:
    """Each file is compiled by itself, after ``common.cu``, so a first call is quick."""
    return Source(__package__, ("common.cu", file), tuple(MACROS.items()))


def contiguous(*arrays: Array) -> list[Array]:
    return [get_array_module(array).ascontiguousarray(array) for array in arrays]
