"""New processes that start quickly, so that pytest's own never loads a GPU library."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(function, *args).result()


def gpu_libraries_loaded():
    files = {Path(region.path).name for region in psutil.Process().memory_maps()}
    native = {
        name for name in files if name.startswith(("libnccl", "librccl", "libcuda.", "libuc"))
    }
    return native | {"cupy", "ucxx"} & set(sys.modules)
