"""Compiles and launches the kernels of this folder's ``.cu`` files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, ceil_div, get_array_module

THREADS = 1024
MAX_BLOCKS = 1024
MACROS = {"THREADS": THREADS, "LONGEST_SHARED_LIST": 2048, "LONGEST_SHORT_ROW": 128}


@dataclass(frozen=True)
class Source:
    """A ``.cu`` file. It is compiled by itself, after ``common.cu``, so a first call is quick."""

    file: str

    def load(self, name: str) -> Any:
        return cuda.load_kernel(__package__, ("common.cu", self.file), name, **MACROS)

    def launch(self, name: str, blocks: int, threads: int, *arguments: Any) -> None:
        self.load(name)((max(blocks, 1),), (threads,), tuple(map(as_argument, arguments)))

    def for_each(self, name: str, count: int, *arguments: Any) -> None:
        """Launch a kernel with a thread for each of ``count`` items, or enough to fill the GPU.

        The number of threads is a power of two, so they divide evenly among a frontier's rows.
        """
        blocks = 1 << max(ceil_div(count, 256) - 1, 0).bit_length()
        self.launch(name, min(blocks, MAX_BLOCKS), 256, *arguments)


def device_limits(xp: Any) -> tuple[int, int]:
    """Return the number of multiprocessors, and the most shared memory of a thread block."""
    attributes = xp.cuda.Device().attributes
    return attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"]


def as_argument(value: Any) -> Any:
    """Make integers int64, floats float64, and None a null pointer."""
    if value is None or isinstance(value, int):
        return np.int64(value or 0)
    return np.float64(value) if isinstance(value, float) else value


def contiguous(*arrays: Array) -> list[Array]:
    return [get_array_module(array).ascontiguousarray(array) for array in arrays]
