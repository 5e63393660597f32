"""Leiden communities (Traag, Waltman and van Eck, 2019)."""

from __future__ import annotations

import functools
import math

import dask.dataframe as dd

from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_integer
from ccl_session.graph._algorithms.louvain import check_max_level, find_communities
from ccl_session.graph._algorithms.louvain.level import Level
from ccl_session.graph._algorithms.louvain.local_moving import Sweeps
from ccl_session.graph._algorithms.louvain.multilevel import leiden_search
from ccl_session.graph._graph import Graph
from ccl_session.graph._partition.local import LocalGraph


def leiden(
    g: Graph,
    *,
    resolution: float = 1.0,
    threshold: float = 1e-7,
    seed: int = 0,
    max_iter: int = 64,
    max_level: int | None = None,
    n_iterations: int = 2,
) -> tuple[dd.DataFrame, float]:
    """Find connected communities of high modularity by the Leiden method.

    Unlike Louvain, it splits the communities into connected parts before it coarsens the graph.
    So every community is connected, whatever the arguments. In a directed graph it is weakly
    connected.

    Parameters
    ----------
    g : Graph
        The graph. Its weights and directions are used.
    resolution : float, default 1.0
        The factor of the expected edge weight in the modularity, at least 0. Higher values give
        smaller communities.
    threshold : float, default 1e-7
        Vertices stop moving on a level when the modularity has no more than this left to gain.
    seed : int, default 0
        The random seed, at least 0. The same seed on the same grid gives the same communities.
    max_iter : int, default 64
        The greatest number of sweeps over the vertices of a level. Reaching it is not an error.
    max_level : int, optional
        The greatest number of levels on which vertices move, in each iteration. By default there
        is no limit.
    n_iterations : int, default 2
        How often the method runs at most, each time from the communities of the time before. It
        stops when an iteration gains no more than ``threshold``.

    Returns
    -------
    communities : dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``community``. Communities are numbered from 0.
    modularity : float
        The modularity of those communities, in its directed form for a directed graph.

    Raises
    ------
    ValueError
        If an argument is out of range, a weight is negative, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import networkx as nx
    >>> from ccl_session import graph
    >>> g = graph.Graph.from_networkx(comms, nx.barbell_graph(3, 0))
    >>> communities, modularity = graph.leiden(g)
    >>> sorted(sorted(group) for _, group in communities.compute().groupby("community")["vertex"])
    [[0, 1, 2], [3, 4, 5]]
    >>> round(modularity, 3)
    0.357
    """
    search = functools.partial(
        _search,
        max_level=check_max_level(max_level),
        n_iterations=check_integer("n_iterations", n_iterations, 1),
    )
    return find_communities("leiden", g, search, resolution, threshold, max_iter, seed)


def _search(
    graph: LocalGraph, finest: Level, sweeps: Sweeps, max_level: float, n_iterations: int
) -> Array:
    labels, modularity = finest.singletons(), -math.inf
    for _ in range(n_iterations):
        found = leiden_search(finest, labels, sweeps, max_level)
        # Ranks must agree on when to stop, even if their sums round differently.
        score = graph.world.allreduce(finest.modularity(found), "max")
        if score <= modularity + sweeps.threshold:
            break
        labels, modularity = found, score
    return labels
