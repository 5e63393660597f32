"""Intersections of neighbour lists."""

from __future__ import annotations

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels.arrays import (
    concatenate_ranges,
    isin_sorted,
    pack_keys,
    repeat,
    run_starts,
    unpack_keys,
)
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.plain.pieces import pieces


def intersect(
    lists: CsrBlock, first: int, others: CsrBlock, others_first: int, counts: Array
) -> None:
    """Intersect each list of a vertex v with the lists, in ``others``, of its neighbours u.

    For each common neighbour w, add 1 to the int64 ``counts`` of v, u and w. Row 0 of the two
    blocks is the vertex ``first`` and the vertex ``others_first``.
    """
    xp = lists.xp
    majors = lists.majors()
    closing = pack_keys(majors, lists.indices)
    rows = lists.indices - others_first
    held = xp.flatnonzero((rows >= 0) & (rows < others.height))
    majors, rows = majors[held], rows[held]
    starts, lengths = others.indptr[rows], others.row_lengths()[rows]
    found = xp.zeros(len(counts))
    for piece in pieces(lengths):
        v, u = repeat(majors[piece], lengths[piece]), repeat(rows[piece], lengths[piece])
        w = others.indices[concatenate_ranges(starts[piece], lengths[piece])]
        closed = isin_sorted(closing, pack_keys(v, w))
        for corner in v[closed] + first, u[closed] + others_first, w[closed]:
            xp.add.at(found, corner, 1.0)
    counts += found.astype("int64")


def edge_support(
    lists: CsrBlock, others: CsrBlock, others_first: int, gains: Array
) -> tuple[Array, Array]:
    """Find the triangles that ``intersect`` finds, and count them at their edges instead.

    Return a uint32 count for each edge of ``lists``, and for each of ``others``. Both have weights,
    which are 1 or 2, or neither has, and every edge weighs 1. A triangle adds
    ``gains[own - 1, rest - 2]`` to an edge, where ``own`` is the edge's weight and ``rest`` the sum
    of the other two. ``gains`` is uint32, of shape (2, 3).
    """
    xp = lists.xp
    majors = lists.majors()
    closing = pack_keys(majors, lists.indices)
    rows = lists.indices - others_first
    held = xp.flatnonzero((rows >= 0) & (rows < others.height))
    starts, lengths = others.indptr[rows[held]], others.row_lengths()[rows[held]]
    own, theirs = xp.zeros(len(lists.indices)), xp.zeros(len(others.indices))
    for piece in pieces(lengths):
        vu = repeat(held[piece], lengths[piece])
        uw = concatenate_ranges(starts[piece], lengths[piece])
        wanted = pack_keys(majors[vu], others.indices[uw])
        vw = xp.searchsorted(closing[:-1], wanted)
        closed = closing[vw] == wanted
        sides = (own, lists, vu[closed]), (own, lists, vw[closed]), (theirs, others, uw[closed])
        extras = [
            0 if block.weights is None else block.weights[edges].astype("int32") - 1
            for _, block, edges in sides
        ]
        for (support, _, edges), extra in zip(sides, extras, strict=True):
            xp.add.at(support, edges, gains[extra, sum(extras) - extra].astype("float64"))
    return own.astype("uint32"), theirs.astype("uint32")


def sum_common(
    lists: CsrBlock, rows: Array, others: CsrBlock, other_rows: Array, values: Array | None
) -> Array:
    """Intersect each of the int32 ``rows`` of one block with the matching row of the other.

    Return the int64 sum of ``values`` over the columns in both rows, or without values their count.
    """
    xp = lists.xp
    sums = xp.zeros(len(rows), "int64")
    is_shorter = lists.row_lengths()[rows] <= others.row_lengths()[other_rows]
    for chosen, short, short_rows, long, long_rows in (
        (xp.flatnonzero(is_shorter), lists, rows, others, other_rows),
        (xp.flatnonzero(~is_shorter), others, other_rows, lists, rows),
    ):
        keys = pack_keys(long.majors(), long.indices)
        for piece in pieces(short.row_lengths()[short_rows[chosen]]):
            pairs = chosen[piece]
            lengths, edges = short.edges_of(short_rows[pairs])
            columns = short.indices[edges]
            found = isin_sorted(keys, pack_keys(repeat(long_rows[pairs], lengths), columns))
            sums[pairs] = sum_runs(found if values is None else found * values[columns], lengths)
    return sums


def two_hops(lists: CsrBlock, others: CsrBlock, values: Array | None) -> tuple[Array, Array, Array]:
    """Follow each edge of ``lists`` to the row of ``others`` that it names, and on along that row.

    Return, in any order, each distinct int32 row and column that such paths join, and the int64 sum
    of the positive ``values`` of the paths' middle vertices, or without values the paths' count.
    """
    xp = lists.xp
    lengths, edges = others.edges_of(lists.indices)
    keys = pack_keys(repeat(lists.majors(), lengths), others.indices[edges])
    del edges
    if values is None:
        keys.sort()
    else:
        order = xp.argsort(keys)
        keys, values = keys[order], repeat(values[lists.indices], lengths)[order]
    starts = xp.flatnonzero(run_starts(keys))
    counts = xp.concatenate([starts, xp.full(1, len(keys), starts.dtype)])[1:] - starts
    return *unpack_keys(keys[starts]), counts if values is None else sum_runs(values, counts)


def sum_runs(values: Array, lengths: Array) -> Array:
    """Sum consecutive runs of integers. The running total may wrap around, if no sum does."""
    xp = get_array_module(values)
    totals = xp.concatenate([xp.zeros(1, "int64"), xp.cumsum(values, dtype="int64")])
    ends = xp.cumsum(lengths)
    return totals[ends] - totals[ends - lengths]
