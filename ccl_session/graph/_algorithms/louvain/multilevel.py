"""The multilevel search: move vertices, coarsen, recurse, then refine the result on each level."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import cast

import numpy as np

from ccl_session import Handle
from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._algorithms.louvain.level import Level, build_adjacency
from ccl_session.graph._algorithms.louvain.local_moving import move_vertices
from ccl_session.graph._partition.grid import Grid

# On a level with so few stored edges, communication takes all the time, and one bad move changes
# the modularity noticeably. So each rank searches its own copy, and the best attempt is kept.
_MAX_REPLICATED_EDGES = 2**12
_ATTEMPTS = 8

# A stand-in handle for searching such a copy. On one rank, every exchange is skipped or trivial.
_SELF_COMM = SimpleNamespace(rank=0, size=1, ranks=[0], allreduce=lambda x, op="sum": x)
_SINGLE_RANK = cast(
    Handle,
    SimpleNamespace(xp=np, size=1, shape=(1, 1), world=_SELF_COMM, row=_SELF_COMM, col=_SELF_COMM),
)


def search(
    level: Level, random: np.random.Generator, threshold: float, on_step: Callable[[], None]
) -> Array:
    """Return the community of each slot."""
    grid = level.grid
    is_replica = grid.handle is _SINGLE_RANK
    if not is_replica and 0 < grid.world.allreduce(len(level.weights)) <= _MAX_REPLICATED_EDGES:
        return _search_replicated(level, random, threshold, on_step)
    singletons = grid.own_numbers()
    labels = move_vertices(level, singletons, random, threshold, on_step)
    if labels is singletons:
        return labels
    coarse, merged_into = level.coarsen(labels)
    (labels,) = coarse.grid.fetch(merged_into, search(coarse, random, threshold, on_step))
    return move_vertices(level, labels, random, threshold, on_step)


def _search_replicated(
    level: Level, random: np.random.Generator, threshold: float, on_step: Callable[[], None]
) -> Array:
    xp, world = level.grid.xp, level.grid.world
    connected, copy = _replicate(level)
    modularity, found = -np.inf, np.zeros(len(connected), "int32")
    for _ in range(world.rank, _ATTEMPTS, world.size):
        attempt = copy.evaluate(search(copy, random, threshold, on_step))
        if attempt.modularity > modularity:
            modularity, found = attempt.modularity, attempt.labels
    winner = int(world.allgather(np.array([modularity])).argmax())
    found = connected[world.broadcast(found, winner)]

    labels = level.grid.own_numbers()
    mine = connected % world.size == world.rank
    labels[xp.asarray(connected[mine] // world.size)] = xp.asarray(found[mine])
    return labels


def _replicate(level: Level) -> tuple[Array, Level]:
    """Return the numbers of the vertices that have edges, and their level in host memory."""
    grid = level.grid
    majors, minors, weights = map(
        grid.world.allgatherv, (*level.adjacency.endpoints(), level.weights)
    )
    connected, codes = grid.xp.unique(grid.xp.concatenate([majors, minors]), return_inverse=True)
    out_weights, in_weights = map(
        to_host, grid.fetch(connected, level.out_weights, level.in_weights)
    )
    local_grid = Grid(_SINGLE_RANK, len(connected))
    majors, minors = to_host(codes).reshape(2, -1)
    adjacency = build_adjacency(local_grid, majors, minors, to_host(weights))
    copy = Level(local_grid, adjacency, out_weights, in_weights, level.total, 0, level.resolution)
    return to_host(connected), copy
