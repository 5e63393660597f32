"""Breadth-first search."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session.graph.graph import Graph, ready
from ccl_session.graph.partition.arrays import NO_VERTEX, least_by_index, repeat, to_host
from ccl_session.graph.partition.local import LocalGraph


def bfs(graph: Graph, source: int | str) -> dd.DataFrame:
    """Gives ``vertex``, its ``distance`` in edges from ``source``, and its ``predecessor``.

    Both are null where no path leads, and so is the predecessor of ``source``.
    """
    resident = ready(graph)
    return resident.compute("bfs", _job, resident.source(source))


def _job(graph: LocalGraph, source: pd.Series) -> pd.DataFrame:
    xp, slots = graph.xp, graph.grid.slots
    frontier = graph.slots_of(source, "source")
    edges = graph.outgoing
    distance = xp.full(slots, -1, "int64")
    distance[frontier] = 0
    predecessor = xp.full(slots, NO_VERTEX, "int32")
    never_sent = xp.ones(edges.minor.span, bool)
    level, reached = 0, 0
    while newly_reached := graph.world.allreduce(len(frontier)):
        level, reached = level + 1, reached + newly_reached
        progress(graph.grid.handle, reached, graph.part.num_vertices)
        (majors,) = edges.major.share(frontier)
        counts, positions = edges.block.edges_of(majors)
        minors = edges.block.minors[positions]
        parents = repeat(edges.major.numbers(majors), counts)
        new = xp.flatnonzero(never_sent[minors])
        minors, parents = least_by_index(minors[new], parents[new], edges.minor.span)
        never_sent[minors] = False

        found, parents = edges.minor.deliver(minors, parents)
        new = distance[found] < 0
        frontier, parents = least_by_index(found[new], parents[new], slots)
        distance[frontier] = level
        predecessor[frontier] = parents
    hops = to_host(distance)
    return graph.result(
        distance=pd.arrays.IntegerArray(hops, hops < 0), predecessor=graph.ids_of(predecessor)
    )
