"""Runs the loops of ``_products.pyx`` in the worker's threads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cpu import _products
from ccl_session.graph._kernels.cpu.threads import in_threads, split_rows, thread_count


def product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    ranges = split_rows(block.indptr, thread_count(len(block.indices)))
    result = np.empty(block.height, dtype)

    def multiply(x: Array) -> Array:
        in_threads(lambda i: _products.multiply(block, x, result, *ranges[i]), len(ranges))
        return result

    return multiply
