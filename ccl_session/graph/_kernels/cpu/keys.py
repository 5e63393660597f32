"""Runs the loops of ``_keys.pyx`` in the worker's threads."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cpu import _keys
from ccl_session.graph._kernels.cpu.threads import in_threads, thread_count


def pair_keys(majors: Array, minors: Array, as_major: Array, as_minor: Array, out: Array) -> None:
    threads = thread_count(len(out))

    def fill(i: int) -> None:
        part = slice(len(out) * i // threads, len(out) * (i + 1) // threads)
        _keys.pair_keys(majors[part], minors[part], as_major, as_minor, out[part])

    in_threads(fill, threads)


def merge_keys(
    keys: Array, weights: Array | None, combine: str | None
) -> tuple[Array, Array | None]:
    if weights is None:
        keys.sort()
        weights = np.ones(len(keys)) if combine == "sum" else None
    else:
        keys, weights = _keys.sort_pairs(keys, weights)
    if combine == "keep":
        return keys, weights
    count = _keys.merge_sorted(keys, weights, combine)
    return keys[:count], None if weights is None else weights[:count]


def compress(keys: Array, weights: Array | None, height: int, width: int, first: int) -> CsrBlock:
    indptr, indices = np.empty(height + 1, "int64"), np.empty(len(keys), "int32")
    _keys.split_keys(keys, width, first, indptr, indices)
    if weights is not None and weights.base is not None and weights.base.size > len(weights):
        weights = weights.copy()  # Or the block would keep the memory of the merged repeats.
    return CsrBlock(indptr, indices, weights, width)
