"""Runs the CUDA kernels and their launchers on NumPy arrays, with ``cuda_on_cpu.h``.

That checks their logic without a GPU. It says nothing of their speed, or of a GPU's memory model.
"""

import ctypes
import dataclasses
import functools
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ccl_session._common import cuda
from ccl_session.graph._kernels.cuda import frontiers, launch, products

#: Lower than the real limits, so that small graphs take every branch.
MACROS = {"THREADS": 64, "LONGEST_SHARED_LIST": 16, "LONGEST_SHORT_ROW": 4}
#: The dtypes that may be given for a parameter's type. Kernels add to signed counts as unsigned.
_DTYPES = {
    "bool": ["bool"],
    "unsigned char": ["uint8"],
    "int": ["int32"],
    "unsigned": ["uint32"],
    "i64": ["int64"],
    "u64": ["uint64", "int64"],
    "float": ["float32"],
    "double": ["float64"],
}
_COMPILING = threading.Lock()


@functools.cache
def _compile(kernels, architecture):
    """Returns the library, and the declarations of each kernel's parameters."""
    options = [f"-D{name}={MACROS.get(name, value)}" for name, value in kernels.macros]
    options.append(f"-D__CUDA_ARCH__={architecture}")
    # The header has the functions of ptx.cu.
    files = tuple(file for file in kernels.files if file != "ptx.cu")
    source = dataclasses.replace(kernels, files=files).code()
    expanded = subprocess.check_output(
        ["g++", "-E", "-P", "-xc++", *options, "-"], input=source, text=True
    )
    found = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(([^)]*)", expanded)
    parameters = {name: listed.split(",") for name, listed in found}
    header = Path(__file__).with_suffix(".h")
    code = f'#include "{header}"\n{source}\n' + "\n".join(f"EXPORT({n})" for n in parameters)
    flags = "-std=c++20 -O1 -U_FORTIFY_SOURCE -fno-strict-aliasing -ffp-contract=off -shared -fPIC"
    flags += " -Wl,-Bsymbolic"  # Or a kernel named compress would be zlib's function.
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernels.so"
        command = ["g++", *flags.split(), *options, "-xc++", "-", "-o", path]
        subprocess.run(command, input=code, text=True, check=True)
        # PyDLL keeps the GIL, so one rank's kernel runs at a time.
        return ctypes.PyDLL(path), parameters


@functools.cache
def _parse(declaration):
    """Returns whether a parameter is a pointer, and the dtypes that it takes."""
    words = [w for w in re.findall(r"\w+", declaration) if w not in ("const", "__restrict__")]
    return "*" in declaration, [np.dtype(name) for name in _DTYPES[" ".join(words[:-1])]]


def _as_cell(argument, declaration, is_strided, array_type):
    """CuPy passes on whatever it is given, so a wrong type would give wrong results on a GPU."""
    is_pointer, dtypes = _parse(declaration)
    if is_pointer and isinstance(argument, np.int64) and argument == 0:
        return np.array(argument)
    assert isinstance(argument, array_type if is_pointer else np.generic), declaration
    assert argument.dtype in dtypes, declaration
    if not is_pointer:
        return np.array(argument)
    assert argument.flags.c_contiguous or is_strided, declaration
    if not argument.size:
        return np.array(0)
    return np.array(argument.ctypes.data if array_type is np.ndarray else argument.data.ptr)


def _launch(array_type, architecture, kernels, name, grid, block, arguments, shared_mem=0):
    assert shared_mem <= 2048
    with _COMPILING:
        library, parameters = _compile(kernels, architecture)
    declared = parameters[name]
    # Only an array that is followed by its stride may have gaps.
    strided = [after.split()[-1] == "stride" for after in declared[1:]] + [False]
    cells = [_as_cell(*each, array_type) for each in zip(arguments, declared, strided, strict=True)]
    addresses = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
    kernel = getattr(library, f"launch_{name}")
    kernel.restype = ctypes.c_bool
    assert min(grid) > 0
    assert kernel(*grid, *block, addresses, len(cells)), f"{name} takes other arguments"


@contextmanager
def emulated(array_type=np.ndarray, architecture=900):
    """Inside it, the kernels work on NumPy's arrays, or on those of ``strict_cupy``."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("running CUDA kernels on a CPU needs Linux and g++")
    with (
        mock.patch.object(
            cuda.Source,
            "load",
            lambda self, name: functools.partial(_launch, array_type, architecture, self, name),
        ),
        mock.patch.multiple(launch, MACROS=MACROS, THREADS=MACROS["THREADS"]),
        mock.patch.object(cuda, "compile_together"),
        mock.patch.multiple(cuda, MAX_BLOCKS=2, device_limits=lambda xp: (3, 1200)),
        mock.patch.multiple(products, _EDGES_PER_LANE=1, _EDGES_PER_THREAD=2),
        mock.patch.multiple(frontiers, _SMALL_FRONTIER_EDGES=256),
    ):
        yield
