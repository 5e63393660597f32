"""Direction-optimizing breadth-first search: pull in the first levels, and push in the rest."""

from __future__ import annotations

import math
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.validation import check_integer
from ccl_session.graph._algorithms.sssp import locate_sources, relax_until_settled
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._partition.frontiers import ShortestPaths
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.parents import ParentNames

# Pulling reads the edges in order, stops at a vertex's first parent, and needs no transpose. On a
# CPU it finishes a graph of few levels sooner, and such graphs are seldom sparser than this.
_MIN_DEGREE_TO_PULL = 5
# The search pushes once pulling has cost as much as this many passes over the edges.
_MAX_PULL_PASSES = 8


def bfs(g: Graph, source: Any, *, depth_limit: int | None = None) -> dd.DataFrame:
    """Find the paths with the fewest edges from one or several vertices, by breadth-first search.

    Parameters
    ----------
    g : Graph
        The graph. Its weights are ignored.
    source : vertex ID, or list, set, array or Series of them
        Where the paths start. Of several sources, each vertex's path starts at the nearest. A tuple
        is one vertex's ID, if the graph's IDs can be tuples.
    depth_limit : int, optional
        The greatest number of edges in a path. Vertices beyond it count as unreachable.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``distance`` in edges and its ``predecessor`` on a
        shortest path. Both are null if no path leads there, and a source has no predecessor.

    Raises
    ------
    ValueError
        If there is no source or one is not in the graph, ``depth_limit`` is negative, or the graph
        is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> graph.bfs(g, 1).compute().set_index("vertex").sort_index()
            distance  predecessor
    vertex
    0              2            2
    1              0         <NA>
    2              1            1
    3           <NA>         <NA>
    """
    depth = NO_VERTEX  # More than any path has edges.
    if depth_limit is not None:
        depth = min(check_integer("depth_limit", depth_limit, 0), depth)
    proxy = get_proxy(g)
    return proxy.run_algorithm("bfs", _job, locate_sources(proxy, source), depth)


def _job(graph: LocalGraph, source: pd.Series, depth: int) -> pd.DataFrame:
    partition, sources = graph.partition, graph.slots_of(source, "source")
    names = ParentNames(graph)
    if graph.xp is np and partition.stored_edges >= _MIN_DEGREE_TO_PULL * partition.num_vertices:
        distance, parent = _pull_then_push(graph, sources, names.by_slot, depth)
    else:
        search = graph.outgoing.unweighted().shortest_paths(names.by_slot)
        search.start(sources)
        distance, parent = _push(graph, search, depth, 0)
    return graph.result(distance=distance, predecessor=names.to_ids(parent))


def _pull_then_push(
    graph: LocalGraph, sources: Array, names: Array | None, depth: int
) -> tuple[Any, Array]:
    """Return each slot's distance, as a nullable array, and its parent."""
    partition, levels = graph.partition, graph.incoming.levels(sources, names)
    budget = _MAX_PULL_PASSES * partition.stored_edges
    while budget > 0:
        found = scanned = 0
        if levels.depth < depth:
            found, scanned = graph.world.allreduce(np.array(levels.advance())).tolist()
        if not found:
            return pd.arrays.IntegerArray(levels.level, levels.unreached), levels.parents()
        budget -= scanned + partition.num_vertices
        progress(graph.grid.handle, levels.depth)

    search, parent = graph.outgoing.unweighted().shortest_paths(names), levels.parents()
    is_last = levels.level == levels.depth
    search.distance[:] = np.where(levels.unreached | is_last, math.inf, levels.level)
    search.parent[:] = parent
    frontier = np.flatnonzero(is_last)
    search.offer(frontier, levels.level[frontier].astype("float64"), parent[frontier])
    return _push(graph, search, depth, levels.depth)


def _push(graph: LocalGraph, search: ShortestPaths, depth: int, rounds: int) -> tuple[Any, Array]:
    relax_until_settled(graph, search, 1, depth - 1, rounds)
    distance = to_host(search.distance)
    unreached = np.isinf(distance)
    hops = np.where(unreached, 0, distance).astype("int64")
    return pd.arrays.IntegerArray(hops, unreached), search.parent
