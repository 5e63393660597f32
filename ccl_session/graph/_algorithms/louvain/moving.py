"""Moves vertices to the neighbouring communities that raise the modularity most.

Vertices move at once, and each counts on the others to stay. So only a random part of those that
want to move do, and a step that turns out for the worse is tried again with fewer.
"""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.louvain.level import Assessment, Level
from ccl_session.graph._partition.arrays import combine_at, pair, reduce_by_key, repeat, unpair

_MOVING_PART = 0.5
_MAX_FAILED_STEPS = 8
# Moving ends when what is left to gain is this small beside what it has gained. The long tail
# costs most of the time, and the refinement on the way back makes up for it.
_NEGLIGIBLE = 0.01


def move_vertices(
    level: Level, labels: Array, random: np.random.Generator, threshold: float
) -> Array:
    """Gives better labels, or ``labels`` itself."""
    xp, world = level.grid.xp, level.grid.world
    now = start = level.assess(labels)
    unsettled = xp.ones(level.grid.slots, bool)
    while True:
        willing, wishes, gains = _best_moves(level, now, xp.flatnonzero(unsettled))
        worthwhile = max(threshold, _NEGLIGIBLE * (now.modularity - start.modularity))
        if float(level.grid.sum(gains)[0]) <= worthwhile * level.total:
            return now.labels
        for failures in range(_MAX_FAILED_STEPS):
            draws = xp.asarray(random.random(len(willing)))
            # The luckiest vertex of all always moves, and alone it can't fail.
            luckiest = world.allreduce(float(draws.min()) if len(draws) else 1.0, "min")
            moving = draws <= max(luckiest, _MOVING_PART / 4**failures)
            labels = now.labels.copy()
            labels[willing[moving]] = wishes[moving]
            trial = level.assess(labels)
            if trial.modularity > now.modularity:
                break
        else:
            return now.labels
        now = trial
        unsettled = _neighbours(level, willing[moving])
        unsettled[willing] = True


def _neighbours(level: Level, slots: Array) -> Array:
    near = level.grid.xp.zeros(level.links.minor.span, "uint8")
    near[level.links.expand(slots)] = 1
    return level.links.minor.reduce(near, "max") > 0


def _best_moves(level: Level, now: Assessment, slots: Array) -> tuple[Array, Array, Array]:
    """Those of ``slots`` that gain by a move, their best communities, and the gains in weight."""
    xp, links = level.grid.xp, level.links
    (majors,) = links.major.share(slots)
    counts, positions = links.block.edges_of(majors)
    keys = pair(repeat(majors, counts), now.minor_labels[links.block.minors[positions]])
    keys, ties = reduce_by_key(keys, level.weights[positions], "sum")
    vertices, communities, ties = links.major.deliver(*unpair(keys), ties)

    # Staying is a choice too, even without a tie to one's own community.
    keys = xp.concatenate([pair(vertices, communities), pair(slots, now.labels[slots])])
    keys, ties = reduce_by_key(keys, xp.concatenate([ties, xp.zeros(len(slots))]), "sum")
    vertices, communities = unpair(keys)
    stays = communities == now.labels[vertices]
    own_out, own_in = level.out_weights[vertices], level.in_weights[vertices]
    their_out, their_in = level.grid.fetch(communities, now.out_weights, now.in_weights)
    expected = own_out * (their_in - stays * own_in) + own_in * (their_out - stays * own_out)
    worth = ties - level.resolution / (level.total or 1) * expected

    at_home = xp.zeros(level.grid.slots)
    at_home[vertices[stays]] = worth[stays]
    gains = worth - at_home[vertices]
    best = xp.zeros(level.grid.slots)
    combine_at(best, vertices, gains, "max")
    # A gain below one unit of weight is rounding.
    chosen = (gains == best[vertices]) & (gains >= 1)
    willing, wishes = reduce_by_key(vertices[chosen], communities[chosen], "min")
    return willing, wishes, best[willing]
