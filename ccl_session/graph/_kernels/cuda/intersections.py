"""Launches the kernels of ``intersections.cu``."""

from __future__ import annotations

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cuda import launch
from ccl_session.graph._kernels.cuda.launch import Source

_KERNELS = Source("intersections.cu")


def intersect(
    lists: CsrBlock, first: int, others: CsrBlock, others_first: int, counts: Array
) -> None:
    own = lists.indptr, lists.indices, first, lists.height
    theirs = others.indptr, others.indices, others_first, others.height
    _KERNELS.launch(
        "intersect", min(lists.height, 64 * launch.MAX_BLOCKS), 128, *own, *theirs, counts
    )
