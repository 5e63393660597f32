"""The banner and the size line of a Matrix Market file."""

from __future__ import annotations

import re
from dataclasses import replace

from ccl_session.graph._reading.columns import choose
from ccl_session.graph._reading.dialect import SPACES, Dialect, Row
from ccl_session.graph._reading.errors import ParseError, shown
from ccl_session.graph._reading.options import Options

MAX_ENTRIES = 1 << 40
#: A declared vertex costs memory though it takes no room in the file.
MAX_ISOLATED_VERTICES = 50_000_000
#: Its groups are the comments above the banner, and the banner's words.
BANNER = re.compile(
    rb"(?i)((?:[ \t]*+(?:[#%].*)?\n)*?)[ \t]*%(?:%|(?=.* matrix )) *MatrixMarket(.*)"
)
_VALUES = {"pattern": 0, "integer": 1, "unsigned-integer": 1, "real": 1, "double": 1, "complex": 2}
_MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


class Matrix:
    """What the banner and the size line declare. With no banner, the matrix is a general one."""

    dialect = Dialect(SPACES, "%#")

    def __init__(self, head: bytes, options: Options) -> None:
        banner, rows = BANNER.match(head), self.dialect.rows(head)
        line = banner[1].count(b"\n") if banner else None
        width = max(len(rows[1].cells), 2) if len(rows) > 1 else 2
        values, mirror = _read_banner(banner[2].decode(), line) if banner else (width - 2, 0)
        if not rows:
            raise ParseError("no size line follows the Matrix Market banner", line)
        self.size_line, (self.vertices, self.entries) = rows[0].line, _read_size(rows[0])
        # Collections have pattern files with further columns, such as times.
        self.width = 2 + values if values else width
        self.directed = mirror != 1 if options.directed is None else options.directed
        #: If not 0, each entry also stands for its reverse, with its weight times this.
        self.mirror = mirror if self.directed else 0

        weight, is_weighted = options.weight, values > 0 and options.weight is not False
        if options.id_type is str or not {options.source, options.target} <= {None, 0, 1}:
            raise ParseError("Matrix Market's vertices are the integers in columns 0 and 1", line)
        if options.columns.get("weight") not in (None, 2, "weight") or (weight and not values):
            has = "its values in column 2" if values else "a pattern and no values"
            raise ParseError(f"there is no column for {weight=}: the matrix has {has}", line)
        if is_weighted and values > 1:
            raise ParseError("complex values are no weights", line, "weight=False to ignore them")
        if is_weighted and mirror == -1 and not self.directed:
            raise ParseError("a skew-symmetric matrix has opposite weights", line, "directed=True")
        self.columns = choose([], 3, replace(options, weight=2 if is_weighted else None), line)


def _read_banner(text: str, line: int | None) -> tuple[int, int]:
    match text.lower().split():
        case ["matrix", "coordinate", field, symmetry] if field in _VALUES and symmetry in _MIRRORS:
            return _VALUES[field], _MIRRORS[symmetry]
        case ["matrix", "array", *_]:
            raise ParseError("this is a dense matrix; only the coordinate form is read", line)
    wanted = f"'matrix coordinate', one of {list(_VALUES)} and one of {list(_MIRRORS)}"
    raise ParseError(f"the banner has {shown(text.strip())} in place of {wanted}", line)


def _read_size(row: Row) -> tuple[int, int]:
    size = shown(" ".join(row.cells))
    if not re.fullmatch("[0-9]+ [0-9]+ [0-9]+", " ".join(row.cells)):
        raise ParseError(f"the size line is {size} in place of rows, columns and entries", row.line)
    rows, columns, entries = map(float, row.cells)
    if max(rows, columns, entries) > MAX_ENTRIES:
        raise ParseError(f"the size {size} is over the limit of {MAX_ENTRIES:,}", row.line)
    if rows != columns:
        raise ParseError(f"the matrix is {rows:.0f} x {columns:.0f}, and not square", row.line)
    if rows - 2 * entries > MAX_ISOLATED_VERTICES:
        limit = f"the limit of {MAX_ISOLATED_VERTICES:,} isolated vertices"
        raise ParseError(f"the size {size} is over {limit}", row.line)
    return int(rows), int(entries)
