"""Launches the kernels of ``products.cu``."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, ceil_div, get_array_module, to_host
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cuda import launch
from ccl_session.graph._kernels.cuda.launch import source

_KERNELS = source("products.cu")
# A row of a product gets another thread for each so many edges: up to a warp, and beyond it.
_EDGES_PER_LANE = 8
_EDGES_PER_THREAD = 64
# The shared memory for the product's vector. What a multiprocessor has besides is its L1 cache.
_MAX_CACHE_BYTES = 160_000


def _plan_product(block: CsrBlock) -> tuple[Array, Array]:
    """Return the thread blocks' tasks and rows. Longer rows get more threads, and start first."""
    widest = launch.THREADS.bit_length() - 1
    lengths = np.diff(to_host(block.indptr))
    narrowing = np.full(block.height, widest, "uint8")
    for shift in range(widest):
        narrowing -= lengths > (_EDGES_PER_LANE if shift < 5 else _EDGES_PER_THREAD) << shift
    rows = np.argsort(narrowing, kind="stable").astype("int32")
    ends = np.searchsorted(narrowing[rows], np.arange(widest + 1, dtype="uint8"), "right").tolist()
    tasks = []
    for shift, start, end in zip(range(widest, -1, -1), [0, *ends], ends, strict=False):
        firsts = np.arange(start, end, launch.THREADS >> shift)
        tasks.append(np.stack(np.broadcast_arrays(firsts, end, shift), axis=1))
    table = np.ascontiguousarray(np.concatenate(tasks), "int32")
    return block.xp.asarray(table), block.xp.asarray(rows)


def product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    if "product" not in block.plans:
        block.plans["product"] = *_plan_product(block), *cuda.device_limits(block.xp)
    tasks, rows, processors, shared_bytes = block.plans["product"]
    weights = None if block.weights is None else block.weights.astype(dtype, copy=False)
    kernel = _KERNELS.load(f"product_{dtype}" if weights is None else f"weighted_product_{dtype}")
    result = block.xp.empty(block.height, dtype)
    room = min(shared_bytes - 1024, _MAX_CACHE_BYTES)  # The kernel has other uses for the rest.
    kernel.max_dynamic_shared_size_bytes = room
    cached = min(room // result.itemsize, block.width)
    arguments = tasks, len(tasks), cached, rows, block.indptr, block.indices, weights
    fixed, blocks = tuple(map(cuda.as_argument, arguments)), min(len(tasks), processors)

    def multiply(x: Array) -> Array:
        kernel(
            (blocks,), (launch.THREADS,), (*fixed, x, result), shared_mem=cached * result.itemsize
        )
        return result

    return multiply


def column_sums(block: CsrBlock) -> Array:
    sums, edges = block.xp.zeros(block.width), len(block.indices)
    _KERNELS.for_each("column_sums", edges, block.indices, block.weights, edges, sums)
    return sums


def reciprocals(values: Array, dtype: str) -> Array:
    result = get_array_module(values).empty(len(values), dtype)
    _KERNELS.for_each(f"reciprocals_{dtype}", len(values), values, len(values), result)
    return result


def pagerank_update(
    alpha: float, restart: Array, fraction: Array, scores: Array, contributions: Array
) -> Callable[[Array, Array], Array]:
    xp = get_array_module(scores)
    kernel, sum_parts = (
        _KERNELS.load(f"pagerank_update_{scores.dtype.name}"),
        _KERNELS.load("sum_parts"),
    )
    blocks = min(ceil_div(len(scores), launch.THREADS), launch.THREADS)
    parts = xp.empty((2, blocks))
    fixed = np.float64(alpha), np.int64(len(scores)), scores, contributions, parts

    def update(received: Array, last_totals: Array) -> Array:
        totals = xp.empty(2)
        kernel((blocks,), (launch.THREADS,), (received, restart, fraction, last_totals, *fixed))
        sum_parts((2,), (launch.THREADS,), (parts, np.int64(blocks), totals))
        return totals

    return update
