"""Which character separates a file's fields."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ccl_session._advice import Advice, AdviceText
from ccl_session.graph._reading.columns import named_ends
from ccl_session.graph._reading.dialect import SPACES, Dialect
from ccl_session.graph._reading.flaws import Flaw, shown
from ccl_session.graph._reading.head import Head, Record, are_numbers, is_number, usual_width

_CANDIDATES = "\t;|," + SPACES


@dataclass(frozen=True)
class _Reading:
    """The head as one separator cuts it. ``table`` has the rows of the usual width."""

    dialect: Dialect
    records: list[Record]
    table: list[Record]
    width: int

    @classmethod
    def of(cls, head: Head, dialect: Dialect, start: int) -> _Reading:
        records = head.records(dialect, start)
        width = max(usual_width(records), 2)
        return cls(dialect, records, [r for r in records if r.fits(width)], width)

    @property
    def has_header(self) -> bool:
        return any(named_ends(record.cells, surely=True) for record in self.table[:5])

    @property
    def has_numeric_ends(self) -> bool:
        return 2 * sum(are_numbers(r.ends) for r in self.table) > len(self.records)

    @property
    def is_common(self) -> bool:
        cut = sum(len(record.cells) > 1 for record in self.records)
        return 2 * cut >= len(self.records) > 0

    def has_commas_only_in_numbers(self, first: int) -> bool:
        return all(
            "," not in cell or (position >= first and is_number(cell))
            for record in self.table
            for position, cell in enumerate(record.cells)
        )


def find_separator(head: Head, comment_marks: str, start: int) -> str:
    readings = {
        sep: _Reading.of(head, Dialect(sep, comment_marks), start)
        for sep in _CANDIDATES
        if sep not in comment_marks
    }
    spaces = readings[SPACES]
    headed = [reading for reading in readings.values() if reading.has_header]
    left = [r for r in headed if r is not spaces] or headed
    left = left or [reading for reading in readings.values() if reading.is_common]
    left = [r for r in left if not _is_explained_away(r, readings, head)] or left
    if any(reading.has_numeric_ends for reading in left):
        left = [reading for reading in left if reading.has_numeric_ends]
    # Spaces are also found within IDs, so they count only when nothing else does.
    left = [reading for reading in left if reading is not spaces] or [spaces]
    most = max(len(reading.table) for reading in left)
    best, *tied = [reading for reading in left if len(reading.table) == most]
    tied = [reading for reading in tied if not _is_punctuation(reading, head)]
    if tied and most and best.dialect.sep != "\t":
        line = best.table[0].line
        raise Flaw(
            AdviceText(
                f"both {best.dialect} and {tied[0].dialect} could separate the fields of "
                f"{shown(head.lines[line])}",
                Advice("; choose with {}", "sep"),
            ),
            line,
        )
    if best.dialect.sep == "\t" and best.table and spaces.width >= best.width:
        # Some rows have spaces in place of tabs. A title above them all is not one of those.
        rows = [r for r in spaces.table if r.line >= best.table[0].line or are_numbers(r.ends)]
        return SPACES if len(rows) > most else "\t"
    return best.dialect.sep


def _is_explained_away(reading: _Reading, readings: dict[str, _Reading], head: Head) -> bool:
    """Whether the character is there for another reason than to separate."""
    lines = [head.lines[record.line].strip() for record in reading.records]
    if reading.dialect.sep == "\t":  # Padding after commas.
        return not any(re.search(r"[^,;|\t]\t", line) for line in lines)
    if reading.dialect.sep != ",":
        return False
    return any(
        all(map(other.dialect.has_attributes, lines))
        or (len(other.table) >= len(reading.table) and other.has_commas_only_in_numbers(2))
        for other in readings.values()
        if other is not reading and other.is_common
    )


def _is_punctuation(reading: _Reading, head: Head) -> bool:
    """Commas as in ``Lee, Ann;Ray, Bo;0,5``."""
    text = "\n".join(head.lines[record.line] for record in reading.table)
    other_use = re.search(r"(?<![0-9]),(?! )|,(?![ 0-9])|[;|] ", text)
    return reading.dialect.sep == "," and ", " in text and not other_use
