"""Which columns hold an edge's ends and its weight."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from ccl_session._advice import Advice, AdviceText
from ccl_session.graph._reading.flaws import Flaw, shown
from ccl_session.graph._reading.options import Column, Options


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SOURCES = _words("source src from origin sender")
_TARGETS = _words("target tgt trg dst dest destination sink to recipient receiver")
_VERTICES = _words(
    "id ids idx index key name label node vertex user person account address addr ip page url "
    "station airport city author paper gene protein item entity character actor v"
)
# From the surest to the least sure, as "from" and "to" may be dates beside "source" and "target".
_PAIRS = (
    (_words("source src"), _words("target tgt trg dst dest destination sink")),
    (_SOURCES, _TARGETS),
    *((_words(a), _words(b)) for a, b in ["uv", "ij", ("row", "col column")]),
)
_PAIRS_OF_VERTICES = tuple(
    (_words(a), _words(b)) for a, b in [("start", "end"), "12", "01", "ab", "xy"]
)
_WEIGHTS = _words("weight weights wgt")
_NO_ENDS = _WEIGHTS | _words("id index edge edgeid date time timestamp year type cost count")


@dataclass(frozen=True)
class Columns:
    """Positions by role: source, target, and perhaps weight and direction (Gephi's Type)."""

    positions: tuple[tuple[str, int], ...]
    named: bool

    def has(self, role: str) -> bool:
        return role in dict(self.positions)


def words_of(name: str) -> frozenset[str]:
    """``FromNodeId``, ``from_node_id`` and ``FROMNODEID`` all have from, node and id."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    joined = rf"({'|'.join(_SOURCES | _TARGETS)})?(node|vertex|user)?(id)?"
    parts = [match.groups() if (match := re.fullmatch(joined, w)) else [w] for w in words]
    return frozenset(word for part in parts for word in part if word)


def names_a_vertex(name: str) -> bool:
    return bool(words_of(name) & (_VERTICES | _SOURCES | _TARGETS))


def named_ends(names: Sequence[str], *, surely: bool = False) -> list[tuple[int, int]]:
    """The pairs of columns whose names say that they are source and target."""
    words = [words_of(name[:100]) for name in names[:1000]]
    for pair in _PAIRS[:2] if surely else _PAIRS + _PAIRS_OF_VERTICES:
        starts, ends = (_with_one_of(markers, words) for markers in pair)
        found = [
            (len(rest - {"id"}), i, j)
            for (i, rest), (j, other) in product(starts[:20], ends[:20])
            if rest == other and (rest or pair in _PAIRS)
        ]
        if found:
            return [(i, j) for length, i, j in found if length == min(found)[0]]
    return []


def _with_one_of(
    markers: frozenset[str], names: Sequence[frozenset[str]]
) -> list[tuple[int, frozenset[str]]]:
    return [
        (position, words - markers)
        for position, words in enumerate(names)
        if len(words & markers) == 1 and words - markers <= _VERTICES
    ]


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    exact = [i for i, name in enumerate(names) if name == wanted]
    folded = wanted.strip().casefold()
    return exact or [i for i, name in enumerate(names) if name.strip().casefold() == folded]


def choose(names: Sequence[str] | None, width: int, options: Options) -> Columns:
    given = {
        role: _position(role, column, names, width)
        for role, column in options.columns.items()
        if column is not None and not isinstance(column, bool)
    }
    named_weights = [i for i, name in enumerate(names or ()) if words_of(name) & _WEIGHTS]
    if options.weight is True and len(named_weights) == 1:
        given["weight"] = named_weights[0]
    if "source" not in given or "target" not in given:
        given = _default_ends(names, width, given) | given
    if options.weight is True and "weight" not in given:
        others = [i for i in range(width) if i not in given.values()]
        if len(others) != 1:
            raise Flaw(
                f"weight=True finds {'several columns' if others else 'no column'} for the weight: "
                f"{_listing(names, width)}"
            )
        given["weight"] = others[0]
    if len(set(given.values())) < len(given):
        raise Flaw(f"one column has two roles: {given}; choose with source=, target= and weight=")
    return Columns(tuple(given.items()), named=names is not None)


def _position(role: str, column: Column, names: Sequence[str] | None, width: int) -> int:
    found = matches(column, names or ()) if isinstance(column, str) else [int(column)]
    if len(found) > 1:
        raise Flaw(f"{role}={column!r} names columns {found}; give the number of one")
    if not found or found[0] >= width:
        raise Flaw(f"there is no column for {role}={column!r}: {_listing(names, width)}")
    return found[0]


def _default_ends(names: Sequence[str] | None, width: int, given: dict[str, int]) -> dict[str, int]:
    roles = [role for role in ("source", "target") if role not in given]
    unclear = Flaw(
        AdviceText(
            f"it is not clear which columns are the ends: {_listing(names, width)}",
            Advice("; choose with {}", "source"),
            Advice(" and {}", "target"),
        )
    )
    free = [i for i in range(width) if i not in given.values()]
    if pairs := named_ends(names or ()):
        left = [i for i in pairs[0] if i in free]
        if len(pairs) > 1 and pairs[0] != (0, 1):
            raise unclear
        if len(left) == len(roles):  # target="source" reverses the edges.
            return dict(zip(roles, left, strict=True))
        if len(left) == 2:
            return {"source": left[0], "target": left[1]}
    if names and width > 2 and 0 in free and re.fullmatch(r"|Unnamed: 0", names[0]):
        free.remove(0)  # A data frame's index.
    if len(free) < len(roles):
        raise Flaw(f"an edge needs a source and a target: {_listing(names, width)}")
    ends = dict(zip(roles, free, strict=False))
    if names:
        words = [words_of(name) for name in names]
        for role, markers in ("source", _SOURCES), ("target", _TARGETS):
            hinted = [i for i, _ in _with_one_of(markers, words) if i in free]
            if role in ends and hinted and ends[role] not in hinted:
                raise unclear
        for position in ends.values():
            is_other = words[position] and words[position] <= _NO_ENDS
            if words[position] & _WEIGHTS or (is_other and len(free) > len(roles)):
                raise unclear
    return ends


def _listing(names: Sequence[str] | None, width: int) -> str:
    if names is None:
        return f"the file has no header, and columns 0 to {width - 1}"
    return f"the columns are {', '.join(map(shown, names[:30]))}{', ...' * (len(names) > 30)}"
