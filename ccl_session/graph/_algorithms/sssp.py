"""Single-source shortest paths by Bellman-Ford, relaxing only the edges of updated vertices."""

from __future__ import annotations

import math

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.arrays import NO_VERTEX, min_by_index, repeat, scatter_reduce
from ccl_session.graph._partition.local import LocalGraph


def sssp(g: Graph, source: int | str) -> dd.DataFrame:
    """Find the paths of least total weight from one vertex.

    Parameters
    ----------
    g : Graph
        The graph. If it has no weights, each edge weighs 1.
    source : int or str
        The ID of the vertex that the paths start at.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``distance`` and its ``predecessor`` on a shortest path.
        They are ``inf`` and null if no path leads there, and the source has no predecessor.

    Raises
    ------
    ValueError
        If ``source`` is not in the graph, a weight is negative, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 0], "dst": [1, 2, 2], "km": [1.0, 2.0, 5.0]})
    >>> g = graph.Graph.from_edges(comms, edges, weight="km")
    >>> graph.sssp(g, 0).compute().set_index("vertex").sort_index()
            distance  predecessor
    vertex
    0            0.0         <NA>
    1            1.0            0
    2            3.0            1
    """
    proxy = get_proxy(g)
    proxy.check_non_negative_weights("sssp")
    return proxy.compute("sssp", _job, proxy.locate_source(source))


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
        majors, so_far = edges.major.allgather_sparse(frontier, distance[frontier])
        counts, positions = edges.block.edges_of(majors)
        candidates = repeat(so_far, counts) + (1 if weights is None else weights[positions])
        parents = repeat(edges.major.numbers(majors), counts)
        minors, parents = _relax(best_sent, edges.block.indices[positions], candidates, parents)
        frontier, parents = _relax(
            distance, *edges.minor.send_to_owners(minors, best_sent[minors], parents)
        )
        predecessor[frontier] = parents
    return graph.result(distance=distance, predecessor=graph.ids_of(predecessor))


def _relax(best: Array, indices: Array, candidates: Array, parents: Array) -> tuple[Array, Array]:
    """Lower ``best`` to the candidate distances. Return the updated indices and their parents.

    An equal distance is no update, or edges of weight zero could make a cycle of predecessors.
    """
    xp = get_array_module(best)
    lower = xp.flatnonzero(candidates < best[indices])
    indices, candidates, parents = indices[lower], candidates[lower], parents[lower]
    scatter_reduce(best, indices, candidates, "min")
    won = candidates == best[indices]
    return min_by_index(indices[won], parents[won], len(best))
