"""Compiles and launches the CUDA kernels that a package keeps in ``.cu`` files."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from ccl_session._common.arrays import ceil_div

MAX_BLOCKS = 1024
#: The threads in each block of ``Source.for_each``.
BLOCK_SIZE = 256


def kernels_available(xp: Any) -> bool:
    """Return whether ``xp`` is CuPy on an NVIDIA GPU.

    The kernels assume warps of 32 threads, so ROCm uses array operations, as NumPy does.
    """
    return xp is not np and not xp.cuda.runtime.is_hip


def device_limits(xp: Any) -> tuple[int, int]:
    """Return the number of multiprocessors, and the most shared memory of a thread block."""
    attributes = xp.cuda.Device().attributes
    return attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"]


@dataclass(frozen=True)
class Source:
    """Some ``.cu`` files of a package, which are compiled as one after ``cuda.cu``."""

    package: str
    files: tuple[str, ...]
    macros: tuple[tuple[str, object], ...]

    def code(self) -> str:
        paths = [(__package__, "cuda.cu"), *((self.package, file) for file in self.files)]
        return "\n".join(resources.files(home).joinpath(file).read_text() for home, file in paths)

    def load(self, name: str) -> Any:
        return _load(self, name)

    def launch(self, name: str, blocks: int, threads: int, *arguments: Any) -> None:
        self.load(name)((max(blocks, 1),), (threads,), tuple(map(as_argument, arguments)))

    def for_each(self, name: str, count: int, *arguments: Any) -> None:
        """Launch a kernel with a thread for each of ``count`` items, or enough to fill the GPU.

        The number of threads is a power of two, so they divide evenly among groups.
        """
        blocks = 1 << max(ceil_div(count, BLOCK_SIZE) - 1, 0).bit_length()
        self.launch(name, min(blocks, MAX_BLOCKS), BLOCK_SIZE, *arguments)


@functools.cache
def compile_together(*sources: Source) -> None:
    """Compile each source in a thread of its own, as the compiler releases the GIL."""
    import cupy

    def compile_on(device: int, source: Source) -> None:
        with cupy.cuda.Device(device):
            _module(source).compile()

    with ThreadPoolExecutor(len(sources), "ccl-session-compile") as threads:
        list(threads.map(functools.partial(compile_on, cupy.cuda.Device().id), sources))


@functools.cache
def _module(source: Source) -> Any:
    import cupy

    options = tuple(f"-D{macro}={value}" for macro, value in source.macros)
    return cupy.RawModule(code=source.code(), options=options)


@functools.cache
def _load(source: Source, name: str) -> Any:
    return _module(source).get_function(name)


def as_argument(value: Any) -> Any:
    """Make integers int64, floats float64, and None a null pointer."""
    if value is None or isinstance(value, int):
        return np.int64(value or 0)
    return np.float64(value) if isinstance(value, float) else value
