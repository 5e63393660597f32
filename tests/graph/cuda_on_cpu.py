"""Runs the CUDA kernels and their launchers on NumPy arrays, with ``cuda_on_cpu.h``.

That checks their logic without a GPU. It says nothing of their speed, or of a GPU's memory model.
"""

import ctypes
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

from ccl_session.graph._kernels.cuda import frontiers, launch, products

FOLDER = Path(launch.__file__).parent
#: Lower than the real limits, so that small graphs take every branch.
MACROS = {"THREADS": 64, "LONGEST_SHARED_LIST": 16, "LONGEST_SHORT_ROW": 4}
_COMPILING = threading.Lock()


@functools.cache
def _library(file):
    options = [f"-D{name}={value}" for name, value in MACROS.items()]
    source = "".join(f'#include "{FOLDER / name}"\n' for name in ("common.cu", file))
    expanded = subprocess.check_output(
        ["g++", "-E", "-xc++", *options, "-"], input=source, text=True
    )
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", expanded)
    header = Path(__file__).with_suffix(".h")
    code = f'#include "{header}"\n{source}' + "\n".join(f"EXPORT({n})" for n in names)
    flags = "-std=c++20 -O1 -U_FORTIFY_SOURCE -fno-strict-aliasing -ffp-contract=off -shared -fPIC"
    flags += " -Wl,-Bsymbolic"  # Or a kernel named compress would be zlib's function.
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernels.so"
        command = ["g++", *flags.split(), *options, "-xc++", "-", "-o", path]
        subprocess.run(command, input=code, text=True, check=True)
        return ctypes.PyDLL(path)  # It keeps the GIL, so one rank's kernel runs at a time.


def _launch(file, name, grid, block, arguments, shared_mem=0):
    assert shared_mem <= 2048
    cells = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            assert argument.flags.c_contiguous
            argument = np.int64(argument.ctypes.data if argument.size else 0)
        assert isinstance(argument, np.int64 | np.float64)
        cells.append(np.array(argument))
    addresses = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
    with _COMPILING:
        kernel = getattr(_library(file), f"launch_{name}")
    kernel.restype = ctypes.c_bool
    assert min(grid) > 0
    assert kernel(*grid, *block, addresses, len(cells)), f"{name} takes other arguments"


@contextmanager
def emulated():
    """Inside it, the ``cuda`` module works on NumPy arrays."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("running CUDA kernels on a CPU needs Linux and g++")
    with (
        mock.patch.object(
            launch.Source, "load", lambda self, name: functools.partial(_launch, self.file, name)
        ),
        mock.patch.multiple(
            launch,
            MACROS=MACROS,
            THREADS=MACROS["THREADS"],
            MAX_BLOCKS=2,
            device_limits=lambda xp: (3, 1200),
        ),
        mock.patch.multiple(products, _EDGES_PER_LANE=1, _EDGES_PER_THREAD=2),
        mock.patch.multiple(frontiers, _SMALL_FRONTIER_EDGES=256),
    ):
        yield
