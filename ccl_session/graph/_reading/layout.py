"""Learning from a file's beginning how all of it is to be read."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from ccl_session.graph._reading import columns, formats, header, matrix_market, parquet
from ccl_session.graph._reading.dialect import (
    BROKEN,
    PADDING,
    Dialect,
    Row,
    has_attributes,
    without_attributes,
)
from ccl_session.graph._reading.errors import Guess, ParseError, shown
from ccl_session.graph._reading.files import as_utf8, choose_encoding, open_file, pieces
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.sample import (
    find_separator,
    has_numeric_ids,
    ids,
    is_name,
    usual_width,
)

SAMPLE_BYTES = 1 << 18
SAMPLE_ROWS = 200
MAX_PREAMBLE_BYTES = 1 << 23
MAX_PREAMBLE_LINES = 200_000


@dataclass
class Layout:
    """How one file is read. Lines count from 0."""

    path: str
    size: int
    dialect: Dialect | None = None  # Parquet has none.
    encoding: str | None = None  # If None, a block that is not ASCII tells.
    first_line: int = 0
    offset: int | None = None  # Of the first line, if the file can be entered at any byte.
    multiline: bool = False  # Whether quoted fields hold line breaks.
    row_groups: int = 0
    header: Row | None = None
    header_repeats: bool = False  # Whether a row like the header is one, as in joined files.
    width: int = 2
    columns: dict[str, int] = field(default_factory=dict)  # The position of each role.
    id_spaces: dict[str, str] = field(default_factory=dict)  # Neo4j's, for each role.
    attribute: str | None = None  # The weight's key in NetworkX's dictionaries, or "".
    directed: bool | None = None
    matrix: matrix_market.Matrix | None = None
    guesses: list[ParseError] = field(default_factory=list)
    #: What to say of the first row if the file turns out to have as many rows as that one counts.
    counts: dict[int, ParseError] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return self.header.cells[: self.width] if self.header else []


def describe(path: str, options: Options) -> Layout | None:
    """Return None for an empty file."""
    with open_file(path) as (stream, size, compression):
        layout, lead = Layout(path, size), stream.read(4096)
        # Text may begin with PAR1 too, but has no NUL.
        is_parquet = not compression and lead.startswith(b"PAR1") and b"\0" in lead
        if options.format == "parquet" or (is_parquet and not options.format):
            layout.header, layout.columns, layout.row_groups = parquet.describe(stream, options)
            layout.width = len(layout.header.cells)
            return layout
    formats.refuse_binary(lead)
    layout.encoding = choose_encoding(lead, options.encoding)
    raw, skipped = _first_lines(layout, options), options.skiprows or 0
    head = b"\n" * min(skipped, len(raw)) + b"".join(raw[skipped:])
    head = as_utf8(head, layout.encoding, options.comment_marks)[0]
    if not head.decode().strip(PADDING + "\n"):
        return None
    if options.format == "mtx" or (not options.format and matrix_market.BANNER.match(head)):
        matrix = layout.matrix = matrix_market.Matrix(head, options)
        layout.dialect, layout.width, layout.columns = matrix.dialect, matrix.width, matrix.columns
        layout.first_line, layout.directed = matrix.size_line + 1, matrix.directed
    else:
        _describe_edge_list(layout, head, options)
    if not compression and layout.encoding in (None, "utf-8"):
        layout.offset = sum(map(len, raw[: layout.first_line]))
    return layout


def _first_lines(layout: Layout, options: Options) -> list[bytes]:
    marks, lines = tuple(mark.encode() for mark in options.comment_marks), list[bytes]()
    rows = row_bytes = size = 0
    with open_file(layout.path) as (stream, _, _):
        for line in pieces(stream, layout.encoding, 0):
            is_skipped = len(lines) < (options.skiprows or 0) or line.lstrip().startswith(marks)
            if line.strip() and not is_skipped:
                rows, row_bytes = rows + 1, row_bytes + len(line)
            lines.append(line)
            size += len(line)
            is_full = len(lines) > MAX_PREAMBLE_LINES or size > MAX_PREAMBLE_BYTES
            if rows == SAMPLE_ROWS or (rows > 2 and (is_full or row_bytes > SAMPLE_BYTES)):
                break
            if is_full:
                limit = f"{MAX_PREAMBLE_LINES:,} lines or {MAX_PREAMBLE_BYTES:,} bytes"
                raise ParseError(f"no edges begin within the limit of {limit}", len(lines) - 1)
    return lines


def _describe_edge_list(layout: Layout, head: bytes, options: Options) -> None:
    sep, fence = options.sep, re.match(rb"(\s*)(```.*)", head) if options.comment != "" else None
    if fence:  # Markdown's opening one may have several words.
        head = fence[1] + head[fence.end() :]
    if for_excel := re.match(rb'(?i)"?sep=([ \t!#-/:-@|~^])"?[,;\t]*(?=\n)', head):
        sep, head = sep or for_excel[1].decode(), head[for_excel.end() :]
    if has_attributes(head):
        weight = "weight" if options.weight is True or options.weight == 2 else options.weight
        layout.attribute = weight if isinstance(weight, str) else ""
        head = without_attributes(head, layout.attribute)
        options = replace(options, header=False, weight=2 if layout.attribute else None)
    lines = head.decode().split("\n")
    layout.directed = formats.check_preamble(lines, options)
    sep = sep or find_separator(head, options.comment_marks, layout.guesses)
    layout.dialect = Dialect(sep, options.comment_marks)
    rows = _find_edges(layout, layout.dialect, layout.dialect.rows(head), lines, options)
    if fence and len(layout.dialect.cells(fence[2].decode())) == layout.width:
        line, cause = fence[1].count(b"\n"), f"{shown(fence[2].decode())} was skipped as Markdown"
        advice = f"skiprows={line + 1} if it is that", "comment='' if it is an edge"
        layout.guesses.append(Guess(cause, line, *advice))
    names = layout.names
    layout.columns = columns.choose(names, layout.width, options, (layout.header or rows[0]).line)

    rows = [
        row for row in rows if row.fits(layout.width) and row.cells[: len(names) or None] != names
    ]
    is_named = columns.named_ends(names, surely=True) and ids(rows).isdisjoint(names)
    layout.header_repeats = bool(is_named) or (
        has_numeric_ids(*rows) and any(map(is_name, names[:2]))
    )
    if options.target is None and not columns.named_ends(names):
        layout.guesses += formats.check_triples(rows, names, layout.columns)
    for at in columns.matches("type", names) if options.directed is None else ():
        kinds = {row.cells[at].lower() for row in rows}
        if kinds and kinds <= {"directed", "undirected"} and at not in layout.columns.values():
            layout.columns["direction"] = at  # As Gephi writes it.


def _find_edges(
    layout: Layout, dialect: Dialect, records: list[Row], lines: list[str], options: Options
) -> list[Row]:
    """Set the header, the width and the first line, and return the rows that are edges."""
    if not records:
        raise ParseError("the file has no rows", None, "comment='' if its comments are edges")
    if all(len(row.cells) < 2 for row in records):
        advice = "sep= if the fields have an unusual separator"
        raise ParseError(f"{records[0]} has no source and target", records[0].line, advice)
    rows, guesses = records, layout.guesses
    if options.skiprows is None:
        rows = header.skip_titles(rows, options, guesses)
    layout.width = usual_width(rows)
    layout.header = header.in_comment(lines, dialect, rows, options, guesses)
    if not layout.header and header.has_header(rows, options, guesses):
        layout.header, rows = rows[0], header.rows_below(rows, options)
        named = max(at for at, name in enumerate(layout.header.cells) if name) + 1
        layout.width = max(named, min(len(layout.header.cells), usual_width(rows)))
    if not layout.header and options.header is None and not options.format:
        layout.counts = formats.check_counts(rows, layout.width, len(records) < SAMPLE_ROWS)
    if not layout.header and not rows[0].fits(layout.width) and rows[0].cells != [BROKEN]:
        cause = f"{shown(lines[rows[0].line])} {dialect.misfit(len(rows[0].cells), layout.width)}"
        raise ParseError(cause, rows[0].line, f"skiprows={rows[0].line + 1} if it is not an edge")

    above = [*records[: len(records) - len(rows)], *filter(None, [layout.header])]
    start = max((row.line + "".join(row.cells).count("\n") + 1 for row in above), default=0)
    # Leading comments are skipped too, up to one that could be an edge.
    like_edge = dialect.marked_id + (".*[0-9]" if has_numeric_ids(*rows) else "")
    while rows and start < rows[0].line and not re.match(like_edge, lines[start]):
        start += 1
    layout.first_line = start
    return rows
