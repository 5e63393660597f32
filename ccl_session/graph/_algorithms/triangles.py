"""Triangle counts.

Each edge points from its higher vertex number to its lower, which is toward the higher degree, so
no vertex has many out-edges. Each triangle is then found once: as an edge from v to u, and a
vertex that is in the lists of both.
"""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels.block import Direction
from ccl_session.graph._partition.adjacency import Adjacency, NeighbourLists
from ccl_session.graph._partition.intersections import blocks_in_turn
from ccl_session.graph._partition.local import LocalGraph


def triangle_count(g: Graph) -> dd.DataFrame:
    """Count the triangles that each vertex is in.

    Parameters
    ----------
    g : Graph
        The graph. Directions, loops and weights are ignored.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``triangle_count``. The number of triangles in the graph
        is a third of that column's sum.

    Raises
    ------
    ValueError
        If the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> graph.triangle_count(g).compute().sort_values("vertex")["triangle_count"].tolist()
    [1, 1, 1, 0]
    """
    return get_proxy(g).run_algorithm("triangle-count", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    lists = descending_lists(graph, graph.incoming.unweighted())
    return graph.result(triangle_count=count_triangles(graph, lists))


def descending_lists(
    graph: LocalGraph, edges: Adjacency, combine: str | None = None
) -> NeighbourLists:
    """List each edge but the loops once, at its end with the higher number.

    ``combine`` merges the two directions of a directed edge, as for ``merge_keys``.
    """
    everyone = graph.grid.all_ranks
    indices = graph.xp.arange(everyone.own.start, everyone.own.stop)
    names = graph.grid.own_numbers().astype("int64") << 32 | indices
    direction = Direction.DESCENDING if graph.partition.directed else Direction.IF_DESCENDING
    return edges.contract(everyone, names, [direction], combine)


def count_triangles(graph: LocalGraph, lists: NeighbourLists) -> Array:
    """Return the number of triangles of each slot, given the ``descending_lists``."""
    everyone = graph.grid.all_ranks
    counts = graph.xp.zeros(everyone.span, "int64")
    for rank, others in blocks_in_turn(graph.world, lists.block):
        first = rank * everyone.slots
        lists.kernels.intersect(lists.block, everyone.own.start, others, first, counts)
        progress(graph.grid.handle, rank + 1, graph.world.size)
    return everyone.reduce_scatter(counts)
