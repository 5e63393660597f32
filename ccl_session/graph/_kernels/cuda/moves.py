"""Launches the kernels of ``moves.cu``."""

from __future__ import annotations

from collections.abc import Callable

from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._kernels.block import Communities, CsrBlock
from ccl_session.graph._kernels.cuda import launch
from ccl_session.graph._kernels.cuda.launch import Source, contiguous

_KERNELS = Source("moves.cu")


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
                "best_moves_of_long_rows", min(len(rows), 4 * launch.MAX_BLOCKS), 512, *arguments
            )
        _KERNELS.launch(
            "best_moves_of_short_rows", min(len(rows), 16 * launch.MAX_BLOCKS), 32, *arguments
        )
        found = to_host(counters)
        return moves[: int(found[0])], float(found.view("float64")[1])

    return search


def apply_moves(state: Communities, moves: Array) -> None:
    arguments = *contiguous(moves), len(moves), state.strengths, state.labels, state.totals
    _KERNELS.for_each("apply_moves", len(moves), *arguments)


def commonest_labels(block: CsrBlock, labels: Array, first: int) -> Array:
    # Without a penalty, the best move is to the commonest label. A tie with a vertex's own label
    # would keep it in place, so the rows are put after the columns, with a label that none has.
    xp, width, size = block.xp, block.width, block.width + block.height
    padded = xp.concatenate([labels, xp.full(block.height, width, "int32")])
    zeros = xp.zeros((size, 2))
    state = Communities(padded, zeros, zeros, xp.zeros(width, "uint8"), width, 0.0, 1.0)
    moves, _ = best_moves(block, state)(xp.arange(block.height, dtype="int32"))
    found = labels[first : first + block.height].copy()
    found[moves[:, 0] - width] = moves[:, 1]
    return found
