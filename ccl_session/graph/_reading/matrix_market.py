"""The banner and the size line of a Matrix Market file."""

from __future__ import annotations

import re

from ccl_session._advice import Advice, AdviceText
from ccl_session.graph._reading.columns import Columns
from ccl_session.graph._reading.dialect import SPACES, Dialect
from ccl_session.graph._reading.fields import Layout
from ccl_session.graph._reading.flaws import Flaw, shown
from ccl_session.graph._reading.head import Head
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.source import Declared

MAX_ENTRIES = 1 << 40
# A declared vertex costs memory though it takes no room in the file.
MAX_ISOLATED_VERTICES = 50_000_000

_BANNER = re.compile(r"\s*%{1,2}\s*MatrixMarket\s+(?=matrix\b|vector\b)", re.IGNORECASE)
_VALUES = {"pattern": 0, "integer": 1, "real": 1, "double": 1, "complex": 2}
_MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


def banner_line(head: Head) -> int | None:
    for number, line in enumerate(head.lines):
        if _BANNER.match(line) or line.lower().startswith("%%matrixmarket"):
            return number
        if line.strip() and not line.lstrip().startswith(("%", "#")):
            break
    return None


def describe(head: Head, banner: int, options: Options) -> tuple[Layout, Declared, int]:
    """Also gives the line at which the entries begin."""
    words = _BANNER.sub("", head.lines[banner]).lower().split()
    if words[:2] == ["matrix", "array"]:
        raise Flaw("this is a dense matrix; only Matrix Market's coordinate form is read", banner)
    if (
        len(words) != 4
        or words[:2] != ["matrix", "coordinate"]
        or words[2] not in _VALUES
        or words[3] not in _MIRRORS
    ):
        raise Flaw(
            f"the banner has {shown(' '.join(words))} in place of 'matrix coordinate', "
            f"one of {list(_VALUES)} and one of {list(_MIRRORS)}",
            banner,
        )
    dialect = Dialect(SPACES, "%#")
    records = head.records(dialect, banner + 1)
    if not records:
        raise Flaw("no size line follows the Matrix Market banner", banner)
    size_line = records[0].line
    vertices, entries = _size(records[0].cells, size_line)

    values, mirror = _VALUES[words[2]], _MIRRORS[words[3]]
    directed = mirror != 1 if options.directed is None else options.directed
    declared = Declared(
        directed, range(1, vertices + 1), entries, size_line, mirror if directed else 0
    )
    columns = _columns(values, options, banner)
    if mirror == -1 and not directed and columns.has("weight"):
        raise Flaw(
            "a skew-symmetric matrix has opposite weights, so it needs directed=True", banner
        )
    # Collections have pattern files with further columns, such as times.
    width = len(records[1].cells) if not values and len(records) > 1 else 2 + values
    return Layout(dialect, max(width, 2), columns), declared, size_line + 1


def _size(cells: list[str], line: int) -> tuple[int, int]:
    text = shown(" ".join(cells))
    if len(cells) != 3 or not all(re.fullmatch("[0-9]+", cell) for cell in cells):
        raise Flaw(f"the size line is {text} in place of rows, columns and entries", line)
    if any(float(cell) > MAX_ENTRIES for cell in cells):
        raise Flaw(f"the declared size {text} is over the limit of {MAX_ENTRIES:,}", line)
    rows, columns, entries = (int(float(cell)) for cell in cells)
    if rows != columns:
        raise Flaw(f"the matrix is {rows} x {columns}, but a graph's is square", line)
    if rows - 2 * entries > MAX_ISOLATED_VERTICES:
        raise Flaw(
            f"the declared size has {rows:,} vertices for {entries:,} entries, which is over "
            f"the limit of {MAX_ISOLATED_VERTICES:,} isolated vertices",
            line,
        )
    return rows, entries


def _columns(values: int, options: Options, banner: int) -> Columns:
    source, target, weight = options.columns.values()
    if options.id_type is str:
        raise Flaw("Matrix Market's vertices are integers, so id_type=str does not apply", banner)
    if source not in (None, 0, 1) or target not in (None, 0, 1) or source == target is not None:
        raise Flaw(f"Matrix Market's ends are columns 0 and 1, not {source=} and {target=}", banner)
    positions = [("source", 0), ("target", 1)]
    if source == 1 or target == 0:
        positions = [("source", 1), ("target", 0)]
    if weight is False or (weight is None and not values):
        return Columns(tuple(positions), named=False)
    if values == 2:
        advice = Advice("; pass {} for the edges alone", "weight", False)
        raise Flaw(AdviceText("complex values are no weights", advice), banner)
    if not values or not (weight is True or weight in (None, 2, "weight")):
        has = "its values in column 2" if values else "a pattern and no values"
        raise Flaw(f"there is no column for {weight=}: the matrix has {has}", banner)
    return Columns((*positions, ("weight", 2)), named=False)
