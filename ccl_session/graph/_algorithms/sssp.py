"""Single-source shortest paths, by relaxing the edges of the vertices that just came closer."""

from __future__ import annotations

import math

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._graph import Graph, ready
from ccl_session.graph._partition.arrays import NO_VERTEX, combine_at, least_by_index, repeat
from ccl_session.graph._partition.local import LocalGraph


def sssp(g: Graph, source: int | str) -> dd.DataFrame:
    """Gives ``vertex``, its ``distance`` by weight from ``source``, and its ``predecessor``.

    Where no path leads they are ``inf`` and null. Without weights, each edge weighs 1.
    """
    resident = ready(g)
    resident.refuse_negative_weights("sssp")
    return resident.compute("sssp", _job, resident.source(source))


def _job(graph: LocalGraph, source: pd.Series) -> pd.DataFrame:
    xp = graph.xp
    frontier = graph.slots_of(source, "source")
    edges = graph.outgoing
    weights = edges.block.weights
    distance = xp.full(graph.grid.slots, math.inf)
    distance[frontier] = 0
    predecessor = xp.full(graph.grid.slots, NO_VERTEX, "int32")
    best_sent = xp.full(edges.minor.span, math.inf)
    rounds = 0
    while graph.world.allreduce(len(frontier)):
        progress(graph.grid.handle, rounds := rounds + 1)
        majors, so_far = edges.major.share(frontier, distance[frontier])
        counts, positions = edges.block.edges_of(majors)
        offers = repeat(so_far, counts) + (1 if weights is None else weights[positions])
        parents = repeat(edges.major.numbers(majors), counts)
        minors, parents = _lower(best_sent, edges.block.minors[positions], offers, parents)
        frontier, parents = _lower(
            distance, *edges.minor.deliver(minors, best_sent[minors], parents)
        )
        predecessor[frontier] = parents
    return graph.result(distance=distance, predecessor=graph.ids_of(predecessor))


def _lower(best: Array, indices: Array, offers: Array, parents: Array) -> tuple[Array, Array]:
    """Lowers ``best`` to the offers. Gives the indices where it fell, and whose offer won.

    Equal offers are turned down, or edges of weight zero could make a cycle of predecessors.
    """
    xp = get_array_module(best)
    lower = xp.flatnonzero(offers < best[indices])
    indices, offers, parents = indices[lower], offers[lower], parents[lower]
    combine_at(best, indices, offers, "min")
    won = offers == best[indices]
    return least_by_index(indices[won], parents[won], len(best))
