"""Vertex degrees."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph


def degrees(g: Graph) -> dd.DataFrame:
    """Gives ``vertex`` and ``degree``, and for a directed graph ``in_degree`` and ``out_degree``.

    They count edges, not weights. A loop adds 2 to ``degree``.
    """
    return get_proxy(g).compute("degrees", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    inward = graph.incoming.major_degrees()
    if not graph.partition.directed:
        return graph.result(degree=inward + graph.partition.loops)
    outward = graph.incoming.minor_sums().astype("int64")
    return graph.result(degree=inward + outward, in_degree=inward, out_degree=outward)
