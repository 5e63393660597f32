"""Runs the loops of ``_moves.pyx`` in the worker's threads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import Communities, CsrBlock
from ccl_session.graph._kernels.cpu import _moves
from ccl_session.graph._kernels.cpu.threads import in_threads, split_rows, thread_count


def best_moves(
    block: CsrBlock, state: Communities, bounds: Array | None = None
) -> Callable[[Array], tuple[Array, float]]:
    sums = np.zeros((thread_count(len(block.indices)), block.width))

    def search(rows: Array) -> tuple[Array, float]:
        threads = min(len(sums), thread_count(len(rows) * len(block.indices) // block.height))

        def search_share(i: int) -> tuple[Array, float]:
            share = np.ascontiguousarray(rows[i::threads])
            return _moves.best_moves(block, state, bounds, share, sums[i], False)

        moves, gains = zip(*in_threads(search_share, threads), strict=True)
        return np.concatenate(moves), sum(gains)

    return search


def move_in_turn(
    block: CsrBlock, state: Communities, rows: Array, bounds: Array | None = None
) -> float:
    """Find and make the best move of one row after another. Return the sum of their gains.

    With ``bounds``, a vertex stays once it is no longer alone in its community.
    """
    return _moves.best_moves(block, state, bounds, rows, np.zeros(block.width), True)[1]


def commonest_labels(block: CsrBlock, labels: Array, first: int) -> Array:
    found = labels[first : first + block.height].copy()
    parts = split_rows(block.indptr, thread_count(len(block.indices)))
    in_threads(lambda i: _moves.commonest_labels(block, labels, *parts[i], found), len(parts))
    return found


def merge_rows(block: CsrBlock, rows: Array, columns: Array, kept: slice, width: int) -> CsrBlock:
    indptr = np.empty(kept.stop - kept.start + 1, "int64")
    indices, weights = np.empty(len(block.indices), "int32"), np.empty(len(block.indices))
    _moves.merge_rows(
        block, rows, columns.astype("int32"), kept.start, width, indptr, indices, weights
    )
    for array in indices, weights:
        array.resize(indptr[-1], refcheck=False)
    return CsrBlock(indptr, indices, weights, width)
