"""Every ``.cu`` file compiles with NVRTC, the compiler that CuPy uses. That needs no GPU."""

import ctypes
import os
from pathlib import Path

import pytest

from ccl_session._common.cuda import C_TYPES
from ccl_session.graph._kernels.cuda import launch
from ccl_session.ml._kmeans import kernels

#: The folder into which ``make test-cuda`` installs NVRTC.
INSTALLED = os.environ.get("CCL_SESSION_TEST_NVRTC")
pytestmark = pytest.mark.skipif(not INSTALLED, reason="run `make test-cuda`")

COMMON = Path(launch.__file__).with_name("common.cu")
GRAPH_FILES = sorted(set(COMMON.parent.glob("*.cu")) - {COMMON})
#: Turing, the oldest that CUDA 13 supports, and Hopper.
ARCHITECTURES = "sm_75", "sm_90"


@pytest.fixture(scope="module")
def errors_of():
    folder = Path(INSTALLED, "nvidia/cuda_nvrtc/lib")
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so.*")))
    nvrtc = ctypes.CDLL(next(folder.glob("libnvrtc.so.*")))

    def compile_for(architecture, code, macros):
        options = [f"-arch={architecture}", *(f"-D{name}={v}" for name, v in macros.items())]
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


@pytest.mark.parametrize("file", GRAPH_FILES, ids=lambda file: file.name)
def test_graph_kernels(errors_of, file):
    assert errors_of(f"{COMMON.read_text()}\n{file.read_text()}", launch.MACROS) == ""


@pytest.mark.parametrize("real", C_TYPES.values())
def test_kmeans_kernels(errors_of, real):
    tiles = {name: getattr(kernels, name) for name in ("ROW_TILE", "CENTRE_TILE", "DEPTH_TILE")}
    code = Path(kernels.__file__).with_suffix(".cu").read_text()
    assert errors_of(code, {"REAL": real, **tiles}) == ""


def test_an_error_is_noticed(errors_of):
    assert '"missing" is undefined' in errors_of("__global__ void f() { missing(); }", {})
