"""The kernels for NumPy arrays. ``plain`` says what each one does.

The loops run without the GIL. Their results don't depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import Communities, CsrBlock
from ccl_session.graph._kernels.cpu import keys as _keys
from ccl_session.graph._kernels.cpu import moves as _moves
from ccl_session.graph._kernels.cpu import rows as _rows
from ccl_session.graph._kernels.cpu.frontiers import Peeling, Relaxation
from ccl_session.graph._kernels.cpu.keys import block_keys, hash_edges, tally
from ccl_session.graph._kernels.cpu.moves import apply_moves
from ccl_session.graph._kernels.cpu.rows import column_sums, find_roots
from ccl_session.graph._kernels.cpu.threads import in_threads, split_rows, thread_count
from ccl_session.graph._kernels.plain import pagerank_update, reciprocals

__all__ = [
    "Peeling",
    "Relaxation",
    "apply_moves",
    "best_moves",
    "block_keys",
    "column_sums",
    "compress",
    "find_roots",
    "hash_edges",
    "intersect",
    "merge_keys",
    "move_in_turn",
    "pagerank_update",
    "pair_keys",
    "product",
    "pull",
    "reciprocals",
    "tally",
]

# The cost of intersecting a row's lists is hard to foresee, so each thread takes many ranges.
_RANGES_PER_THREAD = 16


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


def product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    ranges = split_rows(block.indptr, thread_count(len(block.indices)))
    result = np.empty(block.height, dtype)

    def multiply(x: Array) -> Array:
        in_threads(lambda i: _rows.multiply(block, x, result, *ranges[i]), len(ranges))
        return result

    return multiply


def pull(block: CsrBlock, wanted: Array, in_frontier: Array) -> tuple[Array, Array, int]:
    ranges = split_rows(block.indptr, thread_count(len(block.indices)))
    masks = wanted.view("uint8"), in_frontier.view("uint8")
    parts = in_threads(lambda i: _rows.pull(block, *masks, *ranges[i]), len(ranges))
    rows, neighbours, scanned = zip(*parts, strict=True)
    return np.concatenate(rows), np.concatenate(neighbours), sum(scanned)


def intersect(
    lists: CsrBlock, first: int, others: CsrBlock, others_first: int, counts: Array
) -> None:
    threads = thread_count(len(lists.indices))
    ranges = split_rows(lists.indptr, threads * _RANGES_PER_THREAD)

    def count(thread: int) -> Array:
        found = np.zeros(len(counts), "int64") if thread else counts
        cells = np.zeros(lists.width, "uint32")
        for start, stop in ranges[thread::threads]:
            _rows.intersect(lists, first, others, others_first, found, cells, start, stop)
        return found

    for found in in_threads(count, threads)[1:]:
        counts += found


def best_moves(block: CsrBlock, state: Communities) -> Callable[[Array], tuple[Array, float]]:
    sums = np.zeros((thread_count(len(block.indices)), block.width))

    def search(rows: Array) -> tuple[Array, float]:
        threads = min(len(sums), thread_count(len(rows) * len(block.indices) // block.height))

        def search_share(i: int) -> tuple[Array, float]:
            share = np.ascontiguousarray(rows[i::threads])
            return _moves.best_moves(block, state, share, sums[i], False)

        moves, gains = zip(*in_threads(search_share, threads), strict=True)
        return np.concatenate(moves), sum(gains)

    return search


def move_in_turn(block: CsrBlock, state: Communities, rows: Array) -> float:
    """Find and make the best move of one row after another. Return the sum of their gains."""
    return _moves.best_moves(block, state, rows, np.zeros(block.width), True)[1]
