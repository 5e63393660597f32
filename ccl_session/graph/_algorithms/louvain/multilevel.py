"""The multilevel searches of Louvain and Leiden: move vertices, coarsen, and recurse."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._algorithms.louvain.level import Level, number_communities
from ccl_session.graph._algorithms.louvain.local_moving import Sweeps, move_vertices
from ccl_session.graph._algorithms.louvain.refinement import refine
from ccl_session.graph._kernels.arrays import indptr_of
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import NeighbourLists
from ccl_session.graph._partition.grid import ALONE, Axis

# On a level with so few stored edges, communication takes all the time, and one bad move changes
# the modularity noticeably. So each rank searches its own copy, and the best attempt is kept.
_MAX_REPLICATED_EDGES = 2**16
# Attempts are repeated until they have had this many edges in all, or this many are made.
_EDGES_IN_ATTEMPTS = 2**15
_MAX_ATTEMPTS = 8


def louvain_search(level: Level, sweeps: Sweeps, max_level: float) -> Array:
    """Return the community of each vertex. They move again on the way back from coarser levels."""
    singletons, edges = level.singletons(), level.count_edges()
    if not edges:
        return singletons
    if _is_small(level, edges):
        return _search_replicated(level, lambda copy, _: louvain_search(copy, sweeps, max_level))
    labels = move_vertices(level, singletons, sweeps)
    if labels is singletons or max_level == 1:
        return labels
    coarse, merged_into = level.coarsen(labels)
    if coarse.count_edges() == edges:
        return labels  # No neighbours have merged: they have only changed places.
    labels = louvain_search(coarse, sweeps, max_level - 1)[merged_into]
    return move_vertices(level, labels, sweeps)


def leiden_search(level: Level, labels: Array, sweeps: Sweeps, max_level: float) -> Array:
    """Run one iteration of Leiden from ``labels``, and return the community of each vertex.

    The communities are the vertices of the last level. Only refinement merges vertices, so each
    is connected. After ``max_level`` levels nothing moves, but the refinement goes on to its end.
    """
    xp, coarse_vertex = level.lists.xp, level.singletons()
    while edges := level.count_edges():
        if _is_small(level, edges):
            return _leiden_replicated(level, labels, sweeps, max_level)[coarse_vertex]
        if max_level > 0:
            labels = move_vertices(level, labels, sweeps)
        parts = refine(level, labels, sweeps)
        if parts is None:
            break  # No merge inside a community gains, so its vertices are no worse apart.
        level, merged_into = level.coarsen(parts)
        numbers = number_communities(labels, len(labels))[0][labels]
        labels = xp.zeros(len(level.strengths), "int32")
        labels[merged_into] = numbers
        coarse_vertex, max_level = merged_into[coarse_vertex], max_level - 1
    return coarse_vertex.astype("int32")


def _leiden_replicated(level: Level, labels: Array, sweeps: Sweeps, max_level: float) -> Array:
    def attempt(copy: Level, vertices: Array) -> Array:
        _, start = np.unique(to_host(labels)[vertices], return_inverse=True)
        return leiden_search(copy, start.astype("int32"), sweeps, max_level)

    return _search_replicated(level, attempt)


def _is_small(level: Level, edges: int) -> bool:
    return level.lists.minor.comm is not ALONE and edges <= _MAX_REPLICATED_EDGES


def _search_replicated(level: Level, search: Callable[[Level, Array], Array]) -> Array:
    """Return the best of several searches. Each is given the copy, and the vertices it has."""
    xp, world = level.lists.xp, level.lists.minor.comm
    connected, copy = _replicate(level)
    attempts = min(_EDGES_IN_ATTEMPTS // len(copy.lists.block.indices), _MAX_ATTEMPTS)
    modularity, found = -np.inf, copy.singletons()
    for _ in range(world.rank, max(attempts, world.size), world.size):
        attempt = search(copy, connected)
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
    indptr = indptr_of(lengths[connected])
    copy = CsrBlock(indptr, neighbours.astype("int32"), weights, len(connected))
    axis = Axis(ALONE, len(connected), 1, 1)
    strengths = to_host(level.strengths[block.xp.asarray(connected)])
    return connected, replace(level, lists=NeighbourLists(copy, axis, axis), strengths=strengths)
