"""How much memory each rank needs for data that is about to be placed, and the check for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ccl_session.collectives.handle import Handle
from ccl_session.session import rows
from ccl_session.session.client.layout import Layout
from ccl_session.session.client.pieces import Piece, pieces_by_rank
from ccl_session.session.worker.member import running_member

#: Less than this on every rank is not worth a check, which takes a job.
LEAST_CHECKED_BYTES = 1 << 22


class Chunk(NamedTuple):
    nbytes: int
    #: The ranks whose workers have it already.
    holders: Sequence[int] = ()


class Need(NamedTuple):
    """A rank's need in bytes: on the host while its part is put together, and on the GPU."""

    host: int
    gpu: int


def is_copied(strips: Sequence[Sequence[object]], join: bool) -> bool:
    """Return whether placing these pieces copies them. Those of one strip are always joined."""
    return (join and len(strips) > 1) or any(len(strip) > 1 for strip in strips)


def needs_by_rank(
    chunks: Sequence[Chunk],
    lengths: Sequence[int],
    widths: Sequence[int] | None,
    layout: Layout,
    meta: rows.Rows,
    join: bool = True,
) -> list[Need]:
    """Estimate the needs, given the source's chunks row by row, and their lengths and widths."""

    def share(piece: Piece) -> tuple[Chunk, float]:
        width = widths[piece.chunk_column] if widths else (*meta.shape, 1)[1]
        left, right = piece.across or (0, width)
        cells = (piece.down[1] - piece.down[0]) * (right - left)
        chunk = chunks[piece.chunk_row * len(widths or [0]) + piece.chunk_column]
        return chunk, cells / max(lengths[piece.chunk_row] * width, 1)

    def need(rank: int, strips: list[list[Piece]]) -> Need:
        shares = [share(piece) for strip in strips for piece in strip]
        total = sum(chunk.nbytes * part for chunk, part in shares)
        arriving = sum(c.nbytes * part for c, part in shares if part < 1 or rank not in c.holders)
        host = arriving + total * is_copied(strips, join)
        return Need(int(host), int(total) if rows.is_numeric_array(meta) else 0)

    return [need(*each) for each in enumerate(pieces_by_rank(lengths, widths, layout))]


def least_needs(nbytes: int, layout: Layout, meta: rows.Rows) -> list[Need]:
    """Return each rank's share of this many bytes, for data of which no more is known."""
    width = max((*meta.shape, 1)[1], 1)
    widths = [span[1] - span[0] if span else width for span in layout.column_spans()]
    cells = [count * own for count, own in zip(layout.counts, widths, strict=True)]
    shares = (nbytes * count // max(sum(cells), 1) for count in cells)
    return [Need(share, share * rows.is_numeric_array(meta)) for share in shares]


def require_room(handle: Handle, need: Need) -> None:
    """Raise ``MemoryError`` unless this rank has room. As a job, it follows earlier releases."""
    member = running_member.get()
    assert member is not None
    member.require_room(*need)
