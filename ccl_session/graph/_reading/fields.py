"""From a block of text to columns.

A block that is tidy throughout goes to Arrow's CSV reader. That reader forgives broken quotes,
knows no comments and drops the line numbers, so any other block is cut up line by line.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ccl_session.graph._reading.arrays import first_true, joined, to_mask
from ccl_session.graph._reading.columns import Columns
from ccl_session.graph._reading.dialect import PADDING, SPACES, Dialect, escaped
from ccl_session.graph._reading.flaws import Flaw, shown
from ccl_session.graph._reading.source import Rows, Sign

_SHORT_INTEGER = "(?:0|-?[1-9][0-9]{0,17})"
_MAX_TIDY_WIDTH = 200


@dataclass(frozen=True)
class Layout:
    """``header_ends`` are the header's names for the ends, if no edge could be called so.

    With ``attributes``, lines end in a NetworkX dictionary, whose ``attribute`` is column 2.
    """

    dialect: Dialect
    width: int
    columns: Columns
    header_ends: tuple[str, str] | None = None
    attributes: bool = False
    attribute: str | None = None


def read_rows(data: bytes, layout: Layout) -> Rows:
    """``data`` is UTF-8, and each of its lines ends in a line feed."""
    rows = _read_tidy(data, layout)
    if rows is None:
        rows = _read_untidy(data, layout)
    if not pa.types.is_string(rows.columns["source"].type):
        return rows
    if layout.header_ends:  # Files that were joined repeat it.
        source, target = layout.header_ends
        repeats = pc.and_(
            pc.equal(rows.columns["source"], source), pc.equal(rows.columns["target"], target)
        )
        if repeats.true_count:
            kept = np.flatnonzero(~to_mask(repeats))
            columns = {role: column.take(kept) for role, column in rows.columns.items()}
            rows = Rows(columns, kept if rows.lines is None else rows.lines[kept], rows.signs)
    for mark in layout.dialect.comment_marks:
        if mark.encode() in data:
            target_ids = rows.columns["target"]
            rows.note(Sign.MARKED_ID, target_ids, first_true(pc.starts_with(target_ids, mark)))
    return rows


def _read_tidy(data: bytes, layout: Layout) -> Rows | None:
    if layout.attributes or layout.width > _MAX_TIDY_WIDTH or not data:
        return None
    if layout.dialect.sep == SPACES and b"\t" in data:
        if b'"' in data:
            return None
        data = data.replace(b"\t", b" ")
    if layout.dialect.trailing_comment and b"#" in data and re.search(rb" #[ \n]", data):
        return None
    positions = dict(layout.columns.positions)
    whole = pa.array([data], pa.large_binary())
    for id_type in pa.int64(), pa.string():
        if pc.match_substring_regex(whole, _tidy_pattern(layout, id_type))[0].as_py():
            break
    else:
        return None
    types = {
        str(position): id_type if role in ("source", "target") else pa.string()
        for role, position in positions.items()
    }
    table = csv.read_csv(
        pa.py_buffer(data),
        csv.ReadOptions(
            use_threads=False,
            block_size=len(data) + 1,
            column_names=[str(position) for position in range(layout.width)],
        ),
        csv.ParseOptions(delimiter=layout.dialect.sep),
        csv.ConvertOptions(column_types=types, include_columns=list(types), check_utf8=False),
    )
    columns = {role: table[str(i)].combine_chunks() for role, i in positions.items()}
    for role, column in columns.items():
        if pa.types.is_string(column.type):
            columns[role] = pc.utf8_trim(column, PADDING)
    if id_type == pa.string() and first_true(pc.equal(columns["source"], "")) >= 0:
        return None  # Perhaps an empty row.
    return Rows(columns)


def _tidy_pattern(layout: Layout, id_type: pa.DataType) -> str:
    """Lines of one width, on which Arrow and ``Dialect`` agree. It is matched against bytes."""
    dialect = layout.dialect
    sep, marks = escaped(dialect.sep), escaped(dialect.comment_marks + "`")
    blanks = "".join(rf"\x{byte:02x}" for byte in {c.encode()[0] for c in PADDING})
    quoted = r'"(?:[^"\n]|"")*"'
    other = rf'(?:[^"{sep}\n]{"+" if dialect.sep == SPACES else "*"}|{quoted})'
    first = rf'(?:[^"{sep}\n{marks}{blanks}][^"{sep}\n]*|{quoted})'
    fields = [first, *[other] * (layout.width - 1)]
    if id_type == pa.int64():
        gap = "" if dialect.sep == SPACES else " *"
        for role, position in layout.columns.positions:
            if role in ("source", "target"):
                fields[position] = f'(?:{gap}{_SHORT_INTEGER}|"{_SHORT_INTEGER}")'
    return rf"\A(?:{sep.join(fields)}\n)*\z"


def _read_untidy(data: bytes, layout: Layout) -> Rows:
    dialect = layout.dialect
    raw = pc.split_pattern(pa.array([data], pa.binary()).cast(pa.string()), "\n").flatten()[:-1]
    lines = pc.utf8_trim(raw, dialect.edge_padding)
    is_comment = to_mask(pc.starts_with(lines, "```"))
    for mark in dialect.comment_marks:
        is_comment |= to_mask(pc.starts_with(lines, mark))
    is_row = ~is_comment & to_mask(pc.not_equal(pc.utf8_trim(lines, PADDING + dialect.sep), ""))
    if layout.attributes:
        lines = _without_attributes(lines, layout)
    if dialect.trailing_comment and b" #" in data.replace(b"\t", b" "):
        lines = pc.replace_substring_regex(lines, dialect.trailing_comment, r"\1")

    has_quotes = b'"' in data
    # Python is slow at quotes, and often only an empty line or a comment kept Arrow from them.
    rows = _read_tidy(joined(lines.filter(is_row), "\n") + b"\n", layout) if has_quotes else None
    if rows is not None:
        rows.lines = np.flatnonzero(is_row)
    else:
        quoted: dict[int, list[str]] = {}
        if has_quotes:
            has_quote = is_row & to_mask(pc.match_substring(lines, '"'))
            quoted, continued = _split_quoted(lines, raw, np.flatnonzero(has_quote), dialect)
            is_row &= ~(has_quote | continued)
            is_comment &= ~continued
        records, numbers = _records(lines, np.flatnonzero(is_row), quoted, dialect)
        _check_widths(records, numbers, raw, layout)
        columns = {
            role: pc.utf8_trim(pc.list_element(records, position), PADDING)
            for role, position in layout.columns.positions
        }
        rows = Rows(columns, numbers)
    _note_edge_like_comment(rows, lines, np.flatnonzero(is_comment), layout)
    return rows


def _records(
    lines: pa.Array, numbers: Any, quoted: dict[int, list[str]], dialect: Dialect
) -> tuple[pa.Array, Any]:
    """The fields and line numbers of these lines and of the quoted records, in order."""
    if dialect.sep == SPACES:
        records = pc.ascii_split_whitespace(lines.take(numbers))
    else:
        records = pc.split_pattern(lines.take(numbers), dialect.sep)
    if not quoted:
        return records, numbers
    numbers = np.concatenate([numbers, list(quoted)])
    records = pa.concat_arrays([records, pa.array(list(quoted.values()), records.type)])
    order = np.argsort(numbers, kind="stable")
    return records.take(order), numbers[order]


def _without_attributes(lines: pa.Array, layout: Layout) -> pa.Array:
    dialect = layout.dialect
    if layout.attribute is not None:
        key = rf"\{{(?:.*, )?'{escaped(layout.attribute)}': (?:np\.\w+\()?([^,)}} ]+).*\}}$"
        lines = pc.replace_substring_regex(lines, key, r"\1")
    return pc.replace_substring_regex(lines, dialect.attributes, "")


def _split_quoted(
    lines: pa.Array, raw: pa.Array, numbers: Any, dialect: Dialect
) -> tuple[dict[int, list[str]], Any]:
    """The records that begin on these lines, and a mask of the lines that continue one."""
    records = {}
    continued = np.zeros(len(lines), bool)
    all_lines: list[str] = []
    for number, line in zip(numbers.tolist(), lines.take(numbers).to_pylist(), strict=True):
        if continued[number]:
            continue
        fields = dialect.split(line)
        if fields is None:
            all_lines = all_lines or raw.to_pylist()
            fields, last = dialect.read_record(all_lines, number)
            continued[number + 1 : last + 1] = True
        if any(fields):
            records[number] = fields
    return records, continued


def _check_widths(records: pa.Array, numbers: Any, raw: pa.Array, layout: Layout) -> None:
    widths = pc.list_value_length(records).to_numpy()
    is_wrong = widths < layout.width
    if (widths > layout.width).any():
        extra = pc.list_slice(records, layout.width)
        is_filled = to_mask(pc.not_equal(pc.utf8_trim(extra.flatten(), PADDING), ""))
        is_wrong[pc.list_parent_indices(extra).to_numpy()[is_filled]] = True
    if not is_wrong.any():
        return
    row = int(is_wrong.argmax())
    line, width = int(numbers[row]), int(widths[row])
    text = shown(raw[line].as_py())
    if layout.attribute is not None and width == 2:
        raise Flaw(f"the edge {text} has no attribute {layout.attribute!r}", line)
    hint = "; a field that holds the separator needs quotes" if width > layout.width else ""
    raise Flaw(
        f"{text} has {width} field{'s' * (width != 1)}, where the other rows have "
        f"{layout.width}, separated by {layout.dialect}{hint}",
        line,
    )


def _note_edge_like_comment(rows: Rows, lines: pa.Array, comments: Any, layout: Layout) -> None:
    for number in comments[:1000].tolist():
        line = lines[number].as_py()
        if is_edge_like(line, layout):
            rows.signs[Sign.EDGE_LIKE_COMMENT] = number, line[:100]
            return


def is_edge_like(comment: str, layout: Layout) -> bool:
    """Whether a comment could be an edge from an ID such as ``#python``."""
    is_word = re.match(r"[^`]\w", comment) is not None
    return is_word and len(layout.dialect.split(comment) or ()) == layout.width
