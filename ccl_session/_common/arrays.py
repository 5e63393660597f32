"""Helpers for code that runs on both NumPy and CuPy arrays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ccl_session._common.allocator import CachingAllocator

Array: TypeAlias = Any
"""A NumPy or CuPy array."""


def get_array_module(array: Array) -> Any:
    """Return ``numpy`` or ``cupy``. CuPy is imported only if the array is not NumPy's."""
    if isinstance(array, np.ndarray):
        return np
    import cupy

    return cupy


def to_host(array: Array) -> Array:
    """Return the array in host memory, without a copy if it is there already."""
    return array if isinstance(array, np.ndarray | np.generic) else array.get()


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Decorate a job with ``CachingAllocator``, which speeds up its temporary arrays."""
    with CachingAllocator():
        yield
