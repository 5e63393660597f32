"""Learning from a text file's first lines how all of it is to be read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ccl_session._advice import Advice, AdviceText
from ccl_session.graph._reading import columns, matrix_market
from ccl_session.graph._reading.dialect import PADDING, SPACES, Dialect
from ccl_session.graph._reading.encoding import detect
from ccl_session.graph._reading.fields import Layout, is_edge_like
from ccl_session.graph._reading.files import File
from ccl_session.graph._reading.flaws import Flaw, shown
from ccl_session.graph._reading.head import SAMPLE_ROWS, Head, Record, are_numbers, is_number
from ccl_session.graph._reading.header import Table, find_table, says_header
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.separator import find_separator
from ccl_session.graph._reading.source import Declared
from ccl_session.graph._reading.text import TextSource

_OTHER_FORMATS = {
    "XML, GraphML or HTML": r"<(\?xml|!doctype|html|graphml|gexf)\b",
    "JSON": r'[\[{]\s*$|\{\s*"[^"]*"\s*:|\[\s*[\[{]|\[\s*("[^"]*"|-?\d+)\s*,',
    "GML": r'graph\s*\[|graph$|creator\s+"',
    "DOT": r"(strict\s+)?(di)?graph\b.*\{",
    "Pajek": r"\*(vertices|network)\b",
    "DIMACS": r"p\s+(sp|edge|col|max|min)\s+\d+\s+\d+$",
    "a Git LFS pointer": r"version https://git-lfs",
}
_BINARY_FORMATS = {
    "an Excel workbook": rb"\xd0\xcf\x11\xe0",
    "an Arrow or Feather file": rb"ARROW1",
    "a tar archive": rb"(?s).{257}ustar(\0|  \0)",
    "a compressed Parquet file": rb"PAR1\x15",
    "a NumPy array": rb"\x93NUMPY",
}


def describe_text(file: File, options: Options) -> TextSource | None:
    """``None`` for a file that has no content."""
    with file.open() as stream:
        lead = stream.read(4096)
    for name, magic in _BINARY_FORMATS.items():
        if re.match(magic, lead):
            raise Flaw(f"this is {name}; unpack it, or save the edges as CSV or Parquet")
    encoding = detect(lead, options.encoding)
    head = Head.of(file, encoding, options.comment_marks)
    if not any(line.strip(PADDING) for line in head.lines):
        return None
    if (banner := matrix_market.banner_line(head)) is not None:
        layout, declared, start = matrix_market.describe(head, banner, options)
    else:
        layout, declared, start = _describe_edge_list(head, options)
    return TextSource(file, encoding, layout, declared, start, head.offsets[start])


def _describe_edge_list(head: Head, options: Options) -> tuple[Layout, Declared, int]:
    marks = options.comment_marks
    _refuse_other_formats(head, options)
    for_excel = re.fullmatch(r'"?sep=([^\w"])"?[,;\t]*', head.lines[0], re.IGNORECASE)
    start = 1 if for_excel else 0
    sep = options.sep or (for_excel[1] if for_excel else find_separator(head, marks, start))
    dialect = Dialect(sep, marks.replace(sep, ""))
    records = head.records(dialect, start)
    if not records:
        raise Flaw(
            AdviceText(
                "the file has no rows, only comments and empty lines",
                Advice("; if its IDs begin with a comment's mark, pass {}", "comment", ""),
            )
        )
    declared = _declared_in_comments(head.lines[: records[0].line])
    if all(dialect.has_attributes(head.lines[record.line]) for record in records):
        return _with_attributes(dialect, options), declared, start

    table = find_table(records, options)
    header = table.header
    if header is None and options.header is None:
        header = _commented_header(head, dialect, table, options)
        _refuse_matrices(table, options, is_whole=len(records) < SAMPLE_ROWS)
    names = header.cells[: table.width] if header else None
    try:
        chosen = columns.choose(names, table.width, options)
    except Flaw as flaw:
        raise Flaw(flaw.cause, (header or table.rows[0]).line) from None
    layout = Layout(dialect, table.width, chosen)
    if names:
        layout = _with_header(layout, names, table.rows, options)
    if table.top:
        start = table.top.line + 1 + sum(cell.count("\n") for cell in table.top.cells)
    # Leading comments would make the first block untidy, but one may turn out to be an edge.
    first_row = table.rows[0].line if table.rows else start
    while start < first_row and (
        not is_edge_like(head.lines[start], layout) or (header and header.line == start)
    ):
        start += 1
    return layout, declared, start


def _refuse_other_formats(head: Head, options: Options) -> None:
    if options.sep is not None:
        return
    dialect = Dialect(SPACES, options.comment_marks)
    for number, line in enumerate(head.lines):
        line = line.strip()
        if not line or dialect.is_comment(line):
            continue
        for name, pattern in _OTHER_FORMATS.items():
            if re.match(pattern, line[:1000], re.IGNORECASE):
                raise Flaw(f"this is {name}, not an edge list, Matrix Market or Parquet", number)
        if not re.match(r"c(\s|$)", line):  # DIMACS's comments.
            return


def _declared_in_comments(comments: Sequence[str]) -> Declared:
    """SNAP and KONECT say in a comment what kind of graph follows."""
    for number, line in enumerate(comments):
        if re.match(r"#\s*undirected graph\b|%\s*sym\s+\w+\s*$", line, re.IGNORECASE):
            return Declared(directed=False)
        if re.match(r"%\s*bip\s+\w+\s*$", line):
            raise Flaw(
                f"{shown(line)} declares two sets of vertices that are both numbered from 1; "
                "give them distinct IDs and use Graph.from_edges",
                number,
            )
    return Declared()


def _with_attributes(dialect: Dialect, options: Options) -> Layout:
    weight = options.weight
    attribute = weight if isinstance(weight, str) else None
    if weight is True or weight == 2:
        attribute = "weight"
    if attribute is None:
        return Layout(dialect, 2, columns.choose(None, 2, options), attributes=True)
    chosen = columns.choose(None, 3, replace(options, weight=2))
    return Layout(dialect, 3, chosen, attributes=True, attribute=attribute)


def _commented_header(
    head: Head, dialect: Dialect, table: Table, options: Options
) -> Record | None:
    """A header in the last comment above the edges, as SNAP and ``numpy.savetxt`` write it."""
    for number in reversed(range(table.rows[0].line)):
        if text := head.lines[number].strip(PADDING):
            if not dialect.is_comment(text):
                return None
            text = text.lstrip(dialect.comment_marks + PADDING)
            for cells in dialect.split(text) or [], text.split():
                if len(cells) == table.width and says_header(cells, options):
                    # "# edges from x to y" is a remark.
                    is_prose = {"from", "to"} <= set(cells) and "from to" not in " ".join(cells)
                    return None if is_prose else Record(number, cells)
            return None
    return None


def _refuse_matrices(table: Table, options: Options, *, is_whole: bool) -> None:
    first, rows = table.rows[0], table.rows
    is_square = table.width == len(rows) if is_whole else table.width >= len(rows)
    if is_square and table.width > 3 and all({*row.ends} <= {"0", "1"} for row in rows):
        raise Flaw(
            AdviceText(
                "this looks like an adjacency matrix; use Graph.from_scipy",
                Advice(", or pass {} if each row is an edge", "header", False),
            ),
            first.line,
        )
    if len(first.cells) != 3 or not all(re.fullmatch("[0-9]{1,18}", c) for c in first.cells):
        return
    height, width, entries = map(int, first.cells)
    ids = [cell for row in rows[1:] for cell in row.ends]
    counts_rows = (
        entries == len(rows) - 1 if is_whole else entries >= max(len(rows) - 1, height / 2)
    )
    are_indices = all(re.fullmatch("[0-9]{1,18}", i) and int(i) <= height for i in ids)
    if height == width and counts_rows and ids and are_indices:
        raise Flaw(
            AdviceText(
                f"{shown(' '.join(first.cells))} looks like a matrix's size; "
                "add the %%MatrixMarket banner above it",
                Advice(", or pass {} to skip it", "header", True),
                Advice(", or {} if it is an edge", "header", False),
            ),
            first.line,
        )


def _with_header(
    layout: Layout, names: Sequence[str], rows: Sequence[Record], options: Options
) -> Layout:
    positions = dict(layout.columns.positions)
    rows = [row for row in rows if row.fits(layout.width) and row.cells[: len(names)] != names]
    source, target = positions["source"], positions["target"]
    ends = names[source], names[target]
    has_numeric_ids = are_numbers(row.cells[i] for row in rows for i in (source, target))
    if columns.named_ends(sorted(ends), surely=True) or (
        has_numeric_ids and not any(map(is_number, ends))
    ):
        layout = replace(layout, header_ends=ends)
    for kind in columns.matches("type", names):
        values = {row.cells[kind].lower() for row in rows}
        is_direction = bool(values) and values <= {"directed", "undirected"}
        if is_direction and options.directed is None and kind not in positions.values():
            chosen = columns.Columns((*positions.items(), ("direction", kind)), named=True)
            return replace(layout, columns=chosen)
    return layout
