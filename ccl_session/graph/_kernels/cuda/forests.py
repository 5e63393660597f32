"""Launches the kernels of ``forests.cu``."""

from __future__ import annotations

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cuda.launch import source

_KERNELS = source("forests.cu")


def find_roots(block: CsrBlock, row_nodes: Array, numbers: Array) -> Array:
    xp, nodes = block.xp, len(numbers)
    parent, roots = xp.arange(nodes, dtype="int32"), xp.empty(nodes, "int32")
    graph = block.indptr, block.indices, block.height
    _KERNELS.for_each("join_ends", len(block.indices), *graph, row_nodes, numbers, parent)
    _KERNELS.for_each("find_roots", nodes, parent, nodes, roots)
    return roots
