"""Telling titles, a header and the first edge apart."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ccl_session.graph._reading.columns import matches, named_ends, names_a_vertex, words
from ccl_session.graph._reading.dialect import PADDING, Dialect, Row
from ccl_session.graph._reading.errors import Guess, ParseError
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.sample import (
    MISSING,
    has_numeric_ids,
    ids,
    is_name,
    is_number,
    kinds,
    usual_width,
)

_ADVICE = "header=True if it is a header", "header=False if it is an edge"
_MAX_TITLES = 20


def says_header(cells: Sequence[str], options: Options) -> bool:
    """Whether these are the names that the caller asked for, or the usual ones for the ends."""
    wanted = [matches(name, cells) for name in options.columns.values() if isinstance(name, str)]
    return bool((wanted and all(wanted)) or named_ends(cells, surely=True))


def skip_titles(rows: list[Row], options: Options, guesses: list[ParseError]) -> list[Row]:
    """Return the rows from the table's first on. A row that may be a damaged edge is no title."""
    width = usual_width(rows)
    fitting = [at for at, row in enumerate(rows) if row.fits(width) and row.filled > 1] or [0]
    tops = [] if options.header is False else fitting[:_MAX_TITLES]
    named = [at for at in tops if says_header(rows[at].cells, options)]
    worded = [at for at in tops[::-1] if _is_above_numbers(rows[at], rows[at + 1 :])]
    start = (named or worded or fitting)[0]
    like_edges = [rows[at] for at in fitting if at < start and all(rows[at].cells[:2])]
    like_edges = [row for row in like_edges if not row.cells[0].endswith(":")]
    if like_edges and not named and rows[start].line == rows[start - 1].line + 1:
        # Neither its names nor an empty line make it a header, and it may be an edge.
        ends, title = rows[start].cells[:2], like_edges[0].cells
        is_likely = named_ends(ends) or all(map(names_a_vertex, ends)) or " " in title[0]
        start = start if is_likely and not any(map(is_number, title[2:])) else fitting[0]
    start = start if _are_titles(rows[:start], rows[start + 1 :]) else fitting[0]
    titles, table = rows[:start], rows[start:]
    if not titles or not _are_titles(titles, table):
        return rows
    last = titles[-1].cells
    is_short_header = named_ends(last) or (all(last) and 1 < len(last) == width - 1)
    if is_short_header and options.header is not False and any(map(is_number, table[0].cells)):
        cause = f"{titles[-1]} has {len(last)} names for {width} columns"
        raise ParseError(cause, titles[-1].line, "header=False to skip it")
    # Without a header, only words above numbers can be told from a broken edge.
    is_worded = all(is_name(cell) for cell in ids(titles) if re.search(r'[\w"]', cell))
    if not (is_worded and has_numeric_ids(table[0])) and not has_header(table, options, []):
        return rows
    if like_edges and like_edges[0] in titles and not has_numeric_ids(*table[1:]):
        cause = f"{like_edges[0]} was skipped as a title, but could be an edge"
        advice = f"skiprows={table[0].line} if it is a title", _ADVICE[1]
        guesses.append(Guess(cause, like_edges[0].line, *advice))
    return table


def _are_titles(rows: Sequence[Row], table: Sequence[Row]) -> bool:
    known = {cell for cell in ids(table) if not is_number(cell)}
    short = [row for row in rows if len(row.cells) <= usual_width(table) + 1]
    return not any(map(has_numeric_ids, rows)) and known.isdisjoint(ids(short))


def has_header(table: Sequence[Row], options: Options, guesses: list[ParseError]) -> bool:
    if options.header is not None:
        return options.header
    first, (is_header, is_sure) = table[0], judge(table, options)
    if is_header is None:
        skip = f"skiprows={first.line + 1} if it is a title"
        raise ParseError(f"{first} could be a header or an edge", first.line, *_ADVICE, skip)
    if not is_sure:
        choice = "a header, but could be an edge" if is_header else "an edge, but could be a header"
        guesses.append(Guess(f"{first} was read as {choice}", first.line, *_ADVICE))
    return is_header


def judge(table: Sequence[Row], options: Options) -> tuple[bool | None, bool]:
    """Say whether the first row is a header, or None if nothing tells, and whether that is sure."""
    first, ends = table[0], table[0].cells[:2]
    below = [row for row in table[1:] if row.cells != first.cells]
    known = ids(below)
    if says_header(first.cells, options):
        return True, not known.issuperset(ends)
    if not below or not first.fits(usual_width(table)):
        return False, True
    if not ends[0]:  # A data frame's index has no name, and the next column's is not an ID.
        is_index = below[0].cells[0] in ("0", "1") and len(first.cells) > 2
        return is_index and (is_name(ends[1]) or first.cells[1:3] == ["0", "1"]), True
    if has_numeric_ids(first):  # pandas gives numbers to columns that have no names.
        return False, ends != ["0", "1"] or any(map(is_number, known))
    if any(end.casefold() in MISSING or (end in known and not is_number(end)) for end in ends):
        return False, True
    is_like_ids = set(map(_shape, ends)) <= set(map(_shape, known))
    if _is_above_numbers(first, below) or (named_ends(ends) and not is_like_ids):
        return True, True
    if any(map(is_number, first.cells)) or not all(map(is_name, ends)):
        # It may be a title: "Graph 1" above IDs of one kind, or one above a header or a gap.
        is_odd = len(below) > 2 and len(kinds(known)) == 1 and not kinds(ends) <= kinds(known)
        if is_odd or _is_above_numbers(below[0], below[1:]):
            return None, False
        return False, len(below) < 2 or below[0].line - first.line <= below[1].line - below[0].line
    if all(map(names_a_vertex, ends)) and not is_like_ids:
        return True, all(re.search(r"\b(id|source|target)\b", words(end)) for end in ends)
    for trait in "[0-9]", "[@/]":  # Codes have digits, and addresses have these marks.
        is_usual = all(re.search(trait, cell) for cell in known)
        having = [end for end in ends if re.search(trait, end)]
        if is_usual and not having and len(below) > 2:
            return True, False
        if (is_usual or is_like_ids) and len(having) == 2:
            return False, not named_ends(ends) and [end[-1] for end in ends] != ["1", "2"]
    if len({len(cell) for cell in (*ends, *known)}) == 1:
        return False, len({(cell.islower(), cell.isalpha()) for cell in (*ends, *known)}) == 1
    return None, False


def _is_above_numbers(first: Row, below: Sequence[Row]) -> bool:
    """Whether the row has only words, which are no IDs, and one of them stands above numbers."""
    if any(map(is_number, first.cells)) or not all(map(is_name, first.cells[:2])):
        return False
    for at, name in enumerate(first.cells[:100]):
        column = [cell for row in below for cell in row.cells[at : at + 1] if cell]
        if is_name(name) and 2 * sum(map(is_number, column)) > len(column):
            return ids(row for row in below if row.cells != first.cells).isdisjoint(first.cells[:2])
    return False


def _shape(cell: str) -> str:
    return re.sub("[0-9]+", "0", cell)


def rows_below(table: list[Row], options: Options) -> list[Row]:
    """Return the edges below a header. A further row of names or units is not silently one."""
    rows = table[1:]
    rule = "".join(rows[0].cells) if rows else ""
    if re.fullmatch("[-=+:]+", rule) and (len(rule) > 2 or not all(rows[0].cells[:2])):
        return rows[1:]  # The header is underlined.
    if len(rows) < 2 or options.id_type is str or rows[0].cells == table[0].cells:
        return rows
    is_suspect = judge(rows, options) == (True, True)
    if is_suspect and says_header(table[0].cells, options):
        is_unit = re.fullmatch(r"(?i)[(\[<].*|id|int(eger|32|64)?|long|str(ing)?", rows[0].cells[0])
        is_suspect = has_numeric_ids(*rows[1:]) and (len(rows) > 3 or bool(is_unit))
    if is_suspect:
        cause = f"{rows[0]} looks like a second header or a row of units; put # before it"
        advice = f"skiprows={rows[0].line} if it is the header", "id_type=str if it is an edge"
        raise ParseError(cause, rows[0].line, *advice)
    return rows


def in_comment(
    lines: list[str],
    dialect: Dialect,
    table: list[Row],
    options: Options,
    guesses: list[ParseError],
) -> Row | None:
    """Find a header in the last comment above the table, as SNAP and NumPy write it."""
    first, width = table[0], usual_width(table)
    line = max((at for at in range(first.line) if lines[at].strip(PADDING)), default=first.line)
    text = lines[line].lstrip(dialect.marks + PADDING).rstrip(PADDING)
    is_comment = lines[line].lstrip(PADDING).startswith(tuple(dialect.marks))
    if not is_comment or options.header is False or judge(table, options) == (True, True):
        return None
    for cells in dialect.cells(text), text.split():
        is_named = says_header(cells, options) or any(i < j for i, j in named_ends(cells))
        is_prose = {"from", "to"} <= set(cells) and "from to" not in " ".join(cells)
        if len(cells) == width and is_named and not is_prose:  # "# edges from x to y" is prose.
            return Row(line, cells)
    if options.header and len(dialect.cells(text)) == width:
        cause = f"{first} was read as the header, but the comment above it could be that"
        guesses.append(Guess(cause, first.line, f"skiprows={first.line} if not", _ADVICE[1]))
    return None
