"""Communities by synchronous label propagation, as LDBC Graphalytics defines its CDLP."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.validation import check_integer
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.id_order import IdOrder
from ccl_session.graph._partition.local import LocalGraph


def label_propagation(g: Graph, *, max_iter: int = 10) -> dd.DataFrame:
    """Find communities by label propagation, as the LDBC Graphalytics benchmark defines it.

    Each vertex starts with its ID as its label. In each step, all vertices at once take the label
    that most of their neighbours have, and the smallest one in a tie. A vertex without neighbours
    keeps its label. Nothing is random, so the result is the same on every grid.

    Integers, strings, UUIDs and tuples of those are ordered by value. Other IDs, and IDs of mixed
    types, have a fixed order that may differ from Python's.

    Parameters
    ----------
    g : Graph
        The graph. Its weights and loops are ignored. In a directed graph, in-neighbours and
        out-neighbours both count, so a vertex that is both counts twice.
    max_iter : int, default 10
        The number of steps. The labels may never settle, and that is not an error.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``label``, which is a vertex ID.

    Raises
    ------
    ValueError
        If ``max_iter`` is negative, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import networkx as nx
    >>> from ccl_session import graph
    >>> g = graph.Graph.from_networkx(comms, nx.barbell_graph(4, 0))
    >>> graph.label_propagation(g).compute().sort_values("vertex")["label"].tolist()
    [0, 0, 0, 0, 4, 4, 4, 4]
    """
    max_iter = check_integer("max_iter", max_iter, 0)
    return get_proxy(g).run_algorithm("label-propagation", _job, max_iter)


def _job(graph: LocalGraph, max_iter: int) -> pd.DataFrame:
    everyone, partition = graph.grid.all_ranks, graph.partition
    order = IdOrder.of(graph)
    lists = graph.incoming.unweighted().neighbour_lists(everyone, both_ways=partition.directed)
    before = labels = everyone.allgather(order.ordinals)
    for step in range(1, max_iter + 1):
        own = lists.kernels.commonest_labels(lists.block, labels, everyone.own.start)
        two_before, before, labels = before, labels, everyone.allgather(own)
        progress(graph.grid.handle, step, max_iter)
        if bool((labels == two_before).all()):  # From here on they stay, or alternate.
            labels = before if (max_iter - step) % 2 else labels
            break
    return graph.result(label=order.ids(graph, labels[everyone.own][: len(partition.ids)]))
