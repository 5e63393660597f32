"""The k-truss, by removing the edges that are in too few triangles until none is left."""

from __future__ import annotations

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_integer
from ccl_session.graph._algorithms.triangles import descending_lists
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels.arrays import repeat
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import NeighbourLists
from ccl_session.graph._partition.derive import Selection
from ccl_session.graph._partition.intersections import edge_support
from ccl_session.graph._partition.local import LocalGraph

_EVERY_TRIANGLE = [[1, 1, 1], [1, 1, 1]]
# With a weight of 2 on the edges to be removed, these gains count what each other edge loses.
_BROKEN_TRIANGLES = [[0, 1, 1], [0, 0, 0]]


def k_truss(g: Graph, k: int) -> Graph:
    """Find the largest subgraph in which every edge is in at least ``k - 2`` triangles.

    Parameters
    ----------
    g : Graph
        An undirected graph.
    k : int
        The order of the truss. A clique of `k` vertices is a `k`-truss.

    Returns
    -------
    Graph
        A new graph of those edges, with their weights, and of their ends. It has no loops, and may
        be empty.

    Raises
    ------
    TypeError
        If `k` is not an integer.
    ValueError
        If `k` is negative, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges, directed=False)
    >>> with graph.k_truss(g, 3) as truss:
    ...     truss.num_vertices, truss.num_edges
    (3, 3)
    """
    proxy = get_proxy(g)
    k = check_integer("k", k, 0)
    if g.directed:
        raise ValueError("k_truss needs an undirected graph; use g.to_undirected()")
    return Graph(proxy.derive("k-truss", _job, min(k - 2, g.num_vertices)))


def _job(graph: LocalGraph, least: int) -> Selection:
    lists = descending_lists(graph, graph.incoming)
    if least > 0:
        lists = _peel(graph, lists, least)
    block = lists.block
    sources = repeat(graph.grid.own_numbers(), block.row_lengths())
    return Selection(sources, lists.minor.numbers(block.indices), block.weights)


def _peel(graph: LocalGraph, lists: NeighbourLists, least: int) -> NeighbourLists:
    def count(*masks: Array) -> Array:
        return graph.world.allreduce(np.array([int(graph.xp.count_nonzero(m)) for m in masks]))

    total = graph.world.allreduce(len(lists.block.indices))
    support = edge_support(lists.unweighted(), _EVERY_TRIANGLE)
    while True:
        weak = support < least
        strong, near = ~weak, _near(lists, weak)
        removed, left, affected = count(weak, strong, near).tolist()
        progress(graph.grid.handle, total - left if removed else total, total)
        if not removed:
            return lists
        rest = _select(lists, strong, lists.block.weights)
        # Only edges near a removed one lose triangles. If they are many, a new count is faster.
        if affected < left:
            support[near] -= edge_support(_select(lists, near, weak + 1.0), _BROKEN_TRIANGLES)
            support = support[strong]
        else:
            support = edge_support(rest.unweighted(), _EVERY_TRIANGLE)
        lists = rest


def _near(lists: NeighbourLists, chosen: Array) -> Array:
    """Return a mask of the edges that share an end with a chosen one."""
    xp, block, everyone = lists.xp, lists.block, lists.minor
    edges, is_end = xp.flatnonzero(chosen), xp.zeros(everyone.span, "uint8")
    is_end[block.indices[edges]] = 1
    is_end[everyone.own][xp.searchsorted(block.indptr[1:], edges, side="right")] = 1
    is_end = everyone.comm.allreduce(is_end, "max").view(bool)
    return is_end[block.indices] | repeat(is_end[everyone.own], block.row_lengths())


def _select(lists: NeighbourLists, chosen: Array, weights: Array | None) -> NeighbourLists:
    """Return the edges in the mask ``chosen``, with these weights in place of theirs."""
    old, edges = lists.block, lists.xp.flatnonzero(chosen)
    weights = None if weights is None else weights[edges]
    new = CsrBlock(lists.xp.searchsorted(edges, old.indptr), old.indices[edges], weights, old.width)
    return NeighbourLists(new, lists.major, lists.minor)
