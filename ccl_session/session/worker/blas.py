"""Gives a job as many BLAS and OpenMP threads as its worker has."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from threadpoolctl import ThreadpoolController

_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
#: Dask's nanny starts workers with 1 in all of these.
_AT_START = {os.environ.get(name) for name in _VARIABLES}


@functools.lru_cache(maxsize=1)
def _controller(modules_loaded: int) -> Any:
    """Find the BLAS and OpenMP libraries. That takes milliseconds, so only after an import."""
    return ThreadpoolController()


def limit_threads(threads: int) -> AbstractContextManager[object]:
    if {str(threads)} == _AT_START:
        return nullcontext()
    limiter: AbstractContextManager[object] = _controller(len(sys.modules)).limit(limits=threads)
    return limiter
