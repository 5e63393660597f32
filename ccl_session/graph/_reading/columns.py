"""Which columns hold an edge's ends and its weight."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ccl_session.graph._reading.errors import ParseError, shown
from ccl_session.graph._reading.options import Options

_SOURCE = "source|src|from|origin|sender"
_TARGET = "target|tgt|trg|dst|destination|dest|sink|to|recipient|receiver"
_VERTEX = (
    "ids|idx|id|index|key|name|label|node|vertex|user|person|account|address|addr|ip|page|url|"
    "station|airport|city|author|paper|gene|protein|item|entity|character|actor|v"
)
#: From the surest to the least sure, as "from" and "to" may be dates beside "source" and "target".
#: The last ones name the ends only beside a word for a vertex, as in "node1" and "node2".
_PAIRS = [
    *[("source|src", "target|tgt|trg|dst|destination|dest|sink"), (_SOURCE, _TARGET)],
    *[("u", "v"), ("i", "j"), ("row", "column|col")],
    *[("start", "end"), ("1", "2"), ("0", "1"), ("a", "b"), ("x", "y")],
]
_WEIGHT = r"\b(weights?|wgt)\b"
_NO_END = r"(\b(id|index|edge|edgeid|date|time|timestamp|year|type|cost|count)\b ?)+"
_NEO4J_END = re.compile(r".*:(START|END)_ID(?:\((.*)\))?", re.IGNORECASE)


def words(name: str) -> str:
    """Spell ``FromNodeId`` and ``from_node_id`` as "from node id"."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name[:100]).casefold()
    return " ".join(re.findall(r"[^\W\d_]+|\d+", spaced))


def names_a_vertex(name: str) -> bool:
    return bool(re.search(rf"\b({_VERTEX}|{_SOURCE}|{_TARGET})(node|vertex)?(id)?\b", words(name)))


def _marked(names: Sequence[str], marker: str) -> list[tuple[int, str]]:
    """Find the names made of a marker and words for a vertex, and give those words."""
    pattern = f"((?:(?:{_VERTEX}) )*)(?:{marker})((?:node|vertex|user)?(?:id)?(?: (?:{_VERTEX}))*)"
    found = [(at, re.fullmatch(pattern, name)) for at, name in enumerate(names)]
    return [(at, (match[1] + match[2]).replace(" ", "")) for at, match in found if match][:20]


def named_ends(names: Sequence[str], *, surely: bool = False) -> list[tuple[int, int]]:
    """Find the pairs of columns whose names say that they are source and target."""
    neo4j = {m[1].upper(): at for at, name in enumerate(names) if (m := _NEO4J_END.match(name))}
    if len(neo4j) == 2:
        return [(neo4j["START"], neo4j["END"])]
    names = list(map(words, names[:1000]))
    for rank, (source, target) in enumerate(_PAIRS[:2] if surely else _PAIRS):
        pairs = [
            (rest not in ("", "id"), i, j)
            for i, rest in _marked(names, source)
            for j, other in _marked(names, target)
            if rest == other and (rest or rank < 5)
        ]
        if pairs:  # "source" is surer than "source name".
            return [(i, j) for is_longer, i, j in pairs if is_longer == min(pairs)[0]]
    return []


def id_spaces(names: Sequence[str], columns: Mapping[str, int]) -> dict[str, str]:
    """Give Neo4j's ID space for each end that has one, such as Film for ``:END_ID(Film)``."""
    found = {role: _NEO4J_END.match(names[at]) for role, at in columns.items() if names}
    return {role: match[2] or "" for role, match in found.items() if match}


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    exact = [at for at, name in enumerate(names) if name == wanted]
    folded = wanted.strip().casefold()
    return exact or [at for at, name in enumerate(names) if name.strip().casefold() == folded]


def choose(names: Sequence[str], width: int, options: Options, line: int | None) -> dict[str, int]:
    """Give the position of each role. There may be no names. Errors point to ``line``."""
    listing = f"the columns are {', '.join(map(shown, names[:30]))}{', ...' * (len(names) > 30)}"
    listing = listing if names else f"the file has no header, and columns 0 to {width - 1}"
    chosen = {}
    for role, column in options.columns.items():
        found = matches(column, names) if isinstance(column, str) else [int(column)]
        if len(found) > 1:
            raise ParseError(f"{role}={column!r} names columns {found}; give a number", line)
        if not found or found[0] >= width:
            raise ParseError(f"there is no column for {role}={column!r}: {listing}", line)
        chosen[role] = found[0]
    weights = [at for at, name in enumerate(names) if re.search(_WEIGHT, words(name))]
    if options.weight is True and len(weights) == 1:
        chosen["weight"] = weights[0]
    roles = [role for role in ("source", "target") if role not in chosen]
    free = [at for at in range(width) if at not in chosen.values()]
    if len(ends := _default_ends(names, roles, free) if roles else {}) < len(roles):
        cause = f"it is not clear which columns are the ends: {listing}"
        raise ParseError(cause, line, "source=", "and target=")
    chosen = ends | chosen
    if options.weight is True and "weight" not in chosen:
        if len(others := set(free) - set(ends.values())) != 1:
            raise ParseError(f"weight=True finds {len(others)} columns left: {listing}", line)
        chosen["weight"] = others.pop()
    if len(set(chosen.values())) < len(chosen):
        raise ParseError(f"one column has two roles: {chosen}", line)
    return {role: chosen[role] for role in ("source", "target", "weight") if role in chosen}


def _default_ends(names: Sequence[str], roles: list[str], free: list[int]) -> dict[str, int]:
    """Take the columns with usual names, or else the first, unless the names speak against it."""
    pairs, spelled = named_ends(names), list(map(words, names))
    if len(pairs) > 1 and pairs[0] != (0, 1):
        return {}
    if pairs and (left := [at for at in pairs[0] if at in free]):  # target="src" reverses edges.
        return dict(zip(roles, left[::-1] if roles == ["target"] else left, strict=False))
    if len(names) > 2 and names[0] in ("", "Unnamed: 0"):
        free = [at for at in free if at]  # The first is a data frame's index.
    ends = dict(zip(roles, free, strict=False))
    for role, at in ends.items() if names else ():
        hinted = dict(_marked(spelled, _SOURCE if role == "source" else _TARGET)).keys() & free
        is_other = len(free) > len(roles) and re.fullmatch(_NO_END, spelled[at])
        if (hinted and at not in hinted) or is_other or re.search(_WEIGHT, spelled[at]):
            return {}
    return ends
