"""Every kernel in array operations, for NumPy and CuPy. These forms define what kernels do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels.arrays import (
    NO_VERTEX,
    concatenate_ranges,
    isin_sorted,
    pack_keys,
    reduce_by_key,
    repeat,
    run_starts,
    scatter_reduce,
    scatter_sum,
    unpack_keys,
)
from ccl_session.graph._kernels.block import Communities, CsrBlock, Direction, Owned

# Work that needs several temporaries for each edge or wedge is done in pieces of this size.
_PIECE = 2**24


def mix(values: Array) -> Array:
    """Hash uint64 values with SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hash_edges(sources: Array, targets: Array, weights: Array | None) -> int:
    """Sum a hash of each edge, modulo 2**64. The ends are uint64."""
    total = 0
    for start in range(0, len(sources), _PIECE):
        piece = slice(start, start + _PIECE)
        hashes = mix(mix(~sources[piece]) + targets[piece])
        if weights is not None:
            hashes = mix(hashes + weights[piece].view("uint64"))
        total += int(hashes.sum())
    return total % 2**64


def tally(codes: Array, counts: Array) -> None:
    """Add 1 to the float64 ``counts`` at each of the int64 ``codes``."""
    get_array_module(codes).add.at(counts, codes, 1.0)


def pair_keys(majors: Array, minors: Array, as_major: Array, as_minor: Array, out: Array) -> None:
    """Set ``out`` to ``as_major[majors] + as_minor[minors]``. All are int64."""
    for start in range(0, len(out), _PIECE):
        piece = slice(start, start + _PIECE)
        out[piece] = as_major[majors[piece]] + as_minor[minors[piece]]


def block_keys(
    block: CsrBlock, rows: Array, columns: Array, width: int, direction: Direction, loops: bool
) -> tuple[Array, Array | None]:
    """Rename the ends of a block's edges, and return their keys and weights in any order.

    ``rows`` and ``columns`` hold int64 names. Names are compared whole, and their low 32 bits are
    the new indices. The key of (a, b) is ``a * width + b``. An edge between equal names is kept
    only with ``loops``.
    """
    xp = block.xp
    a, b, weights = repeat(rows, block.row_lengths()), columns[block.indices], block.weights
    if direction == Direction.IF_DESCENDING or not loops:
        keep = a > b if direction == Direction.IF_DESCENDING else a != b
        a, b, weights = a[keep], b[keep], None if weights is None else weights[keep]
    if direction == Direction.REVERSE:
        a, b = b, a
    elif direction == Direction.DESCENDING:
        a, b = xp.maximum(a, b), xp.minimum(a, b)
    return (a & 0xFFFFFFFF) * width + (b & 0xFFFFFFFF), weights


def merge_keys(
    keys: Array, weights: Array | None, combine: str | None
) -> tuple[Array, Array | None]:
    """Sort non-negative keys with their weights, and merge repeats. Both may be overwritten.

    ``combine`` is "sum", "min" or "max", or "keep" to merge nothing. With None, repeats are merged
    unless their weights differ. Without weights, "sum" counts the repeats.
    """
    xp = get_array_module(keys)
    if weights is None:
        keys.sort()
        if combine == "keep":
            return keys, None
        if combine != "sum":
            return keys[run_starts(keys)], None
        starts = xp.flatnonzero(run_starts(keys))
        ends = xp.concatenate([starts, xp.full(1, len(keys), starts.dtype)])[1:]
        return keys[starts], (ends - starts).astype("float64")
    if combine not in (None, "keep"):
        return reduce_by_key(keys, weights, combine)
    order = keys.argsort()
    keys, weights = keys[order], weights[order]
    if combine == "keep":
        return keys, weights
    keep = run_starts(keys) | run_starts(weights)
    return keys[keep], weights[keep]


def compress(keys: Array, weights: Array | None, height: int, width: int, first: int) -> CsrBlock:
    """Build a block from the ascending keys ``first + major * width + minor``."""
    xp = get_array_module(keys)
    indptr = xp.searchsorted(keys, xp.arange(height + 1) * width + first)
    return CsrBlock(indptr, ((keys - first) % width).astype("int32"), weights, width)


def product(block: CsrBlock, dtype: str) -> Callable[[Array], Array]:
    """Plan ``x -> block @ x``. A call may overwrite the last one's result."""
    majors = block.majors()

    def multiply(x: Array) -> Array:
        result = block.xp.zeros(block.height)
        for start in range(0, len(majors), _PIECE):
            piece = slice(start, start + _PIECE)
            terms = x[block.indices[piece]].astype("float64", copy=False)
            if block.weights is not None:
                terms *= block.weights[piece]
            block.xp.add.at(result, majors[piece], terms)
        return result.astype(dtype, copy=False)

    return multiply


def column_sums(block: CsrBlock) -> Array:
    """Return the float64 sum of each column's weights, or its number of edges."""
    return scatter_sum(block.indices, block.weights, block.width)


def reciprocals(values: Array, dtype: str) -> Array:
    """Return ``1 / values``, with 0 for 0."""
    return ((values != 0) / (values + (values == 0))).astype(dtype, copy=False)


def pagerank_update(
    alpha: float, restart: Array, fraction: Array, scores: Array, contributions: Array
) -> Callable[[Array, Array], Array]:
    """Return a function that finishes a step, by updating ``scores`` and ``contributions``.

    The function takes the product and the last step's totals. It returns this rank's part of the
    totals: the L1 change, and the score of the dangling vertices.
    """
    xp = get_array_module(scores)
    dangling = xp.flatnonzero(fraction == 0)

    def update(received: Array, last_totals: Array) -> Array:
        restarting = (alpha * last_totals[1] + (1 - alpha)).astype(scores.dtype)
        new = restart * restarting
        new += xp.multiply(received, alpha, out=contributions)
        change = xp.abs(xp.subtract(new, scores, out=contributions), out=contributions).sum(
            dtype="float64"
        )
        scores[:] = new
        xp.multiply(new, fraction, out=contributions)
        return xp.stack([change, new[dangling].sum(dtype="float64")])

    return update


def pull(block: CsrBlock, wanted: Array, in_frontier: Array) -> tuple[Array, Array, int]:
    """Find the first neighbour in the frontier of each wanted row. Both masks are bool.

    Return the rows that have one, those neighbours, and the number of edges up to them.
    """
    xp = block.xp
    rows = xp.flatnonzero(wanted)
    counts, positions = block.edges_of(rows)
    hits = xp.flatnonzero(in_frontier[block.indices[positions]])
    majors = repeat(rows, counts)[hits]
    first = run_starts(majors)
    found, places = majors[first], positions[hits[first]]
    skipped = int((block.indptr[found + 1] - places - 1).sum())
    return found.astype("int32"), block.indices[places], len(positions) - skipped


class Relaxation:
    """A frontier that lowers distances along edges, which weigh 1 if the block has no weights.

    ``distance`` and ``parent`` have an entry for each minor index. ``numbers`` gives the vertex
    number of each row. An own vertex is *pending* from when its distance falls until it is visited.
    """

    def __init__(self, block: CsrBlock, owned: Owned, numbers: Array) -> None:
        xp = self._xp = block.xp
        self._block, self._owned, self._numbers = block, owned, numbers
        self._own = slice(owned.first_minor, owned.first_minor + owned.slots)
        self.distance = xp.full(block.width, math.inf)
        self.parent = xp.full(block.width, NO_VERTEX, "int32")
        self._lowered = xp.zeros(block.width, bool)
        self._visited = xp.zeros(owned.slots, bool)

    def offer(self, slots: Array, distances: Array, parents: Array) -> None:
        """Give own vertices the distances that are less than theirs."""
        self._lower(slots + self._owned.first_minor, distances, parents)

    def nearest(self) -> float:
        """Return the least distance of a pending vertex."""
        own = self._own
        return float(self._xp.where(self._lowered[own], self.distance[own], math.inf).min())

    def advance(self, limit: float) -> int:
        """Visit pending vertices until none is within ``limit``. Return the number of visits."""
        pending, distance, visits = self._lowered[self._own], self.distance[self._own], 0
        while len(slots := self._xp.flatnonzero(pending & (distance <= limit))):
            pending[slots] = False
            self._visited[slots] = True
            self.expand(slots + self._owned.first_major, distance[slots])
            visits += len(slots)
        return visits

    def take_visited(self) -> tuple[Array, Array]:
        """Return the slots that were visited since the last call, and their distances."""
        slots = self._xp.flatnonzero(self._visited)
        self._visited.fill(0)
        return slots, self.distance[self._own][slots]

    def expand(self, majors: Array, distances: Array) -> None:
        """Follow the edges of rows that are at the given distances."""
        block = self._block
        counts, positions = block.edges_of(majors)
        steps = 1 if block.weights is None else block.weights[positions]
        parents = repeat(self._numbers[majors], counts)
        self._lower(block.indices[positions], repeat(distances, counts) + steps, parents)

    def take_updates(self) -> tuple[Array, Array, Array]:
        """Return other ranks' minor indices that were lowered, ascending, as ``offer`` needs."""
        foreign = self._lowered.copy()
        foreign[self._own] = False
        minors = self._xp.flatnonzero(foreign)
        self._lowered[minors] = False
        return minors, self.distance[minors], self.parent[minors]

    def _lower(self, minors: Array, candidates: Array, parents: Array) -> None:
        # An equal distance is no update, or edges of weight zero could make a cycle of parents.
        lower = self._xp.flatnonzero(candidates < self.distance[minors])
        minors, candidates, parents = minors[lower], candidates[lower], parents[lower]
        scatter_reduce(self.distance, minors, candidates, "min")
        won = candidates == self.distance[minors]
        self.parent[minors[won]] = parents[won]
        self._lowered[minors] = True


class Peeling:
    """A frontier that removes vertices of low degree, and lowers their neighbours' degrees.

    ``degrees`` has an entry for each slot. So has ``core``: the ``limit`` at which the vertex was
    removed, or -1. The limit must never fall.
    """

    def __init__(self, block: CsrBlock, owned: Owned, degrees: Array) -> None:
        xp = self._xp = block.xp
        self._block, self._owned = block, owned
        self._own = slice(owned.first_minor, owned.first_minor + owned.slots)
        self.core = xp.full(owned.slots, -1, "int32")
        # For another rank's vertex, this is the change that its owner has yet to hear of.
        self._degree = xp.zeros(block.width, "int32")
        self._degree[self._own] = degrees
        self._visited = xp.zeros(owned.slots, bool)

    def offer(self, slots: Array, changes: Array) -> None:
        """Add to the degrees of own vertices."""
        self._xp.add.at(self._degree, slots + self._owned.first_minor, changes)

    def nearest(self) -> int:
        """Return the least degree of a remaining vertex, or ``NO_VERTEX``."""
        return int(self._xp.where(self.core < 0, self._degree[self._own], NO_VERTEX).min())

    def advance(self, limit: int) -> int:
        """Remove vertices until all have a degree above ``limit``. Return how many."""
        degree, visits = self._degree[self._own], 0
        while len(slots := self._xp.flatnonzero((self.core < 0) & (degree <= limit))):
            self.core[slots] = limit
            self._visited[slots] = True
            self.expand(slots + self._owned.first_major)
            visits += len(slots)
        return visits

    def take_visited(self) -> tuple[Array]:
        """Return the slots that were removed since the last call."""
        slots = self._xp.flatnonzero(self._visited)
        self._visited.fill(0)
        return (slots,)

    def expand(self, majors: Array) -> None:
        """Take the given rows' edges from their neighbours' degrees."""
        minors = self._block.indices[self._block.edges_of(majors)[1]]
        self._xp.add.at(self._degree, minors, np.int32(-1))

    def take_updates(self) -> tuple[Array, Array]:
        """Return other ranks' minor indices whose degrees fell, ascending, as ``offer`` needs."""
        foreign = self._degree != 0
        foreign[self._own] = False
        minors = self._xp.flatnonzero(foreign)
        changes = self._degree[minors]
        self._degree[minors] = 0
        return minors, changes


def find_roots(block: CsrBlock, row_nodes: Array, numbers: Array) -> Array:
    """Join the ends of all edges, and return for each node the least-numbered node of its set.

    A column's node is its index, and a row's is in ``row_nodes``. ``numbers`` are distinct.
    """
    xp = block.xp
    order = xp.argsort(numbers).astype("int32")
    place = xp.argsort(order).astype("int32")
    parent = xp.arange(len(numbers), dtype="int32")
    left, right = repeat(place[row_nodes], block.row_lengths()), place[block.indices]
    while len(left):
        xp.minimum.at(parent, xp.maximum(left, right), xp.minimum(left, right))
        while bool(((above := parent[parent]) != parent).any()):
            parent = above
        left, right = parent[left], parent[right]
        crossing = left != right
        left, right = left[crossing], right[crossing]
    return order[parent[place]]


def intersect(
    lists: CsrBlock, first: int, others: CsrBlock, others_first: int, counts: Array
) -> None:
    """Intersect each list of a vertex v with the lists, in ``others``, of its neighbours u.

    For each common neighbour w, add 1 to the int64 ``counts`` of v, u and w. Row 0 of the two
    blocks is the vertex ``first`` and the vertex ``others_first``.
    """
    xp = lists.xp
    majors = lists.majors()
    closing = pack_keys(majors, lists.indices)
    rows = lists.indices - others_first
    held = xp.flatnonzero((rows >= 0) & (rows < others.height))
    majors, rows = majors[held], rows[held]
    starts, lengths = others.indptr[rows], others.row_lengths()[rows]
    found = xp.zeros(len(counts))
    for piece in _pieces(lengths):
        v, u = repeat(majors[piece], lengths[piece]), repeat(rows[piece], lengths[piece])
        w = others.indices[concatenate_ranges(starts[piece], lengths[piece])]
        closed = isin_sorted(closing, pack_keys(v, w))
        for corner in v[closed] + first, u[closed] + others_first, w[closed]:
            xp.add.at(found, corner, 1.0)
    counts += found.astype("int64")


def _pieces(lengths: Array) -> Iterator[slice]:
    """Split ``lengths`` into consecutive parts whose sums are near ``_PIECE``."""
    xp = get_array_module(lengths)
    cuts = xp.searchsorted(xp.cumsum(lengths), xp.arange(0, int(lengths.sum()), _PIECE))
    return (slice(*ends) for ends in pairwise([*cuts.tolist(), len(lengths)]))


def best_moves(block: CsrBlock, state: Communities) -> Callable[[Array], tuple[Array, float]]:
    """Plan the search, for given int32 rows, of the neighbouring community with the best score.

    The function returns an int32 row of (minor index, new label) for each vertex that gains at
    least 1, in any order, and the sum of those gains. The least label wins a tie. It marks the
    movers' neighbours in ``state.disturbed``, but moves nothing.
    """
    xp, labels = block.xp, state.labels

    def search(rows: Array) -> tuple[Array, float]:
        counts, positions = block.edges_of(rows)
        vertices, neighbours = rows + state.first, block.indices[positions]
        places = xp.arange(len(rows))
        edge_places = repeat(places, counts)
        weights = xp.ones(len(positions)) if block.weights is None else block.weights[positions]
        # A vertex's own community is a candidate too, even if it has no edge into it.
        keys = [pack_keys(edge_places, labels[neighbours]), pack_keys(places, labels[vertices])]
        merged, weights = reduce_by_key(
            xp.concatenate(keys), xp.concatenate([weights, xp.zeros(len(rows))]), "sum"
        )
        place, label = unpack_keys(merged)
        stays = label == labels[vertices][place]
        own = state.strengths[vertices][place]
        others = state.totals[label] - own * stays[:, None]
        scores = weights - state.penalty * (own[:, 0] * others[:, 1] + own[:, 1] * others[:, 0])
        best = scores[stays]
        scatter_reduce(best, place, scores, "max")
        gains = xp.floor((best - scores[stays]) * state.scale)
        chosen = xp.flatnonzero(scores == best[place])
        destinations = label[chosen[run_starts(place[chosen])]]
        moving = gains >= 1
        left_behind = moving[edge_places] & (labels[neighbours] != destinations[edge_places])
        state.disturbed[neighbours[left_behind]] = 1
        moves = xp.stack([vertices[moving], destinations[moving]], axis=1)
        return moves.astype("int32"), float(gains.sum())

    return search


def apply_moves(state: Communities, moves: Array) -> None:
    """Make the moves that ``best_moves`` found, by updating the labels and totals."""
    xp = get_array_module(moves)
    vertices, destinations = moves[:, 0], moves[:, 1]
    xp.add.at(state.totals, state.labels[vertices], -state.strengths[vertices])
    xp.add.at(state.totals, destinations, state.strengths[vertices])
    state.labels[vertices] = destinations
