"""Single-source shortest paths, by delta-stepping with buckets whose width adapts."""

from __future__ import annotations

import math

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.frontiers import ShortestPaths
from ccl_session.graph._partition.local import LocalGraph

# The visits on each rank that a bucket should take. Narrower buckets need more rounds of
# communication, and in wider ones more vertices are visited again.
_HOST_VISITS = 2**13
_DEVICE_VISITS = 2**16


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
    return proxy.run_algorithm("sssp", _job, proxy.locate_source(source))


def _job(graph: LocalGraph, source: pd.Series) -> pd.DataFrame:
    partition, frontier = graph.partition, graph.slots_of(source, "source")
    search = graph.outgoing.shortest_paths()
    search.start(frontier)
    mean_degree = max(partition.stored_edges / partition.num_vertices, 1)
    relax_until_settled(graph, search, partition.mean_weight / mean_degree**2)
    return graph.result(distance=search.distance, predecessor=graph.ids_of(search.parent))


def relax_until_settled(
    graph: LocalGraph, search: ShortestPaths, width: float, rounds: int = 0
) -> None:
    """Finish a search. ``width`` is the first bucket's, and ``rounds`` those already reported."""
    target = _HOST_VISITS if graph.xp is np else _DEVICE_VISITS
    limit, visits = -math.inf, 0
    while True:
        nearest, most_visits = graph.world.allreduce(np.array([-search.nearest(), visits]), "max")
        nearest = -float(nearest)
        if nearest == math.inf:
            return
        if nearest > limit:
            if most_visits < target:
                width = max(2 * width, math.ulp(nearest))
            elif most_visits > 4 * target:
                width /= 2
            limit, visits = nearest + width, 0
        visits += search.advance(limit)
        progress(graph.grid.handle, rounds := rounds + 1)
