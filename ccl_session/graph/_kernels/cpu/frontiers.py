"""Runs the loops of ``_frontiers.pyx`` in the worker's threads."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cpu import _frontiers
from ccl_session.graph._kernels.cpu.threads import in_threads, split_rows, thread_count


def pull(block: CsrBlock, wanted: Array, in_frontier: Array) -> tuple[Array, Array, int]:
    ranges = split_rows(block.indptr, thread_count(len(block.indices)))
    masks = wanted.view("uint8"), in_frontier.view("uint8")
    parts = in_threads(lambda i: _frontiers.pull(block, *masks, *ranges[i]), len(ranges))
    rows, neighbours, scanned = zip(*parts, strict=True)
    return np.concatenate(rows), np.concatenate(neighbours), sum(scanned)
