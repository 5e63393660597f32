"""Launches the kernels of ``intersections.cu``."""

from __future__ import annotations

from ccl_session._common import cuda
from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cuda.launch import contiguous, source

_KERNELS = source("intersections.cu")


def intersect(
    lists: CsrBlock, first: int, others: CsrBlock, others_first: int, counts: Array
) -> None:
    own = lists.indptr, lists.indices, first, lists.height
    theirs = others.indptr, others.indices, others_first, others.height
    _KERNELS.launch(
        "intersect", min(lists.height, 64 * cuda.MAX_BLOCKS), 128, *own, *theirs, counts
    )


def edge_support(
    lists: CsrBlock, others: CsrBlock, others_first: int, gains: Array
) -> tuple[Array, Array]:
    xp, edges = lists.xp, len(lists.indices)
    found = xp.zeros(edges, "uint32"), xp.zeros(len(others.indices), "uint32")
    own = lists.indptr, lists.indices, lists.weights, lists.height
    theirs = others.indptr, others.indices, others.weights, others_first, others.height
    _KERNELS.for_each("edge_support", 32 * edges, *own, *theirs, gains, *found)
    return found


def sum_common(
    lists: CsrBlock, rows: Array, others: CsrBlock, other_rows: Array, values: Array | None
) -> Array:
    sums, (rows, other_rows) = lists.xp.zeros(len(rows), "int64"), contiguous(rows, other_rows)
    own, theirs = (lists.indptr, lists.indices, rows), (others.indptr, others.indices, other_rows)
    _KERNELS.for_each("sum_common", 32 * len(rows), *own, *theirs, len(rows), values, sums)
    return sums
