"""The first lines of a text file, from which its layout is learned."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ccl_session.graph._reading.dialect import PADDING, SPACES, Dialect
from ccl_session.graph._reading.encoding import checked_utf8, whole_lines, with_line_feeds
from ccl_session.graph._reading.files import File
from ccl_session.graph._reading.flaws import Flaw

SAMPLE_ROWS = 200
MAX_PREAMBLE_BYTES = 1 << 23
MAX_PREAMBLE_LINES = 200_000
_SAMPLE_BYTES = 1 << 18
_NUMBER = re.compile(r"[-+]?[.,]?[0-9][0-9.,\xa0\u202f]*(?:[eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Record:
    line: int
    cells: list[str]

    @property
    def ends(self) -> list[str]:
        """Where the source and the target usually are."""
        return self.cells[:2]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def fits(self, width: int) -> bool:
        return len(self.cells) >= width and not any(self.cells[width:])


@dataclass(frozen=True)
class Head:
    """``offsets`` has the byte at which each line begins, and one more for the end."""

    lines: list[str]
    offsets: list[int]

    @classmethod
    def of(cls, file: File, encoding: str | None, comment_marks: str) -> Head:
        lines: list[str] = []
        offsets = [0]
        rows = row_bytes = 0
        dialect = Dialect(SPACES, comment_marks)
        with file.open() as stream:
            pieces = whole_lines(stream, encoding, 1 << 16)
            for raw in (line for piece in pieces for line in piece.splitlines(keepends=True)):
                try:
                    line = checked_utf8(with_line_feeds(raw), encoding, comment_marks).decode()[:-1]
                except Flaw as flaw:
                    raise Flaw(flaw.cause, len(lines)) from None
                lines.append(line)
                offsets.append(offsets[-1] + len(raw))
                if line.strip(PADDING) and not dialect.is_comment(line):
                    rows += 1
                    row_bytes += len(raw)
                if rows == SAMPLE_ROWS or (rows > 2 and row_bytes > _SAMPLE_BYTES):
                    break
                if len(lines) > MAX_PREAMBLE_LINES or offsets[-1] > MAX_PREAMBLE_BYTES:
                    if rows > 2:
                        break
                    raise Flaw(
                        f"no edges begin within the limit of {MAX_PREAMBLE_LINES:,} lines or "
                        f"{MAX_PREAMBLE_BYTES:,} bytes",
                        len(lines) - 1,
                    )
        return cls(lines, offsets)

    def records(self, dialect: Dialect, start: int) -> list[Record]:
        """All but comments and empty rows. A record with broken quotes is a single cell."""
        records = []
        line = start
        while line < len(self.lines):
            text, last = self.lines[line].strip(dialect.edge_padding), line
            if text and not dialect.is_comment(text) and not text.startswith("```"):
                if dialect.trailing_comment and "#" in text and len(text) < 1000:
                    text = re.sub(dialect.trailing_comment, r"\1", text)
                cells = dialect.split(text) or [text]
                if cells == [text]:
                    with suppress(Flaw):
                        cells, last = dialect.read_record(self.lines, line)
                if any(cells):
                    records.append(Record(line, cells))
            line = last + 1
        return records


def usual_width(records: Sequence[Record]) -> int:
    """The commonest number of cells, without the empty ones that end every row."""
    widths = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    width = max(widths, key=widths.__getitem__, default=1)
    while width > 2 and not any(any(r.cells[width - 1 : width]) for r in records):
        width -= 1
    return width


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def are_numbers(cells: Iterable[str]) -> bool:
    """Whether there are cells, and all but the empty ones are numbers."""
    filled = [cell for cell in cells if cell]
    return bool(filled) and all(map(is_number, filled))
