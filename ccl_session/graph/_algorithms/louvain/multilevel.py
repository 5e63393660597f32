"""The multilevel search: move vertices, coarsen, recurse, then refine the result on each level."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._algorithms.louvain.level import Level
from ccl_session.graph._algorithms.louvain.local_moving import move_vertices
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import NeighbourLists
from ccl_session.graph._partition.grid import ALONE, Axis

# On a level with so few stored edges, communication takes all the time, and one bad move changes
# the modularity noticeably. So each rank searches its own copy, and the best attempt is kept.
_MAX_REPLICATED_EDGES = 2**16
# Attempts are repeated until they have had this many edges in all, or this many are made.
_EDGES_IN_ATTEMPTS = 2**15
_MAX_ATTEMPTS = 8


def search(
    level: Level, random: np.random.Generator, threshold: float, on_step: Callable[[], None]
) -> Array:
    """Return the community of each vertex."""
    comm, singletons = level.lists.minor.comm, level.singletons()
    edges = comm.allreduce(len(level.lists.block.indices))
    if not edges:
        return singletons
    if comm is not ALONE and edges <= _MAX_REPLICATED_EDGES:
        return _search_replicated(level, random, threshold, on_step)
    labels = move_vertices(level, singletons, random, threshold, on_step)
    if labels is singletons:
        return labels
    coarse, merged_into = level.coarsen(labels)
    if comm.allreduce(len(coarse.lists.block.indices)) == edges:
        return labels  # No neighbours have merged: they have only changed places.
    labels = search(coarse, random, threshold, on_step)[merged_into]
    return move_vertices(level, labels, random, threshold, on_step)


def _search_replicated(
    level: Level, random: np.random.Generator, threshold: float, on_step: Callable[[], None]
) -> Array:
    xp, world = level.lists.xp, level.lists.minor.comm
    connected, copy = _replicate(level)
    attempts = min(_EDGES_IN_ATTEMPTS // len(copy.lists.block.indices), _MAX_ATTEMPTS)
    modularity, found = -np.inf, copy.singletons()
    for _ in range(world.rank, max(attempts, world.size), world.size):
        attempt = search(copy, random, threshold, on_step)
        if (score := copy.modularity(attempt)) > modularity:
            modularity, found = score, attempt
    winner = int(world.allgather(np.array([modularity])).argmax())
    labels = np.arange(len(level.strengths), dtype="int32")
    labels[connected] = connected[world.broadcast(found, winner)]
    return xp.asarray(labels)


def _replicate(level: Level) -> tuple[Array, Level]:
    """Return the vertices that have edges, and their level in host memory."""
    block, world = level.lists.block, level.lists.minor.comm
    lengths = world.allgather(np.diff(to_host(block.indptr)))
    connected = np.flatnonzero(lengths)
    neighbours = np.searchsorted(connected, world.allgatherv(to_host(block.indices)))
    weights = None if block.weights is None else world.allgatherv(to_host(block.weights))
    indptr = np.concatenate([[0], np.cumsum(lengths[connected])])
    copy = CsrBlock(indptr, neighbours.astype("int32"), weights, len(connected))
    axis = Axis(ALONE, len(connected), 1, 1)
    strengths = to_host(level.strengths[block.xp.asarray(connected)])
    return connected, replace(level, lists=NeighbourLists(copy, axis, axis), strengths=strengths)
