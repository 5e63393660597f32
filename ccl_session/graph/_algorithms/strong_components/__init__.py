"""Strongly connected components.

Every step keeps the components of the vertices that still have edges, and leaves fewer of those:

1. ``splitting`` trims, and searches forwards and backwards: first from one pivot, which finds the
   giant component that most graphs have, and later from all vertices, which is called colouring.
2. If those searches take many rounds, ``elimination`` shortens the paths.
3. Once no more edges are left than one rank's share of the graph, SciPy finishes on that rank.
"""

from __future__ import annotations

import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import scipy.sparse
from scipy.sparse import csgraph

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._algorithms.components import connected_components, consecutive_labels
from ccl_session.graph._algorithms.strong_components.elimination import Elimination
from ccl_session.graph._algorithms.strong_components.remainder import Remainder
from ccl_session.graph._algorithms.strong_components.splitting import split
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.grid import exchange
from ccl_session.graph._partition.local import LocalGraph

# The rounds after which a search is first given up, and their growth each time that happens.
_FIRST_MAX_ROUNDS = 24
_MAX_ROUNDS_GROWTH = 4
# A GPU leaves no more edges than this to the host.
_MAX_HOST_EDGES = 2**22


def strongly_connected_components(g: Graph) -> dd.DataFrame:
    """Label the strongly connected components, in which a path leads from each vertex to each.

    Parameters
    ----------
    g : Graph
        The graph. If it is undirected, these are its connected components.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its component's ``label``. Labels are consecutive from 0.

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
    >>> labels = graph.strongly_connected_components(g).compute()
    >>> sorted(sorted(vertices) for _, vertices in labels.groupby("label")["vertex"])
    [[0, 1, 2], [3]]
    """
    proxy = get_proxy(g)
    if not g.directed:
        return connected_components(g)
    return proxy.run_algorithm("strongly-connected-components", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    grid, steps = graph.grid, itertools.count(1)
    share = graph.partition.stored_edges // graph.world.size
    if graph.xp is not np:
        share = min(share, _MAX_HOST_EDGES)
    roots = grid.own_numbers()  # For each slot, the vertex that stands for its component.
    rest, elimination, max_rounds = Remainder.of(graph), Elimination(graph), _FIRST_MAX_ROUNDS
    while rest.count > share:
        step = next(steps)
        rest, is_complete = split(rest, roots, max_rounds, from_pivot=step == 1)
        progress(grid.handle, step)
        if is_complete:
            continue
        if max_rounds == _FIRST_MAX_ROUNDS and _ids_are_in_order(graph, rest):
            return graph.result(label=consecutive_labels(graph, roots))
        max_rounds *= _MAX_ROUNDS_GROWTH
        for shorter in elimination.shorten(rest, max_rounds):
            rest = shorter
            progress(grid.handle, next(steps))
            if rest.count <= share:
                break
    _finish_on_one_rank(rest, roots)
    elimination.restore(roots)
    return graph.result(label=consecutive_labels(graph, roots))


def _ids_are_in_order(graph: LocalGraph, rest: Remainder) -> bool:
    """Whether all edges lead to greater IDs, or all to lesser ones, so that there is no cycle.

    That is so in citations, histories and other graphs whose vertices are numbered as they arise.
    """
    ids = graph.partition.ids
    if ids.dtype.kind not in "iu":
        return False
    values = graph.full(0, "int64")
    values[: len(ids)] = graph.xp.asarray(ids.to_numpy().view("int64"))
    at_sources, at_targets = rest.at_ends(values)
    return graph.world.allreduce(int((at_sources < at_targets).sum())) in (0, rest.count)


def _finish_on_one_rank(rest: Remainder, roots: Array) -> None:
    grid, ends = rest.grid, rest.ends()
    counts = [len(ends[0])] + [0] * (grid.world.size - 1)
    sources, targets = map(to_host, exchange(grid.world, counts, *ends)[0])
    size = grid.all_ranks.span if len(sources) else 0
    matrix = scipy.sparse.csr_array((np.ones(len(sources)), (targets, sources)), (size, size))
    count, labels = csgraph.connected_components(matrix, connection="strong")
    numbers, root_of = np.arange(size, dtype="int32"), np.empty(count, "int32")
    root_of[labels] = numbers
    joined = numbers[root_of[labels] != numbers]
    slots, found = grid.send_to_owners(*map(grid.xp.asarray, (joined, root_of[labels[joined]])))
    roots[slots] = found
