"""Random walks: uniform, biased by the weights, and node2vec."""

from __future__ import annotations

import math
from collections.abc import Sequence

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_integer, check_real
from ccl_session.graph._algorithms.sampling import streams
from ccl_session.graph._algorithms.sampling.node2vec import Node2vec
from ccl_session.graph._algorithms.sampling.sampler import Sampler, StartVertices, run_sampler
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels.arrays import concatenate_ranges, repeat

# Within these, no product of a bias and a sum of shares overflows.
_BIAS_RANGE = 1e-100, 1e100


def uniform_random_walks(
    g: Graph, start_vertices: StartVertices, max_depth: int, *, seed: int = 0
) -> dd.DataFrame:
    """Walk from each start vertex, along out-edges that are all equally likely.

    Parameters
    ----------
    g : Graph
        The graph. Its weights don't affect the walks. A loop is an edge like any other.
    start_vertices : ID, or collection or Series of IDs
        Where the walks start. A vertex has a walk of its own for each time that it is given. A Dask
        Series never passes through the client.
    max_depth : int
        The number of edges in a walk, unless it comes to a dead end first.
    seed : int, default 0
        The random seed, at least 0. The same seed gives the same walks on every grid.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``walk`` and ``step``, in that order, with its ``vertex``. A walk's number is
        its position in ``start_vertices``, and step 0 is its start. With a weighted graph there is
        also the ``weight`` of the edge that led to the vertex, which is NaN at step 0.

    Raises
    ------
    ValueError
        If a start vertex is not in the graph, an argument is negative, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import networkx as nx
    >>> from ccl_session import graph
    >>> g = graph.Graph.from_networkx(comms, nx.path_graph(4, nx.DiGraph))
    >>> graph.uniform_random_walks(g, [0, 2], 2).compute()
       walk  step  vertex
    0     0     0       0
    1     0     1       1
    2     0     2       2
    3     1     0       2
    4     1     1       3
    """
    return _run("uniform_random_walks", g, start_vertices, max_depth, seed, biased=False)


def biased_random_walks(
    g: Graph, start_vertices: StartVertices, max_depth: int, *, seed: int = 0
) -> dd.DataFrame:
    """Walk from each start vertex, along out-edges whose chances are in proportion to the weights.

    Parameters
    ----------
    g : Graph
        The graph. An edge of weight 0 is never taken, so a vertex that has no other is a dead end.
        Without weights, the walks are uniform.
    start_vertices : ID, or collection or Series of IDs
        Where the walks start. A vertex has a walk of its own for each time that it is given. A Dask
        Series never passes through the client.
    max_depth : int
        The number of edges in a walk, unless it comes to a dead end first.
    seed : int, default 0
        The random seed, at least 0. The same seed gives the same walks on every grid.

    Returns
    -------
    dask.dataframe.DataFrame
        The walks, as from `uniform_random_walks`.

    Raises
    ------
    ValueError
        If a start vertex is not in the graph, an argument is out of range, a weight is negative, or
        the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": ["a", "a"], "dst": ["b", "c"], "weight": [9, 1]})
    >>> g = graph.Graph.from_edges(comms, edges, weight="weight")
    >>> walks = graph.biased_random_walks(g, ["a"] * 1000, 1).compute()
    >>> walks.query("step == 1")["vertex"].value_counts(normalize=True).round(1).to_dict()
    {'b': 0.9, 'c': 0.1}
    """
    return _run("biased_random_walks", g, start_vertices, max_depth, seed, biased=True)


def node2vec_random_walks(
    g: Graph,
    start_vertices: StartVertices,
    max_depth: int,
    *,
    p: float = 1.0,
    q: float = 1.0,
    seed: int = 0,
) -> dd.DataFrame:
    """Walk from each start vertex as node2vec does, with a memory of the previous vertex.

    The first step is that of `biased_random_walks`. In later ones, an edge's weight is divided by
    ``p`` if it leads back to the previous vertex, is unchanged if it leads to an out-neighbour of
    that vertex, and is divided by ``q`` otherwise.

    Parameters
    ----------
    g : Graph
        The graph. Without weights, each edge weighs 1. An edge of weight 0 is never taken, but it
        still makes a neighbour.
    start_vertices : ID, or collection or Series of IDs
        Where the walks start. A vertex has a walk of its own for each time that it is given. A Dask
        Series never passes through the client.
    max_depth : int
        The number of edges in a walk, unless it comes to a dead end first.
    p : float, default 1.0
        The return parameter, from 1e-100 to 1e100. With a higher one, walks turn back less often.
    q : float, default 1.0
        The in-out parameter, from 1e-100 to 1e100. With a higher one, walks stay nearer.
    seed : int, default 0
        The random seed, at least 0. The same seed gives the same walks on every grid.

    Returns
    -------
    dask.dataframe.DataFrame
        The walks, as from `uniform_random_walks`.

    Raises
    ------
    ValueError
        If a start vertex is not in the graph, an argument is out of range, a weight is negative, or
        the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import networkx as nx
    >>> from ccl_session import graph
    >>> g = graph.Graph.from_networkx(comms, nx.path_graph(4))
    >>> walks = graph.node2vec_random_walks(g, [0, 3], 4, p=1e9).compute()
    >>> walks.groupby("walk")["vertex"].agg(list).tolist()
    [[0, 1, 2, 3, 2], [3, 2, 1, 0, 1]]
    """
    p, q = check_real("p", p, *_BIAS_RANGE), check_real("q", q, *_BIAS_RANGE)
    return _run("node2vec_random_walks", g, start_vertices, max_depth, seed, biased=True, p=p, q=q)


def _run(
    name: str,
    g: Graph,
    start_vertices: StartVertices,
    max_depth: int,
    seed: int,
    biased: bool,
    p: float = 1,
    q: float = 1,
) -> dd.DataFrame:
    max_depth, proxy = check_integer("max_depth", max_depth, 0), get_proxy(g)
    if biased:
        proxy.check_non_negative_weights(name)
    return run_sampler(proxy, name, start_vertices, seed, _job, max_depth, biased, p, q)


def _job(sampler: Sampler, max_depth: int, biased: bool, p: float, q: float) -> pd.DataFrame:
    graph, lists = sampler.graph, sampler.lists
    choices, node2vec = lists.weighted if biased else lists.uniform, Node2vec(sampler, p, q)

    def advance(rows: Array, random: Array, *previous: Array) -> list[Array]:
        choose = node2vec.choose if previous else choices.choose
        return lists.describe(choose(rows, random, *previous))

    walks, current = graph.xp.arange(len(sampler.starts)), sampler.starts
    previous: list[Array] = []  # Only node2vec sends it, from its second step on.
    no_weights = [] if lists.block.weights is None else [graph.xp.full(len(walks), math.nan)]
    steps = [[walks, current, *no_weights]]
    while len(steps) <= max_depth and graph.world.allreduce(len(walks)):
        random = streams.split(sampler.streams[walks], len(steps))
        found = sampler.ask(advance, current, random, *previous)
        goes_on = graph.xp.flatnonzero(found[0] >= 0)
        if (p, q) != (1, 1):
            previous = [current[goes_on]]
        steps.append([column[goes_on] for column in (walks, *found)])
        walks, current = steps[-1][:2]
        progress(graph.grid.handle, len(steps) - 1, max_depth)
    return _table(sampler, steps)


def _table(sampler: Sampler, steps: Sequence[Sequence[Array]]) -> pd.DataFrame:
    """Order by walk what each step has: the walks that made it, their vertices and any weights."""
    xp = sampler.graph.xp
    lengths = xp.zeros(len(sampler.starts), "int64")
    for walks, *_ in steps:
        lengths[walks] += 1
    firsts = xp.cumsum(lengths) - lengths
    vertices, *weights = columns = [xp.empty(int(lengths.sum()), x.dtype) for x in steps[0][1:]]
    for step, (walks, *values) in enumerate(steps):
        for column, part in zip(columns, values, strict=True):
            column[firsts[walks] + step] = part
    return sampler.table(
        *weights,
        walk=repeat(sampler.positions, lengths),
        step=concatenate_ranges(xp.zeros_like(lengths), lengths),
        vertex=sampler.ids(vertices),
    )
