"""Telling a title, a header and the first edge apart."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ccl_session._advice import Advice, AdviceText
from ccl_session.graph._reading.columns import matches, named_ends, names_a_vertex
from ccl_session.graph._reading.flaws import Flaw, shown
from ccl_session.graph._reading.head import Record, are_numbers, is_number, usual_width
from ccl_session.graph._reading.options import Options

_MAX_TITLE_ROWS = 20
# So many rows of numbers make a row of words above them suspect.
_TELLING_ROWS = 3
_MISSING = {"na", "n/a", "nan", "null", "none", "nil", "inf", "true", "false"}
_RULE = re.compile(r"[-=+:]*")
_UNIT = re.compile(r"[(\[<].*[)\]>]|id|int(eger|32|64)?|long|str(ing)?|text", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    """``top`` is the last record above the edges. ``rows`` are the edges of the sample."""

    header: Record | None
    top: Record | None
    rows: Sequence[Record]
    width: int


def find_table(records: Sequence[Record], options: Options) -> Table:
    if options.header is not False:
        for index in range(min(len(records), _MAX_TITLE_ROWS)):
            if _is_evident_header(records, index, options):
                return _below_header(records, index, options)
    width = usual_width(records)
    start = next((i for i, row in enumerate(records) if row.fits(width) and row.filled > 1), None)
    if start is None:
        raise Flaw(
            AdviceText(
                f"{_shown(records[0])} has no source and target",
                Advice("; if the fields have an unusual separator, give it with {}", "sep"),
            ),
            records[0].line,
        )
    titles, first, below = records[:start], records[start], records[start + 1 :]
    all_edges = Table(None, None, records, width)  # Reading them says what is wrong with any.
    if any(_is_edge(title, records[start:]) for title in titles):
        return all_edges
    if titles and options.header is not False and any(map(is_number, first.cells)):
        _refuse_short_header(titles[-1], width)
    is_header = options.header
    if is_header is None:
        is_header = _is_header(first, [record for record in below if record.fits(width)])
    if is_header is None:
        raise Flaw(
            AdviceText(
                f"{_shown(first)} could be a header or an edge; ",
                Advice("say which with {} or False, or ", "header", True),
                "put # before it if it is a title",
            ),
            first.line,
        )
    if is_header:
        return _below_header(records, start, options)
    # Without a header, only words above numbers can be told from a broken edge.
    if titles and are_numbers(first.ends) and all(map(_has_only_words, titles)):
        return Table(None, titles[-1], records[start:], width)
    return all_edges


def says_header(cells: Sequence[str], options: Options) -> bool:
    """Whether these are the names that the caller asked for, or the usual ones for the ends."""
    wanted = options.column_names
    has_wanted = bool(wanted) and all(matches(name, cells) for name in wanted)
    return has_wanted or bool(named_ends(cells, surely=True))


def _is_evident_header(records: Sequence[Record], index: int, options: Options) -> bool:
    """Whether a row is so plainly the header that the rows above it must be titles."""
    titles, record, below = records[:index], records[index], records[index + 1 :]
    if says_header(record.cells, options):
        if any(says_header(row.cells, options) and row.cells != record.cells for row in below[:2]):
            return False  # As in the title "Flights from A to B".
    elif not titles or not _parts_titles_from_edges(titles, record, below):
        return False
    width = _named_width(record, below)
    is_table = 2 * sum(row.fits(width) for row in below) >= len(below)
    return is_table and not any(_is_edge(title, below) for title in titles)


def _named_width(header: Record, below: Sequence[Record]) -> int:
    """Unnamed columns at the end count only if they have content."""
    named = max(i for i, name in enumerate(header.cells) if name) + 1
    return max(named, min(len(header.cells), usual_width(below)))


def _below_header(records: Sequence[Record], index: int, options: Options) -> Table:
    header, rows = records[index], records[index + 1 :]
    width = _named_width(header, rows)
    if rows and all(map(_RULE.fullmatch, rows[0].cells)):
        return Table(header, rows[0], rows[1:], width)
    if len(rows) > 1 and options.id_type is not str and rows[0].cells != header.cells:
        _refuse_second_header(rows[0], rows[1:], is_sure=says_header(header.cells, options))
    return Table(header, header, rows, width)


def _refuse_second_header(first: Record, below: Sequence[Record], *, is_sure: bool) -> None:
    """``is_sure`` tells that the row above is a header, and no title."""
    if is_sure:
        is_suspect = _have_numeric_ends(below) and (
            len(below) >= _TELLING_ROWS or all(map(_UNIT.fullmatch, first.ends))
        )
    else:
        is_suspect = _differs_in_type(first, below) or bool(named_ends(first.cells))
        is_suspect = is_suspect and _is_header(first, below) is True
    if is_suspect and all(map(_could_be_name, first.ends)):
        raise Flaw(
            AdviceText(
                f"{_shown(first)} looks like a second header or a row of units; put # before "
                "whichever row is not the header",
                Advice(", or pass {}str if this one is an edge", "id_type"),
            ),
            first.line,
        )


def _is_edge(record: Record, below: Sequence[Record]) -> bool:
    """Whether a row above the table is rather a damaged part of it."""
    if are_numbers(record.ends):
        return True
    words = {cell for cell in _ids(below) if cell and not is_number(cell)}
    return len(record.cells) <= usual_width(below) + 1 and not words.isdisjoint(record.ends)


def _parts_titles_from_edges(
    titles: Sequence[Record], record: Record, below: Sequence[Record]
) -> bool:
    if not _differs_in_type(record, below) or _differs_in_type(below[0], below[1:]):
        return False
    if record.line > titles[-1].line + 1 and below[0].line == record.line + 1:
        return True  # An empty line sets them apart.
    if any(is_number(cell) for title in titles for cell in title.cells[2:]):
        return False  # Edges with weights, above one whose weight is a word.
    if all(map(names_a_vertex, record.ends)) or named_ends(record.cells):
        return True
    return all(
        not all(title.ends)
        or not title.fits(len(record.cells))
        or title.cells[0].endswith(":")
        or (" " in title.cells[0] and _have_numeric_ends(below))
        for title in titles
    )


def _has_only_words(title: Record) -> bool:
    return all(_could_be_name(cell) for cell in title.ends if cell) or not re.search(
        r"\w", "".join(title.cells)
    )


def _refuse_short_header(record: Record, width: int) -> None:
    if named_ends(record.cells) or 1 < record.filled == len(record.cells) == width - 1:
        raise Flaw(
            AdviceText(
                f"{_shown(record)} looks like a header, but has {len(record.cells)} names for "
                f"{width} columns; quote any fields that hold the separator, or mend the header",
                Advice(", or pass {} to skip it", "header", False),
            ),
            record.line,
        )


def _is_header(first: Record, below: Sequence[Record]) -> bool | None:
    """``None`` if the sample does not tell."""
    below = [row for row in below if row.cells != first.cells]
    ends, ids = first.ends, _ids(below)
    if not below or any(end.casefold() in _MISSING for end in ends):
        return False
    if not ends[0]:
        return below[0].cells[0] in ("0", "1")  # Over a data frame's index.
    if are_numbers(ends) or any(end in ids for end in ends if not is_number(end)):
        return False
    if _differs_in_type(first, below):
        return True
    is_like_the_ids = set(map(_shape, ends)) <= set(map(_shape, ids))
    if is_like_the_ids and all(re.search("[0-9]", end) for end in ends):
        return False
    is_telling = len(below) >= _TELLING_ROWS
    if any(map(is_number, first.cells)) or not all(map(_could_be_name, ends)):
        # As for the title "Graph 1" above integers, or "Export 2024-01-02" above names.
        kinds = set(map(_kind, ids))
        is_odd = len(kinds) == 1 and not kinds.issuperset(map(_kind, ends))
        is_title = _differs_in_type(below[0], below[1:])
        return None if (is_odd and is_telling) or is_title else False
    if all(map(names_a_vertex, ends)) or (named_ends(ends) and not is_like_the_ids):
        return True
    for trait in "[0-9]", "[@/]":  # Of codes and addresses.
        if all(re.search(trait, cell) for cell in ids):
            having = [end for end in ends if re.search(trait, end)]
            if not having and is_telling:
                return True
            if len(having) == 2 and [end[-1] for end in ends] not in (["0", "1"], ["1", "2"]):
                return False
    return False if len({len(cell) for cell in (*ends, *ids)}) == 1 else None


def _could_be_name(cell: str) -> bool:
    return bool(re.match(r"\W*[^\W\d]", cell)) and cell.casefold() not in _MISSING


def _differs_in_type(first: Record, below: Sequence[Record]) -> bool:
    """Whether the row has only words, which are no IDs, and one stands above numbers."""
    if any(map(is_number, first.cells)) or not all(map(_could_be_name, first.ends)):
        return False
    for position, name in enumerate(first.cells[:100]):
        column = [cell for row in below for cell in row.cells[position : position + 1] if cell]
        if _could_be_name(name) and 2 * sum(map(is_number, column)) > len(column):
            return _ids([row for row in below if row.cells != first.cells]).isdisjoint(first.ends)
    return False


def _ids(rows: Sequence[Record]) -> set[str]:
    return {cell for row in rows for cell in row.ends}


def _have_numeric_ends(rows: Sequence[Record]) -> bool:
    return are_numbers(_ids(rows))


def _shape(cell: str) -> str:
    return re.sub("[0-9]+", "0", cell)


def _kind(cell: str) -> str:
    return "number" if is_number(cell) else "word" if re.search(r"[^\W\d]", cell) else "other"


def _shown(record: Record) -> str:
    return f"the row {shown(' | '.join(record.cells))}"
