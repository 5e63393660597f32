"""What every format offers: a file that is cut into parts, each read as blocks of rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

import pyarrow as pa

from ccl_session.graph._reading.columns import Columns
from ccl_session.graph._reading.files import File


class Sign(Enum):
    """Something seen in a block that bears on how all of them are to be read."""

    INTEGER = auto()
    NEGATIVE = auto()
    UNSIGNED = auto()  # Above int64.
    WHOLE_FLOAT = auto()  # 12.0, 1e+05
    FRACTION = auto()  # Any other spelling of a number.
    TEXT = auto()
    TOTAL = auto()  # The text that begins a spreadsheet's last row.
    MARKED_ID = auto()  # Begins as a comment does.
    EDGE_LIKE_COMMENT = auto()
    POINT = auto()
    COMMA = auto()
    POINT_OR_THOUSANDS = auto()
    COMMA_OR_THOUSANDS = auto()
    DIRECTED = auto()
    UNDIRECTED = auto()


@dataclass
class Rows:
    """A block's columns, by role. ``lines`` has each row's line, unless every line is a row."""

    columns: dict[str, pa.Array]
    lines: Any = None
    signs: dict[Sign, tuple[int, str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns["source"])

    def line(self, row: int) -> int:
        return row if self.lines is None else int(self.lines[row])

    def note(self, sign: Sign, column: pa.Array, row: int) -> None:
        """Keeps the first example of a sign. A ``row`` of -1 is none."""
        if row >= 0 and (sign not in self.signs or self.line(row) < self.signs[sign][0]):
            self.signs[sign] = self.line(row), str(column[row].as_py())[:100]


@dataclass(frozen=True)
class Block:
    """``index`` orders a file's blocks, and ``span`` is the number of lines in this one."""

    index: int
    span: int
    digest: int
    rows: Callable[[], Rows]


@dataclass(frozen=True)
class Declared:
    """What a file says of its graph, apart from the edges."""

    directed: bool | None = None
    vertices: range | None = None
    entries: int | None = None
    size_line: int | None = None
    mirror: int = 0  # If not 0, each row also stands for its reverse, with its weight times this.


class Source(Protocol):
    @property
    def file(self) -> File: ...
    @property
    def columns(self) -> Columns: ...
    @property
    def declared(self) -> Declared: ...
    @property
    def first_line(self) -> int: ...
    @property
    def sep(self) -> str | None:
        """``None`` if the file's values have types of their own."""

    def parts(self, workers: int, block_bytes: int) -> list[range]:
        """Shares of the file that can be read at the same time."""

    def blocks(self, part: range, block_bytes: int) -> Iterator[Block]: ...
