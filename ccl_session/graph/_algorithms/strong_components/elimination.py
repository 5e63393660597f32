"""Shortens paths by removing vertices, and joining each one's predecessors to its successors.

That leaves the other vertices' components as they were. A round takes a third of a chain or a
cycle, whichever ranks own its vertices.
"""

from __future__ import annotations

from collections.abc import Iterator

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.strong_components.remainder import Remainder
from ccl_session.graph._kernels.arrays import concatenate_ranges, isin_sorted, pack_keys, repeat
from ccl_session.graph._partition.local import LocalGraph

# The edges, present and removed, may grow to this multiple of the graph's, or this many on a rank.
_MAX_GROWTH = 4
_MIN_ROOM = 2**21
# A round of a search takes about as long as a round of elimination on this many edges on each rank.
_EDGES_PER_SEARCH_ROUND = 2**13
# A round that removes this fraction of the vertices, and adds no edges, is always worth its time.
_GOOD_FRACTION = 1 / 16


class Elimination:
    """Removes vertices in rounds, and later finds their components from their neighbours'."""

    def __init__(self, graph: LocalGraph) -> None:
        self._grid = graph.grid
        self._room = max(_MAX_GROWTH * graph.partition.stored_edges, _MIN_ROOM * graph.world.size)
        #: For each round, the removed slots and their predecessors, and likewise their successors.
        self._rounds: list[tuple[list[Array], list[Array]]] = []

    def shorten(self, rest: Remainder, search_rounds: int) -> Iterator[Remainder]:
        """Yield what each round leaves, for as long as a search takes, and then while it pays."""
        per_round = _EDGES_PER_SEARCH_ROUND * self._grid.world.size
        budget = search_rounds * per_round
        while shorter := self._round(rest, budget > 0):
            budget -= rest.count + per_round
            yield (rest := shorter)

    def _round(self, rest: Remainder, has_time: bool) -> Remainder | None:
        grid, xp = self._grid, self._grid.xp
        inward, outward = rest.degrees()
        degree, shortcuts = inward + outward, inward * outward
        chosen = _independent_set(rest, shortcuts) & (degree > 0)
        if not has_time or rest.count + float(grid.sum(shortcuts[chosen])[0]) > self._room:
            chosen &= shortcuts <= degree
        removed, present, edges = grid.sum(chosen, degree > 0, degree[chosen]).tolist()
        if removed <= (0 if has_time else _GOOD_FRACTION * present):
            return None
        self._room -= int(edges)

        sources, targets = rest.ends()
        leaves, enters = rest.at_ends(chosen)
        before = grid.send_to_owners(targets[enters], sources[enters])
        after = grid.send_to_owners(sources[leaves], targets[leaves])
        self._rounds.append((before, after))
        counts = xp.where(chosen, outward, 0)
        starts, counts = (xp.cumsum(counts) - counts)[before[0]], counts[before[0]]
        successors = after[1][xp.argsort(after[0])][concatenate_ranges(starts, counts)]
        kept = ~(leaves | enters)
        return rest.with_edges(
            xp.concatenate([sources[kept], repeat(before[1], counts)]),
            xp.concatenate([targets[kept], successors]),
        )

    def restore(self, roots: Array) -> None:
        """Put each removed vertex in the component that has both a predecessor and a successor."""
        grid = self._grid
        for (slots, predecessors), (other_slots, successors) in reversed(self._rounds):
            (found,) = grid.fetch(grid.xp.concatenate([predecessors, successors]), roots)
            before, after = found[: len(slots)], found[len(slots) :]
            after = grid.xp.sort(pack_keys(other_slots, after))
            on_cycle = isin_sorted(after, pack_keys(slots, before))
            roots[slots[on_cycle]] = before[on_cycle]


def _independent_set(rest: Remainder, shortcuts: Array) -> Array:
    """Return a mask of slots without edges among them, preferring those with few shortcuts."""
    xp, edges = rest.grid.xp, rest.incoming
    # Similar numbers count as equal, or a gradual rise along a path would leave a single minimum.
    magnitude = xp.log2(shortcuts + 1.0).astype("int64")
    at_sources, at_targets = rest.at_ends(magnitude << 52 | rest.random_order())
    source_wins = at_sources < at_targets
    rows, columns = xp.zeros(edges.major.span, "uint8"), xp.zeros(edges.minor.span, "uint8")
    rows[rest.rows[source_wins]] = 1
    columns[edges.block.indices[~source_wins]] = 1
    return (
        edges.major.reduce_scatter(rows, "max") | edges.minor.reduce_scatter(columns, "max")
    ) == 0
