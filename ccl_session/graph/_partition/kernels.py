"""Launchers of the CUDA kernels. NumPy and ROCm use equivalent array operations instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, ceil_div, get_array_module
from ccl_session.graph._partition.block import CsrBlock

_THREADS = 1024
_EDGES_PER_THREAD = 32
_MAX_UPDATE_BLOCKS = 1024


def _kernel(name: str) -> Any:
    return cuda.load_kernel(__package__, name, THREADS=_THREADS)


def block_product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    """Plan ``x -> block @ x``. Longer rows get more threads, and are started first."""
    xp = get_array_module(block.indices)
    widest = _THREADS.bit_length() - 1
    shifts = xp.searchsorted(
        xp.asarray(_EDGES_PER_THREAD << np.arange(widest)), block.row_lengths()
    )
    rows = xp.argsort(-shifts).astype("int32")
    ends = xp.searchsorted(-shifts[rows], xp.arange(-widest, 1), side="right").tolist()
    plan = []
    for shift, start, end in zip(range(widest, -1, -1), [0, *ends], ends, strict=False):
        firsts = np.arange(start, end, _THREADS >> shift)
        plan.append(np.stack(np.broadcast_arrays(firsts, end, shift), axis=1))
    tasks = xp.asarray(np.concatenate(plan), "int32", order="C")

    weights = (
        xp.empty(0, dtype) if block.weights is None else block.weights.astype(dtype, copy=False)
    )
    kernel = _kernel(f"product<{cuda.C_TYPES[dtype]}, {int(block.weights is not None)}>")
    result = xp.empty(block.height, dtype)

    def multiply(x: Array) -> Array:
        arguments = tasks, rows, block.indptr, block.indices, weights, x, result
        kernel((len(tasks),), (_THREADS,), arguments)
        return result

    return multiply


def pagerank_update(
    alpha: float, restart: Array, fraction: Array, scores: Array, contributions: Array
) -> Callable[[Array, Array], Array]:
    """Like ``_array_update`` in pagerank.py, but as one kernel."""
    kernel = _kernel(f"pagerank_update<{cuda.C_TYPES[scores.dtype.name]}>")
    blocks = min(ceil_div(len(scores), _THREADS), _MAX_UPDATE_BLOCKS)
    parts = get_array_module(scores).empty((2, blocks))
    fixed = np.float64(alpha), np.int64(len(scores)), scores, contributions, parts

    def update(received: Array, last_totals: Array) -> Array:
        kernel((blocks,), (_THREADS,), (received, restart, fraction, last_totals, *fixed))
        return parts.sum(axis=1)

    return update
