"""Vertex degrees."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph


def degrees(g: Graph) -> dd.DataFrame:
    """Count the edges at each vertex.

    Parameters
    ----------
    g : Graph
        The graph. Its weights are ignored.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``degree``, to which a loop adds 2. A directed graph
        also gives ``in_degree`` and ``out_degree``.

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
    >>> graph.degrees(g).compute().set_index("vertex").sort_index()
            degree  in_degree  out_degree
    vertex
    0            3          2           1
    1            2          1           1
    2            2          1           1
    3            1          0           1
    """
    return get_proxy(g).run_algorithm("degrees", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    inward = graph.incoming.major_degrees()
    if not graph.partition.directed:
        return graph.result(degree=inward + graph.partition.loops)
    outward = graph.incoming.unweighted().minor_sums().astype("int64")
    return graph.result(degree=inward + outward, in_degree=inward, out_degree=outward)
