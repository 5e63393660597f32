"""Moves of vertices between communities."""

from __future__ import annotations

from collections.abc import Callable

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels.arrays import (
    pack_keys,
    reduce_by_key,
    repeat,
    run_starts,
    scatter_reduce,
    unpack_keys,
)
from ccl_session.graph._kernels.block import Communities, CsrBlock, Direction
from ccl_session.graph._kernels.plain.keys import block_keys, compress, merge_keys
from ccl_session.graph._kernels.plain.pieces import pieces


def best_moves(
    block: CsrBlock, state: Communities, bounds: Array | None = None
) -> Callable[[Array], tuple[Array, float]]:
    """Plan the search, for given int32 rows, of the neighbouring community with the best score.

    The function returns an int32 row of (minor index, new label) for each vertex that gains at
    least 1, in any order, and the sum of those gains. The least label wins a tie. It marks the
    movers' neighbours in ``state.disturbed``, but moves nothing.

    With the int32 ``bounds``, a vertex may only take a label that has the same bound as its own
    label, and nothing is marked.
    """
    xp, labels = block.xp, state.labels

    def search(rows: Array) -> tuple[Array, float]:
        counts, positions = block.edges_of(rows)
        vertices, neighbours = rows + state.first, block.indices[positions]
        places = xp.arange(len(rows))
        edge_places = repeat(places, counts)
        weights = xp.ones(len(positions)) if block.weights is None else block.weights[positions]
        # A vertex's own community is a candidate too, even if it has no edge into it.
        keys = [pack_keys(edge_places, labels[neighbours]), pack_keys(places, labels[vertices])]
        merged, weights = reduce_by_key(
            xp.concatenate(keys), xp.concatenate([weights, xp.zeros(len(rows))]), "sum"
        )
        place, label = unpack_keys(merged)
        stays = label == labels[vertices][place]
        own = state.strengths[vertices][place]
        others = state.totals[label] - own * stays[:, None]
        scores = weights - state.penalty * (own[:, 0] * others[:, 1] + own[:, 1] * others[:, 0])
        if bounds is not None:
            scores[bounds[label] != bounds[labels[vertices]][place]] = -xp.inf
        best = scores[stays]
        scatter_reduce(best, place, scores, "max")
        gains = xp.floor((best - scores[stays]) * state.scale)
        chosen = xp.flatnonzero(scores == best[place])
        destinations = label[chosen[run_starts(place[chosen])]]
        moving = gains >= 1
        if bounds is None:
            left_behind = moving[edge_places] & (labels[neighbours] != destinations[edge_places])
            state.disturbed[neighbours[left_behind]] = 1
        moves = xp.stack([vertices[moving], destinations[moving]], axis=1)
        return moves.astype("int32"), float(gains.sum())

    return search


def apply_moves(state: Communities, moves: Array) -> None:
    """Make the moves that ``best_moves`` found, by updating the labels and totals."""
    xp = get_array_module(moves)
    vertices, destinations = moves[:, 0], moves[:, 1]
    xp.add.at(state.totals, state.labels[vertices], -state.strengths[vertices])
    xp.add.at(state.totals, destinations, state.strengths[vertices])
    state.labels[vertices] = destinations


def commonest_labels(block: CsrBlock, labels: Array, first: int) -> Array:
    """Return the int32 label that most of each row's neighbours have. The least wins a tie.

    The block has no weights. An empty row keeps its label, which is ``labels[first + row]``.
    """
    xp, lengths = block.xp, block.row_lengths()
    found, rows = labels[first : first + block.height].copy(), xp.arange(block.height)
    for piece in pieces(lengths):
        neighbours = block.indices[int(block.indptr[piece.start]) : int(block.indptr[piece.stop])]
        keys = xp.sort(pack_keys(repeat(rows[piece], lengths[piece]), labels[neighbours]))
        distinct = keys[run_starts(keys)]
        counts = xp.searchsorted(keys, distinct, side="right") - xp.searchsorted(keys, distinct)
        row, label = unpack_keys(distinct)
        # Ordered by row and then by falling count. The sort is stable, so the labels still rise.
        order = xp.argsort(pack_keys(row, 2**32 - 1 - counts), kind="stable")
        winners = order[run_starts(row)]
        found[row[winners]] = label[winners]
    return found


def merge_rows(block: CsrBlock, rows: Array, columns: Array, kept: slice, width: int) -> CsrBlock:
    """Give each row and column an int64 name, and sum the edges between each two different names.

    The result has a row for each name in ``kept``, which includes all of ``rows``, and ``width``
    columns. Other forms may leave a row's edges in any order.
    """
    keys, weights = merge_keys(
        *block_keys(block, rows, columns, width, Direction.FORWARD, False), "sum"
    )
    return compress(keys, weights, kept.stop - kept.start, width, kept.start * width)
