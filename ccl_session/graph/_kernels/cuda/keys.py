"""Launches the kernels of ``keys.cu``."""

from __future__ import annotations

from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session.graph._kernels.block import CsrBlock, Direction
from ccl_session.graph._kernels.cuda.launch import source

_KERNELS = source("keys.cu")


def block_keys(
    block: CsrBlock, rows: Array, columns: Array, width: int, direction: Direction, loops: bool
) -> tuple[Array, Array | None]:
    xp, edges = block.xp, len(block.indices)
    keys = xp.empty(edges, "int64")
    weights = None if block.weights is None else xp.empty(edges)
    count = None if loops and direction != Direction.IF_DESCENDING else xp.zeros(1, "int64")
    inputs = block.indptr, block.indices, block.weights, block.height, rows, columns, width
    _KERNELS.for_each("block_keys", edges, *inputs, direction, loops, keys, weights, count)
    kept = edges if count is None else int(to_host(count)[0])
    return keys[:kept], None if weights is None else weights[:kept]


def compress(keys: Array, weights: Array | None, height: int, width: int, first: int) -> CsrBlock:
    xp = get_array_module(keys)
    indptr, indices = xp.empty(height + 1, "int64"), xp.empty(len(keys), "int32")
    arguments = keys, len(keys), height, width, first, indptr, indices
    _KERNELS.for_each("compress", max(len(keys), height), *arguments)
    return CsrBlock(indptr, indices, weights, width)
