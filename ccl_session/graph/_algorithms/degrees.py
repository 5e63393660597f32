"""Vertex degrees."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_bool
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels.arrays import repeat
from ccl_session.graph._partition.local import LocalGraph


def degrees(g: Graph, *, weighted: bool = False) -> dd.DataFrame:
    """Count the edges at each vertex, or add up their weights.

    Parameters
    ----------
    g : Graph
        The graph.
    weighted : bool, default False
        Whether an edge counts as its weight, which is 1 if the graph has none. The columns are then
        float64.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``degree``, in which a loop counts twice. A directed
        graph also gives ``in_degree`` and ``out_degree``.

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
    job = _weighted_job if check_bool("weighted", weighted) else _job
    return get_proxy(g).run_algorithm("degrees", job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    inward = graph.incoming.major_degrees()
    if not graph.partition.directed:
        return graph.result(degree=inward + graph.partition.loops)
    outward = graph.incoming.unweighted().minor_sums().astype("int64")
    return graph.result(degree=inward + outward, in_degree=inward, out_degree=outward)


def _weighted_job(graph: LocalGraph) -> pd.DataFrame:
    inward = graph.incoming.product()(graph.full(1))
    if not graph.partition.directed:
        return graph.result(degree=inward + _loop_weights(graph))
    outward = graph.incoming.minor_sums()
    return graph.result(degree=inward + outward, in_degree=inward, out_degree=outward)


def _loop_weights(graph: LocalGraph) -> Array:
    """Return the weight of each slot's loop, which is stored by the vertex's owner."""
    block, owned, loops = graph.incoming.block, graph.incoming.owned, graph.partition.loops
    weights = loops.astype("float64")
    if block.weights is not None:
        slots = graph.xp.flatnonzero(loops)
        counts, positions = block.edges_of(slots + owned.first_major)
        is_loop = block.indices[positions] == repeat(slots + owned.first_minor, counts)
        weights[slots] = block.weights[positions[is_loop]]
    return weights
