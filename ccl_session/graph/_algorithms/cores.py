"""Core numbers, by peeling off the vertices of least degree."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import to_host
from ccl_session.graph._graph import Graph, get_proxy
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


def _job(graph: LocalGraph) -> pd.DataFrame:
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
    return graph.result(core_number=to_host(peeling.core).astype("int64"))
