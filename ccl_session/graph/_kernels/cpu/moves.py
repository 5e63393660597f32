"""Runs the loops of ``_moves.pyx`` in the worker's threads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.block import Communities, CsrBlock
from ccl_session.graph._kernels.cpu import _moves
from ccl_session.graph._kernels.cpu.threads import in_threads, thread_count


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
