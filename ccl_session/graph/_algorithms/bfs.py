"""Breadth-first search, which pushes a small frontier and pulls toward a large one."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._graph import Graph, ready
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.arrays import NO_VERTEX, least_by_index, repeat, run_starts
from ccl_session.graph._partition.local import LocalGraph

# About how much cheaper an edge is to pull along than to push along, as most are never looked at.
_PULL_ADVANTAGE = 6


def bfs(g: Graph, source: int | str) -> dd.DataFrame:
    """Gives ``vertex``, its ``distance`` in edges from ``source``, and its ``predecessor``.

    Both are null where no path leads, and so is the predecessor of ``source``.
    """
    resident = ready(g)
    return resident.compute("bfs", _job, resident.source(source))


def _job(graph: LocalGraph, source: pd.Series) -> pd.DataFrame:
    xp, slots, vertices = graph.xp, graph.grid.slots, graph.part.num_vertices
    frontier = graph.slots_of(source, "source")
    distance = xp.full(slots, -1, "int64")
    distance[frontier] = level = 0
    predecessor = xp.full(slots, NO_VERTEX, "int32")
    never_sent = xp.ones(graph.outgoing.minor.span, bool)
    out_degree, in_degree = graph.outgoing.major_degrees(), graph.incoming.major_degrees()
    reached, unreached_edges = 0, float(graph.grid.sum(in_degree)[0])
    while True:
        size, out_edges, in_edges = graph.grid.sum(
            xp.ones(len(frontier)), out_degree[frontier], in_degree[frontier]
        ).tolist()
        if not out_edges:
            break
        level, reached, unreached_edges = level + 1, reached + size, unreached_edges - in_edges
        progress(graph.grid.handle, reached, vertices)
        if out_edges * _PULL_ADVANTAGE > unreached_edges + vertices:
            found, parents = _pull(graph.incoming, distance == level - 1, distance < 0)
        else:
            found, parents = _push(graph.outgoing, frontier, never_sent)
        new = distance[found] < 0
        frontier, parents = least_by_index(found[new], parents[new], slots)
        distance[frontier] = level
        predecessor[frontier] = parents
    hops = to_host(distance)
    return graph.result(
        distance=pd.arrays.IntegerArray(hops, hops < 0), predecessor=graph.ids_of(predecessor)
    )


def _push(outgoing: Adjacency, frontier: Array, never_sent: Array) -> list[Array]:
    """Follows the frontier's out-edges. Gives the slots that they reach, and from where."""
    (majors,) = outgoing.major.share(frontier)
    counts, positions = outgoing.block.edges_of(majors)
    minors = outgoing.block.minors[positions]
    parents = repeat(outgoing.major.numbers(majors), counts)
    new = outgoing.xp.flatnonzero(never_sent[minors])
    minors, parents = least_by_index(minors[new], parents[new], outgoing.minor.span)
    never_sent[minors] = False
    return outgoing.minor.deliver(minors, parents)


def _pull(incoming: Adjacency, in_frontier: Array, unreached: Array) -> list[Array]:
    """The same, by looking for the frontier among the in-edges of the unreached vertices."""
    xp, block = incoming.xp, incoming.block
    in_frontier = incoming.minor.gather(in_frontier)
    majors = xp.flatnonzero(incoming.major.gather(unreached) & (block.lengths() > 0))
    # A vertex's first neighbour has a high degree, so it is often the only one to look at.
    neighbours = block.minors[block.offsets[majors]]
    unlucky = xp.flatnonzero(~in_frontier[neighbours])
    counts, positions = block.edges_of(majors[unlucky])
    others = block.minors[positions]
    hits = xp.flatnonzero(in_frontier[others])
    rows = xp.searchsorted(xp.cumsum(counts), hits, side="right")
    first = run_starts(rows)
    neighbours[unlucky[rows[first]]] = others[hits[first]]
    found = in_frontier[neighbours]
    return incoming.major.deliver(majors[found], incoming.minor.numbers(neighbours[found]))
