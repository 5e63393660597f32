"""Launches the kernels of ``moves.cu``."""

from __future__ import annotations

from collections.abc import Callable

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._kernels.block import Communities, CsrBlock, Direction
from ccl_session.graph._kernels.cuda import launch
from ccl_session.graph._kernels.cuda.keys import block_keys, compress
from ccl_session.graph._kernels.cuda.launch import contiguous, source
from ccl_session.graph._kernels.plain.keys import merge_keys

_KERNELS = source("moves.cu")


def best_moves(
    block: CsrBlock, state: Communities, bounds: Array | None = None
) -> Callable[[Array], tuple[Array, float]]:
    xp, short = block.xp, launch.MACROS["LONGEST_SHORT_ROW"]
    spare = 2 * len(block.indices) if block.longest_row > 8 * short else 0
    graph = block.indptr, block.indices, block.weights, state.first
    vertices = state.labels, bounds, state.strengths, state.totals, state.penalty, state.scale
    fixed = *graph, *vertices, xp.empty(spare, "int32"), xp.empty(spare), state.disturbed

    def search(rows: Array) -> tuple[Array, float]:
        moves, counters = xp.empty((len(rows), 2), "int32"), xp.zeros(2, "int64")
        arguments = *contiguous(rows), len(rows), *fixed, moves, counters
        if block.longest_row > short:
            _KERNELS.launch(
                "best_moves_of_long_rows", min(len(rows), 4 * cuda.MAX_BLOCKS), 512, *arguments
            )
        _KERNELS.launch(
            "best_moves_of_short_rows", min(len(rows), 16 * cuda.MAX_BLOCKS), 32, *arguments
        )
        found = to_host(counters)
        return moves[: int(found[0])], float(found.view("float64")[1])

    return search


def apply_moves(state: Communities, moves: Array) -> None:
    arguments = *contiguous(moves), len(moves), state.strengths, state.labels, state.totals
    _KERNELS.for_each("apply_moves", len(moves), *arguments)


def commonest_labels(block: CsrBlock, labels: Array, first: int) -> Array:
    xp, short = block.xp, launch.MACROS["LONGEST_SHORT_ROW"]
    found, graph = labels[first : first + block.height].copy(), (block.indptr, block.indices)
    blocks = min(block.height, 16 * cuda.MAX_BLOCKS)
    _KERNELS.launch("commonest_of_short_rows", blocks, 32, *graph, block.height, labels, found)
    rows = xp.flatnonzero(block.row_lengths() > short)
    if len(rows):
        spare = xp.empty((2, 2 * len(block.indices)), "int32")
        arguments = *graph, *contiguous(rows), len(rows), labels, spare[0], spare[1], found
        blocks = min(len(rows), 4 * cuda.MAX_BLOCKS)
        _KERNELS.launch("commonest_of_long_rows", blocks, 256, *arguments)
    return found


def merge_rows(block: CsrBlock, rows: Array, columns: Array, kept: slice, width: int) -> CsrBlock:
    keys, weights = merge_keys(
        *block_keys(block, rows, columns, width, Direction.FORWARD, False), "sum"
    )
    return compress(keys, weights, kept.stop - kept.start, width, kept.start * width)
