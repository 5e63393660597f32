"""The pieces of a chunked array or frame that make up each rank's part in a layout."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ccl_session.session import rows
from ccl_session.session.client.layout import Layout, Span
from ccl_session.session.payload import PerRank
from ccl_session.session.worker.member import running_member


class Piece(NamedTuple):
    """A rectangle within one chunk. Its rows and columns count from the chunk's corner."""

    chunk_row: int
    chunk_column: int
    down: Span
    #: None stands for all columns, also of rows that are not those of a matrix.
    across: Span | None

    def of(self, chunk: rows.Rows) -> rows.Rows:
        return rows.take_columns(rows.take(chunk, *self.down), self.across)


def pieces_by_rank(
    lengths: Sequence[int], widths: Sequence[int] | None, layout: Layout
) -> list[list[list[Piece]]]:
    """Return each rank's part as strips, top to bottom, each of pieces from left to right.

    ``lengths`` and ``widths`` are the sizes of the chunks. Without ``widths``, they are whole rows.
    """
    row_ends, column_ends = list(accumulate(lengths)), list(accumulate(widths or ()))

    def strips(row_spans: list[Span], span: Span | None) -> list[list[Piece]]:
        across: Sequence[tuple[int, Span | None]] = [(0, span)]
        if widths is not None:
            # A block without columns still has rows, and an index if it is a frame's.
            across = list(_overlaps(column_ends, *span or (0, column_ends[-1]))) or [(0, (0, 0))]
        return [
            [Piece(i, j, down, columns) for j, columns in across]
            for row_span in row_spans
            for i, down in _overlaps(row_ends, *row_span)
        ]

    return list(map(strips, layout.spans(), layout.column_spans()))


def _overlaps(ends: Sequence[int], start: int, stop: int) -> Iterator[tuple[int, Span]]:
    """Yield the chunks that a range meets along one axis, each with the range within it."""
    while start < stop:
        chunk = bisect_right(ends, start)
        first, last = ends[chunk - 1] if chunk else 0, min(stop, ends[chunk])
        yield chunk, (start - first, last - first)
        start = last


def metas_by_rank(meta: rows.Rows, layout: Layout) -> rows.Rows | PerRank:
    """Return a job argument that gives each rank the meta of its own columns."""
    if layout.widths is None:
        return meta
    return PerRank(rows.take_columns(meta, span) for span in layout.column_spans())


def in_rows_of(count: int, items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + count] for start in range(0, len(items), count)]


def local_shards() -> dict[str, rows.Rows]:
    """Return the rows, by key, of the rank whose job is running."""
    member = running_member.get()
    assert member is not None
    return member.shards
