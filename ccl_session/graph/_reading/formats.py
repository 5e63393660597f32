"""Telling edge lists from the other forms in which a graph is saved."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import inf

from ccl_session.graph._reading.columns import words
from ccl_session.graph._reading.dialect import Row
from ccl_session.graph._reading.errors import Guess, ParseError, shown
from ccl_session.graph._reading.options import Options
from ccl_session.graph._reading.sample import ids, is_number, kinds

_RELATION = r"\b(rel\b|relation|predicate|interaction)"
_AS_EDGES = "format='edgelist' if every row is an edge"
_BINARY_FORMATS = {
    "an Excel workbook": rb"\xd0\xcf\x11\xe0",
    "an Arrow or Feather file": rb"ARROW1",
    "a tar archive": rb"(?s).{257}ustar(\0|  \0)",
    "a Parquet file, packed or given as text": rb"PAR1\x15",
    "a NumPy array": rb"\x93NUMPY",
}
_TEXT_FORMATS = {
    "XML, GraphML or HTML": r"<(\?xml|!doctype|html|graphml|gexf)\b",
    "JSON": r'[\[{]\s*$|\{\s*"[^"]*"\s*:|\[\s*[\[{]|\[\s*("[^"]*"|-?\d+)\s*,',
    "GML": r'graph\s*\[|graph$|creator\s+"',
    "DOT": r"(strict\s+)?(di)?graph\b.*\{",
    "Pajek": r"\*(vertices|network)\b",
    "DIMACS": r"p\s+(sp|edge|col|max|min)\s+\d+\s+\d+$",
    "a Git LFS pointer": r"version https://git-lfs",
}


def refuse_binary(lead: bytes) -> None:
    for name, magic in _BINARY_FORMATS.items():
        if re.match(magic, lead):
            raise ParseError(f"this is {name}; save the edges as CSV or Parquet", None)


def check_preamble(lines: Sequence[str], options: Options) -> bool | None:
    """Refuse other formats, and return False if SNAP's or KONECT's comments say undirected."""
    directed = None
    for number, line in enumerate(line.strip()[:1000] for line in lines):
        if line[:1] not in options.comment_marks and not re.match(r"c(\s|$)", line):  # Or DIMACS's.
            for name, pattern in () if options.sep or options.format else _TEXT_FORMATS.items():
                if re.match(pattern, line, re.IGNORECASE):
                    raise ParseError(f"this is {name}, not an edge list", number, _AS_EDGES)
            break
        if re.match(r"(?i)#\s*undirected graph\b|%\s*sym\s+\w+$", line):
            directed = False
        if re.match(r"%\s*bip\s+\w+$", line):
            cause = f"{shown(line)} declares two sets of vertices that are both numbered from 1"
            raise ParseError(f"{cause}; give them distinct IDs and use Graph.from_edges", number)
    return directed


def check_counts(rows: Sequence[Row], width: int, is_whole: bool) -> dict[int, ParseError]:
    """Refuse adjacency matrices and lists. Say for which lengths the first row would be counts."""
    first, below = rows[0], rows[1:]
    if 3 < len(rows) <= width and (width == len(rows) or not is_whole) and ids(rows) <= {"0", "1"}:
        cause = "this looks like an adjacency matrix; use Graph.from_scipy"
        raise ParseError(cause, first.line, _AS_EDGES)
    counts = " ".join(first.cells).strip()
    if not below or not re.fullmatch("[0-9]{1,18}( [0-9]{1,18}){1,3}", counts):
        return {}
    n, m, *rest = map(int, counts.split())
    if not all(row.fits(width) for row in rows) and _is_metis(n, m, below, is_whole):
        cause = "this looks like METIS, whose rows list neighbours; convert it to an edge list"
        raise ParseError(cause, first.line)
    # Pairs of a number of vertices, and of the rows that would follow. Edges may go both ways.
    readings = [(n, 2 * m), (m, n), (n, m), *((max(n, m), entries) for entries in rest[:1])]
    known, found = ids(below), dict[int, ParseError]()
    largest = max((float(cell) if cell.isdecimal() else inf for cell in known), default=inf)
    for vertices, length in readings:
        if (vertices >= largest or vertices == len(known) or length > 20) and length > (n < m):
            like = ", as in METIS, whose rows are not edges" * (length == n)
            cause = f"{first} was read as an edge, but could count vertices and edges{like}"
            skip = f"skiprows={first.line + 1} if it is a line of counts"
            found[length + 1] = Guess(cause, first.line, skip, _AS_EDGES)
    if width == 3 and rest and n == m >= largest and rest[0] + 1 in found:
        advice = "format='mtx' if it is one", "header=True to skip it", _AS_EDGES
        found[rest[0] + 1] = ParseError(f"{first} looks like a matrix's size", first.line, *advice)
    return found


def _is_metis(vertices: int, edges: int, rows: Sequence[Row], is_whole: bool) -> bool:
    """METIS has a line for each vertex, empty if it is isolated, and lists each edge twice."""
    widths = [len(row.cells) for row in rows]
    is_complete = not is_whole or sum(widths) >= 2 * edges
    is_one_each = len(rows) == vertices or (len(rows) < vertices and len(set(widths)) > 1)
    return (is_one_each or (not is_whole and len(rows) < vertices < edges)) and is_complete


def check_triples(rows: Sequence[Row], names: list[str], columns: dict[str, int]) -> list[Guess]:
    """Note if the default target could be the relation of a triple, as in SIF or RDF."""
    middle = columns["target"]
    if not rows or middle + 1 in (min(len(row.cells) for row in rows), *columns.values()):
        return []
    positions = columns["source"], middle, middle + 1
    sources, relations, objects = ({row.cells[at] for row in rows} - {""} for at in positions)
    are_alike = kinds(sources) == kinds(objects)
    are_ids = sources & objects or (are_alike and len(relations) <= len(objects))
    is_apart = relations.isdisjoint(sources | objects) and not any(map(is_number, relations))
    if not ((is_apart and are_ids) or (names and re.search(_RELATION, words(names[middle])))):
        return []
    cause = f"{shown(rows[0].cells[middle])} was read as the target, but could be a relation"
    advice = f"target={middle + 1} if it is one", f"target={middle} if it is a vertex"
    return [Guess(cause, rows[0].line, *advice)]
