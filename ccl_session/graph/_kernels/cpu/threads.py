"""Shares a kernel's rows among the worker's threads."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ccl_session._common.arrays import Array

_Result = TypeVar("_Result")

# Fewer edges than this are not worth waking a thread for.
MIN_EDGES_PER_THREAD = 2**16


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def thread_count(edges: int) -> int:
    """Return how many threads to use. A job has as many BLAS threads as its worker has threads."""
    if edges < 2 * MIN_EDGES_PER_THREAD:
        return 1
    allowed = min((int(library.num_threads) for library in _blas().lib_controllers), default=1)
    return min(allowed, edges // MIN_EDGES_PER_THREAD)


def split_rows(indptr: Array, parts: int) -> list[tuple[int, int]]:
    """Return consecutive ranges of rows, with about equal numbers of edges."""
    cuts = np.searchsorted(indptr, np.arange(1, parts) * indptr[-1] // parts)
    return list(pairwise([0, *cuts.tolist(), len(indptr) - 1]))


def in_threads(work: Callable[[int], _Result], threads: int) -> list[_Result]:
    """Return ``work(0)`` to ``work(threads - 1)``, each computed by a thread of its own."""
    if threads == 1:
        return [work(0)]
    with ThreadPoolExecutor(threads - 1, "ccl-session-graph") as pool:
        others = pool.map(work, range(1, threads))
        return [work(0), *others]
