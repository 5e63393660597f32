"""Local clustering coefficients."""

from __future__ import annotations

from typing import Literal

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.triangles import count_triangles, descending_lists
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.intersections import edge_support
from ccl_session.graph._partition.local import LocalGraph

# A side of a triangle weighs 2 if it has edges both ways, and otherwise 1. These tables say what a
# triangle adds to a side, by that side's weight and by the sum of the other two.
_GAINS = {
    # The product of the three weights.
    "networkx": [[1, 2, 4], [2, 4, 8]],
    # The others less its own, so that a corner's two sides get twice the opposite side's weight.
    "graphalytics": [[1, 2, 3], [0, 1, 2]],
}


def clustering(
    g: Graph, *, directed_form: Literal["networkx", "graphalytics"] = "networkx"
) -> dd.DataFrame:
    """Compute the fraction of each vertex's possible triangles that exist.

    Parameters
    ----------
    g : Graph
        The graph. Loops and weights are ignored.
    directed_form : {"networkx", "graphalytics"}, default "networkx"
        The definition for a directed graph. NetworkX's, which is Fagiolo's, counts a triangle once
        for each choice of an edge on each of its sides. That of LDBC Graphalytics divides the edges
        among a vertex's n distinct neighbours, in-neighbours or out-neighbours, by ``n * (n - 1)``.
        On an undirected graph, the two agree.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``clustering``. That is 0 for a vertex with fewer than
        two neighbours.

    Raises
    ------
    ValueError
        If `directed_form` is unknown, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges, directed=False)
    >>> graph.clustering(g).compute().sort_values("vertex")["clustering"].round(2).tolist()
    [0.33, 1.0, 1.0, 0.0]
    """
    proxy = get_proxy(g)
    if not isinstance(directed_form, str) or directed_form not in _GAINS:
        raise ValueError(
            f"directed_form must be 'networkx' or 'graphalytics', not {directed_form!r}"
        )
    return proxy.run_algorithm("clustering", _job, directed_form)


def _job(graph: LocalGraph, directed_form: str) -> pd.DataFrame:
    closed, possible = (
        _directed(graph, directed_form) if graph.partition.directed else _undirected(graph)
    )
    return graph.result(clustering=closed / graph.xp.maximum(possible, 1))


def _undirected(graph: LocalGraph) -> tuple[Array, Array]:
    triangles = count_triangles(graph, descending_lists(graph, graph.incoming.unweighted()))
    degrees = graph.incoming.major_degrees() - graph.partition.loops
    return 2 * triangles, degrees * (degrees - 1)


def _directed(graph: LocalGraph, form: str) -> tuple[Array, Array]:
    sides = descending_lists(graph, graph.incoming.unweighted(), "sum")
    support = edge_support(sides, _GAINS[form]).astype("float64")
    closed = _sum_at_both_ends(sides.with_weights(support)) / 2
    neighbours = sides.major_degrees() + sides.unweighted().minor_sums()
    if form == "graphalytics":
        return closed, neighbours * (neighbours - 1)
    degrees = _sum_at_both_ends(sides)
    reciprocated = degrees - neighbours
    return closed, degrees * (degrees - 1) - 2 * reciprocated


def _sum_at_both_ends(edges: Adjacency) -> Array:
    return edges.product()(edges.xp.ones(edges.major.slots)) + edges.minor_sums()
