"""The first rows of a text file, and the separator that they show."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from ccl_session.graph._reading.columns import named_ends
from ccl_session.graph._reading.dialect import SPACES, Dialect, Row
from ccl_session.graph._reading.errors import Guess, ParseError

_NUMBER = re.compile(r"[-+]?[.,]?[0-9][0-9.,\xa0\u202f]*(?:[eE][-+]?[0-9]+)?")
_WORD = re.compile(r"(?s)(?!\d+-\d+-\d+T\d).*[^\W\d]")
MISSING = {"na", "n/a", "nan", "null", "none", "nil", "inf", "true", "false"}


def usual_width(rows: Sequence[Row]) -> int:
    """Return the commonest number of cells, without the empty ones that end every row."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    used = max((at + 1 for row in rows for at, cell in enumerate(row.cells) if cell), default=0)
    return max(min(max(widths, key=widths.__getitem__, default=0), used), 2)


def ids(rows: Iterable[Row]) -> set[str]:
    """Collect the cells where the source and the target usually are."""
    return {cell for row in rows for cell in row.cells[:2] if cell}


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_name(cell: str) -> bool:
    return bool(re.match(r"\W*[^\W\d]", cell)) and cell.casefold() not in MISSING


def kinds(cells: Iterable[str]) -> set[tuple[bool, bool]]:
    """Sort cells into numbers, words, and all else, such as dates."""
    return {(is_number(cell), not is_number(cell) and bool(_WORD.match(cell))) for cell in cells}


def has_numeric_ids(*rows: Row) -> bool:
    return bool(ids(rows)) and all(map(is_number, ids(rows)))


def find_separator(head: bytes, comment_marks: str, guesses: list[ParseError]) -> str:
    """Choose the separator that cuts the most rows into a table."""
    samples = {s: Dialect(s, comment_marks).rows(head) for s in "\t;|, " if s not in comment_marks}
    widths = {sep: usual_width(rows) for sep, rows in samples.items()}
    tables = {sep: [row for row in rows if row.fits(widths[sep])] for sep, rows in samples.items()}

    def is_incidental(sep: str) -> bool:
        """Tabs may pad the fields after commas, and commas may be the weights' decimal marks."""
        if sep == "\t":
            return all(cell[-1:] in ",;|" for row in tables[sep] for cell in row.cells[:-1])
        return sep == "," and any(
            all(at > 1 and is_number(c) for r in rows for at, c in enumerate(r.cells) if "," in c)
            for other, rows in tables.items()
            if other != sep and len(rows) >= len(tables[sep])
        )

    def score(sep: str) -> tuple[int, ...]:
        rows, table = samples[sep], tables[sep]
        has_header = any(named_ends(row.cells, surely=True) for row in table[:5])
        has_numbers = 2 * sum(map(has_numeric_ids, table)) > len(rows)
        is_common = 2 * sum(len(row.cells) > 1 for row in rows) >= len(rows)
        # Spaces are also found within IDs, so they count only when nothing else does.
        is_mark = sep != SPACES and (has_header or is_common)
        return has_header, is_common and not is_incidental(sep), has_numbers, is_mark, len(table)

    scores = {sep: score(sep) for sep in tables}
    best, *tied = [sep for sep in scores if scores[sep] == max(scores.values())]
    if not (table := tables[best]):
        return SPACES
    if best == "\t":  # Some rows may have spaces in place of tabs, but a title is not one of them.
        rows = [row for row in tables[SPACES] if row.line >= table[0].line or has_numeric_ids(row)]
        return SPACES if len(rows) > len(table) and widths[SPACES] >= widths[best] else best
    if tied:
        cause = f"both {best!r} and {tied[0]!r} could separate the fields"
        advice = f"sep={best!r}", f"sep={tied[0]!r}"
        if tied != [","] or b", " not in head:  # In "Lee, Ann;Bo", the comma reads as punctuation.
            raise ParseError(cause, table[0].line, *advice)
        guesses.append(Guess(f"{cause}, and {best!r} was taken", table[0].line, *advice))
    return best
