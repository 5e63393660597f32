"""Compilation of the CUDA kernels that a package keeps in ``.cu`` files."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import numpy as np

C_TYPES = {"float32": "float", "float64": "double"}


def kernels_available(xp: Any) -> bool:
    """Return whether ``xp`` is CuPy on an NVIDIA GPU.

    The kernels assume warps of 32 threads, so ROCm uses array operations, as NumPy does.
    """
    return xp is not np and not xp.cuda.runtime.is_hip


@functools.cache
def load_kernel(package: str, files: tuple[str, ...], name: str, **macros: object) -> Any:
    """Compile the package's ``files`` as one, with ``macros`` defined, and return one kernel.

    ``name`` is an ``extern "C"`` function, or an instance of a template such as ``f<float>``.
    """
    import cupy

    module = cupy.RawModule(
        code="\n".join(resources.files(package).joinpath(file).read_text() for file in files),
        options=tuple(f"-D{macro}={value}" for macro, value in macros.items()),
        name_expressions=[name] if "<" in name else None,
    )
    return module.get_function(name)
