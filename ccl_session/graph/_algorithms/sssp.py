"""Shortest paths, by delta-stepping with buckets whose width adapts."""

from __future__ import annotations

import math
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session._common.validation import check_real
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._inputs import one_or_more_vertices
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._partition.frontiers import ShortestPaths
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.parents import ParentNames
from ccl_session.graph._proxy import ByVertex, GraphProxy

# The visits on each rank that a bucket should take. Narrower buckets need more rounds of
# communication, and in wider ones more vertices are visited again.
_HOST_VISITS = 2**13
_DEVICE_VISITS = 2**16


def sssp(g: Graph, source: Any, *, cutoff: float | None = None) -> dd.DataFrame:
    """Find the paths of least total weight from one vertex, or from the nearest of several.

    Parameters
    ----------
    g : Graph
        The graph. If it has no weights, each edge weighs 1.
    source : vertex ID, or list, set, array or Series of them
        Where the paths start. Of several sources, each vertex's path starts at the nearest. A tuple
        is one vertex's ID, if the graph's IDs can be tuples.
    cutoff : float, optional
        The greatest distance to search to. Vertices beyond it count as unreachable.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``distance`` and its ``predecessor`` on a shortest path.
        They are ``inf`` and null if no path leads there, and a source has no predecessor.

    Raises
    ------
    ValueError
        If there is no source or one is not in the graph, ``cutoff`` or a weight is negative, or the
        graph is closed.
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
    cutoff = math.inf if cutoff is None else check_real("cutoff", cutoff, 0, finite=False)
    proxy = get_proxy(g)
    proxy.check_non_negative_weights("sssp")
    return proxy.run_algorithm("sssp", _job, locate_sources(proxy, source), cutoff)


def locate_sources(proxy: GraphProxy, source: Any) -> ByVertex:
    """Check a search's ``source``, which is one ID or a collection of IDs."""
    ids = one_or_more_vertices(source, proxy.info.id_type)
    ids = ids.compute() if isinstance(ids, dd.Series) else ids
    if ids.empty:
        raise ValueError("source must name at least one vertex")
    values = proxy.check_ids("source", ids).values
    return ByVertex(values[~values.index.duplicated()])


def _job(graph: LocalGraph, source: pd.Series, cutoff: float) -> pd.DataFrame:
    partition, frontier = graph.partition, graph.slots_of(source, "source")
    names = ParentNames(graph)
    search = graph.outgoing.shortest_paths(names.by_slot)
    search.start(frontier)
    mean_degree = max(partition.stored_edges / partition.num_vertices, 1)
    relax_until_settled(graph, search, partition.mean_weight / mean_degree**2, cutoff)
    distance, parent = search.distance, search.parent
    if cutoff < math.inf:
        beyond = distance > cutoff
        distance[beyond], parent[beyond] = math.inf, NO_VERTEX
    return graph.result(distance=distance, predecessor=names.to_ids(parent))


def relax_until_settled(
    graph: LocalGraph, search: ShortestPaths, width: float, cutoff: float, rounds: int | None = 0
) -> None:
    """Visit all vertices within ``cutoff``, whose neighbours then have distances too.

    ``width`` is the first bucket's, and ``rounds`` are those already reported. With None, the
    caller reports progress.
    """
    target = _HOST_VISITS if graph.xp is np else _DEVICE_VISITS
    limit, visits = -math.inf, 0
    while True:
        nearest, most_visits = graph.world.allreduce(np.array([-search.nearest(), visits]), "max")
        nearest = -float(nearest)
        if nearest == math.inf or nearest > cutoff:
            return
        if nearest > limit:
            if most_visits < target:
                width = max(2 * width, math.ulp(nearest))
            elif most_visits > 4 * target:
                width /= 2
            limit, visits = min(nearest + width, cutoff), 0
        visits += search.advance(limit)
        if rounds is not None:
            progress(graph.grid.handle, rounds := rounds + 1)
