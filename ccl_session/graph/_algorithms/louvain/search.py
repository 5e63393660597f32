"""The multilevel search: move vertices, merge communities, repeat, then refine on the way back."""

from __future__ import annotations

from types import SimpleNamespace
from typing import cast

import numpy as np

from ccl_session import Handle, progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._algorithms.louvain.level import Level, link
from ccl_session.graph._algorithms.louvain.moving import move_vertices
from ccl_session.graph._partition.grid import Grid

# On a level this small, the ranks would only wait for each other, and one unlucky move shows in
# the modularity. So each rank takes a copy and searches alone, and the best attempt wins.
_SMALL_LINKS = 2**12
_ATTEMPTS = 8

# The handle of a grid of one rank, on which every exchange is skipped or gives its input back.
_NOBODY_ELSE = SimpleNamespace(rank=0, size=1, ranks=[0], allreduce=lambda x, op="sum": x)
_ALONE = cast(
    Handle,
    SimpleNamespace(
        xp=np, size=1, shape=(1, 1), world=_NOBODY_ELSE, row=_NOBODY_ELSE, col=_NOBODY_ELSE
    ),
)


def search(level: Level, random: np.random.Generator, threshold: float, depth: int = 0) -> Array:
    """The community of each slot."""
    grid = level.grid
    if grid.handle is not _ALONE:
        progress(grid.handle, depth)
        if 0 < grid.world.allreduce(len(level.weights)) <= _SMALL_LINKS:
            return _search_copies(level, random, threshold)
    singletons = grid.own_numbers()
    labels = move_vertices(level, singletons, random, threshold)
    if labels is singletons:
        return labels
    coarse, merged_into = level.merge(labels)
    (labels,) = coarse.grid.fetch(merged_into, search(coarse, random, threshold, depth + 1))
    return move_vertices(level, labels, random, threshold)


def _search_copies(level: Level, random: np.random.Generator, threshold: float) -> Array:
    xp, world = level.grid.xp, level.grid.world
    linked, copy = _copy(level)
    modularity, found = -np.inf, np.zeros(len(linked), "int32")
    for _ in range(world.rank, _ATTEMPTS, world.size):
        attempt = copy.assess(search(copy, random, threshold))
        if attempt.modularity > modularity:
            modularity, found = attempt.modularity, attempt.labels
    winner = int(world.allgather(np.array([modularity])).argmax())
    found = linked[world.broadcast(found, winner)]

    labels = level.grid.own_numbers()
    mine = linked % world.size == world.rank
    labels[xp.asarray(linked[mine] // world.size)] = xp.asarray(found[mine])
    return labels


def _copy(level: Level) -> tuple[Array, Level]:
    """The numbers of the vertices that have links, and a level of just those in host memory."""
    grid = level.grid
    majors, minors, weights = map(grid.world.allgatherv, (*level.links.ends(), level.weights))
    linked, codes = grid.xp.unique(grid.xp.concatenate([majors, minors]), return_inverse=True)
    out_weights, in_weights = map(to_host, grid.fetch(linked, level.out_weights, level.in_weights))
    alone = Grid(_ALONE, len(linked))
    majors, minors = to_host(codes).reshape(2, -1)
    links = link(alone, majors, minors, to_host(weights))
    copy = Level(alone, links, out_weights, in_weights, level.total, 0, level.resolution)
    return to_host(linked), copy
