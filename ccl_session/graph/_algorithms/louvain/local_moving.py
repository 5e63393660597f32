"""The local moving phase: vertices join the neighbouring community that gains most modularity.

Vertices move in parallel, and each one's gain assumes that the others stay. So only a random
fraction of the candidates move, and a step that lowers the modularity is retried with fewer.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.louvain.level import Communities, Level
from ccl_session.graph._partition.arrays import (
    pack_keys,
    reduce_by_key,
    repeat,
    scatter_reduce,
    unpack_keys,
)

_MOVING_FRACTION = 0.5
_MAX_FAILED_STEPS = 8
# Moving stops when the remaining gain is below this fraction of the gain so far. The last small
# gains take most of the time, and the refinement after coarsening recovers them.
_RELATIVE_TOL = 0.01


def move_vertices(
    level: Level,
    labels: Array,
    random: np.random.Generator,
    threshold: float,
    on_step: Callable[[], None],
) -> Array:
    """Return labels of a higher modularity, or the same ``labels`` object if none are found.

    ``on_step`` is called after each search for the best moves.
    """
    xp, world = level.grid.xp, level.grid.world
    current = start = level.evaluate(labels)
    active = xp.ones(level.grid.slots, bool)
    while True:
        movers, destinations, gains = _best_moves(level, current, xp.flatnonzero(active))
        on_step()
        min_gain = max(threshold, _RELATIVE_TOL * (current.modularity - start.modularity))
        if float(level.grid.sum(gains)[0]) <= min_gain * level.total:
            return current.labels
        for failures in range(_MAX_FAILED_STEPS):
            draws = xp.asarray(random.random(len(movers)))
            # The vertex with the lowest draw always moves. If it moves alone, its gain is certain.
            lowest_draw = world.allreduce(float(draws.min()) if len(draws) else 1.0, "min")
            moving = draws <= max(lowest_draw, _MOVING_FRACTION / 4**failures)
            labels = current.labels.copy()
            labels[movers[moving]] = destinations[moving]
            trial = level.evaluate(labels)
            if trial.modularity > current.modularity:
                break
        else:
            return current.labels
        current = trial
        active = _neighbours(level, movers[moving])
        active[movers] = True


def _neighbours(level: Level, slots: Array) -> Array:
    near = level.grid.xp.zeros(level.adjacency.minor.span, "uint8")
    near[level.adjacency.expand(slots)] = 1
    return level.adjacency.minor.reduce_scatter(near, "max") > 0


def _best_moves(level: Level, current: Communities, slots: Array) -> tuple[Array, Array, Array]:
    """Return the slots that gain by moving, their best communities, and their gains in weight."""
    xp, adjacency = level.grid.xp, level.adjacency
    (majors,) = adjacency.major.allgather_sparse(slots)
    counts, positions = adjacency.block.edges_of(majors)
    neighbour_labels = current.minor_labels[adjacency.block.indices[positions]]
    keys = pack_keys(repeat(majors, counts), neighbour_labels)
    keys, weights = reduce_by_key(keys, level.weights[positions], "sum")
    vertices, communities, weights = adjacency.major.send_to_owners(*unpack_keys(keys), weights)

    # A vertex's own community is a candidate too, even if it has no edge into it.
    keys = xp.concatenate(
        [pack_keys(vertices, communities), pack_keys(slots, current.labels[slots])]
    )
    keys, weights = reduce_by_key(keys, xp.concatenate([weights, xp.zeros(len(slots))]), "sum")
    vertices, communities = unpack_keys(keys)
    stays = communities == current.labels[vertices]
    own_out, own_in = level.out_weights[vertices], level.in_weights[vertices]
    community_out, community_in = level.grid.fetch(
        communities, current.out_weights, current.in_weights
    )
    others_out, others_in = community_out - stays * own_out, community_in - stays * own_in
    expected = own_out * others_in + own_in * others_out
    scores = weights - level.resolution / (level.total or 1) * expected

    current_scores = xp.zeros(level.grid.slots)
    current_scores[vertices[stays]] = scores[stays]
    gains = scores - current_scores[vertices]
    best = xp.zeros(level.grid.slots)
    scatter_reduce(best, vertices, gains, "max")
    # A gain below one unit of weight is a rounding error.
    chosen = (gains == best[vertices]) & (gains >= 1)
    movers, destinations = reduce_by_key(vertices[chosen], communities[chosen], "min")
    return movers, destinations, best[movers]
