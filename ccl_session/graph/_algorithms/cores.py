"""Core numbers, by peeling off the vertices of least degree."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.arrays import count_by_index, sorted_unique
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
    return get_proxy(g).compute("core-number", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    xp, world = graph.xp, graph.world
    sides = [graph.incoming, graph.outgoing] if graph.partition.directed else [graph.incoming]
    degree = sum((edges.major_degrees() - graph.partition.loops for edges in sides), graph.full(0))
    core = graph.full(0, "int64")
    remains = graph.full(True, "bool")
    done = 0
    while done < graph.partition.num_vertices:
        k = int(world.allreduce(float(xp.where(remains, degree, xp.inf).min()), "min"))
        peeled = xp.flatnonzero(remains & (degree <= k))
        while count := world.allreduce(len(peeled)):
            progress(graph.grid.handle, done := done + count, graph.partition.num_vertices)
            core[peeled] = k
            remains[peeled] = False
            touched = []
            for edges in sides:
                losses = count_by_index(edges.expand(peeled), edges.minor.span)
                slots, lost = edges.minor.send_to_owners(*losses)
                xp.add.at(degree, slots, -lost)
                touched.append(slots)
            slots = xp.concatenate(touched)
            peeled = sorted_unique(slots[remains[slots] & (degree[slots] <= k)])
    return graph.result(core_number=core)
