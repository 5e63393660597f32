"""Every ``.cu`` file compiles with NVRTC, the compiler that CuPy uses. That needs no GPU."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest

from ccl_session.graph._kernels.cuda import launch as graph
from ccl_session.ml._cuda import launch as ml

#: The folder into which ``make test-cuda`` installs NVRTC.
INSTALLED = os.environ.get("CCL_SESSION_TEST_NVRTC")
pytestmark = pytest.mark.skipif(not INSTALLED, reason="run `make test-cuda`")

#: Turing, the oldest that CUDA 13 supports, and Hopper.
ARCHITECTURES = "sm_75", "sm_90"


@pytest.fixture(scope="module")
def errors_of():
    folder = Path(INSTALLED, "nvidia/cuda_nvrtc/lib")
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so.*")))
    nvrtc = ctypes.CDLL(next(folder.glob("libnvrtc.so.*")))

    def compile_for(architecture, code, macros):
        options = [f"-arch={architecture}", *(f"-D{name}={v}" for name, v in macros)]
        options = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), code.encode(), None, 0, None, None)
        status = nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        return f"{architecture}, status {status}: {log.value.decode()}" if status else ""

    return lambda code, macros: "".join(compile_for(each, code, macros) for each in ARCHITECTURES)


def files_beside(launch):
    files = {path.name for path in Path(launch.__file__).parent.glob("*.cu")}
    return sorted(files - {"common.cu"}.union(*ml.NEEDS.values()))


@pytest.mark.parametrize("file", files_beside(graph))
def test_graph_kernels(errors_of, file):
    source = graph.source(file)
    assert errors_of(source.code(), source.macros) == ""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("file", files_beside(ml))
def test_estimators_kernels(errors_of, file, dtype):
    source = ml.source(np.dtype(dtype), file)
    assert errors_of(source.code(), source.macros) == ""


def test_an_error_is_noticed(errors_of):
    assert '"missing" is undefined' in errors_of("__global__ void f() { missing(); }", ())
