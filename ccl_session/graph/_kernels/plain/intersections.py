"""Intersections of neighbour lists."""

from __future__ import annotations

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.arrays import (
    concatenate_ranges,
    isin_sorted,
    pack_keys,
    repeat,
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
