"""Launches the kernels of ``searches.cu``."""

from __future__ import annotations

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels.cuda.launch import contiguous, source

_KERNELS = source("searches.cu")


def search_ranges(values: Array, starts: Array, stops: Array, wanted: Array) -> Array:
    found = get_array_module(values).empty(len(starts), "int64")
    arguments = *contiguous(values, starts, stops, wanted), len(found), found
    _KERNELS.for_each(f"search_ranges_{values.dtype.name}", len(found), *arguments)
    return found
