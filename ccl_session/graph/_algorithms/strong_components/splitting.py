"""Trimming and forward-backward searches, which find components and separate the other vertices."""

from __future__ import annotations

import math

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.strong_components.remainder import Remainder
from ccl_session.graph._kernels.arrays import NO_VERTEX, pack_keys
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.frontiers import Frontier
from ccl_session.graph._partition.grid import Grid


def split(
    rest: Remainder, roots: Array, max_rounds: int, from_pivot: bool
) -> tuple[Remainder, bool]:
    """Enter some components in ``roots``. Return what is left, and whether the searches ended.

    A vertex's colours are the first seed, in a random order, that reaches it, and the first that it
    reaches. A component's vertices have the same two, and if those are equal, it is that seed's.
    """
    grid, xp = rest.grid, rest.grid.xp
    directions, degrees = (rest.outgoing(), rest.incoming), rest.degrees()
    is_left = xp.ones(grid.slots, bool)
    for edges, degree in zip(directions, degrees, strict=True):
        # A vertex without in-edges or without out-edges is a component by itself.
        peeling = edges.peeling(degree)
        _advance(grid, peeling, 0, max_rounds)
        is_left &= peeling.core < 0

    order = rest.random_order()
    if from_pivot:
        paths = xp.where(is_left, degrees[0] * degrees[1], 0)
        candidates = is_left & (paths == grid.world.allreduce(int(paths.max()), "max"))
        first = grid.world.allreduce(int(xp.where(candidates, order, 2**52).min()), "min")
        seeds = xp.flatnonzero(order == first)
    else:
        seeds = xp.flatnonzero(is_left)

    colours = []
    for edges in directions:
        if (colour := _colours(grid, edges, seeds, order[seeds], max_rounds)) is None:
            return rest.within(xp.where(is_left, 0, -1)), False
        colours.append(colour)
    forward, backward = colours
    is_found = (forward == backward) & (forward != NO_VERTEX)
    roots[is_found] = forward[is_found]
    return rest.within(xp.where(is_left & ~is_found, pack_keys(forward, backward), -1)), True


def _colours(
    grid: Grid, edges: Adjacency, seeds: Array, order: Array, max_rounds: int
) -> Array | None:
    """Return the first seed that reaches each slot, or ``NO_VERTEX``. Give up with None."""
    xp = grid.xp
    # Along edges of weight zero, the least distance spreads unchanged.
    search = edges.with_weights(xp.zeros(len(edges.block.indices))).shortest_paths()
    search.offer(seeds, order.astype("float64"), xp.full(len(seeds), NO_VERTEX, "int32"))
    if not _advance(grid, search, 2.0**52, max_rounds):
        return None
    least = xp.where(search.distance < math.inf, search.distance, NO_VERTEX)
    return (least.astype("int64") & NO_VERTEX).astype("int32")


def _advance(grid: Grid, frontier: Frontier, limit: float, max_rounds: int) -> bool:
    """Advance until nothing is left within ``limit``, and return whether the rounds sufficed."""
    return any(not grid.world.allreduce(frontier.advance(limit)) for _ in range(max_rounds))
