"""Core numbers and k-cores, by peeling off the vertices of least degree."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.validation import check_integer
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.derive import Selection, select_vertices
from ccl_session.graph._partition.local import LocalGraph


def core_number(g: Graph) -> dd.DataFrame:
    """Compute each vertex's core number.

    That is the largest k for which the vertex is in a subgraph whose degrees are all at least k.

    Parameters
    ----------
    g : Graph
        The graph. Both in-edges and out-edges count toward a degree. Loops and weights are ignored.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``core_number``.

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
    >>> graph.core_number(g).compute().sort_values("vertex")["core_number"].tolist()
    [2, 2, 2, 1]
    """
    return get_proxy(g).run_algorithm("core-number", _job)


def k_core(g: Graph, k: int | None = None) -> Graph:
    """Build the k-core, the largest subgraph whose degrees are all at least k.

    Parameters
    ----------
    g : Graph
        The graph. Both in-edges and out-edges count toward a degree. Loops and weights don't count,
        but the k-core keeps them.
    k : int, optional
        The least degree. By default it is the largest core number, which gives the main core.

    Returns
    -------
    Graph
        A new graph, which stays valid when ``g`` is closed. It may have no vertices.

    Raises
    ------
    ValueError
        If ``k`` is negative, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> sorted(graph.k_core(g, k=2).vertices().compute())
    [0, 1, 2]
    """
    k = None if k is None else check_integer("k", k, 0)
    return Graph(get_proxy(g).derive("k-core", _select_core, k))


def _job(graph: LocalGraph) -> pd.DataFrame:
    return graph.result(core_number=to_host(_core_numbers(graph)).astype("int64"))


def _select_core(graph: LocalGraph, k: int | None) -> Selection:
    cores = graph.xp.asarray(_core_numbers(graph))
    largest = graph.world.allreduce(int(cores.max()), "max")
    return select_vertices(graph, cores >= (largest if k is None else min(k, largest + 1)))


def _core_numbers(graph: LocalGraph) -> Array:
    world, partition = graph.world, graph.partition
    if partition.directed:
        edges = graph.incoming.unweighted().neighbour_lists(graph.grid.all_ranks, both_ways=True)
        peeling = edges.peeling(edges.major_degrees())
    else:
        peeling = graph.incoming.peeling(graph.incoming.major_degrees() - partition.loops)
    removed, slots = 0, graph.grid.all_ranks.span
    while removed < slots:
        k = world.allreduce(peeling.nearest(), "min")
        while count := world.allreduce(peeling.advance(k)):
            progress(graph.grid.handle, removed := removed + count, slots)
            if world.size == 1:
                break
    return peeling.core
