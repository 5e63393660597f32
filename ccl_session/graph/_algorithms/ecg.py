"""Ensemble clustering for graphs (Poulin and Théberge, 2019)."""

from __future__ import annotations

import functools

import dask.dataframe as dd

from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_integer, check_real
from ccl_session.graph._algorithms.louvain import check_max_level, find_communities
from ccl_session.graph._algorithms.louvain.level import Level, with_whole_weights
from ccl_session.graph._algorithms.louvain.local_moving import Sweeps, move_vertices
from ccl_session.graph._algorithms.louvain.multilevel import louvain_search
from ccl_session.graph._algorithms.modularity import is_inside
from ccl_session.graph._graph import Graph
from ccl_session.graph._partition.local import LocalGraph


def ecg(
    g: Graph,
    *,
    min_weight: float = 0.05,
    ensemble_size: int = 16,
    resolution: float = 1.0,
    threshold: float = 1e-7,
    seed: int = 0,
    max_iter: int = 64,
    max_level: int | None = None,
) -> tuple[dd.DataFrame, float]:
    """Find communities by ensemble clustering, which varies less with the seed than Louvain.

    The first level of Louvain runs several times, and each run votes for the edges inside its
    communities. Then all of Louvain runs, with the edges weighted by their votes.

    Parameters
    ----------
    g : Graph
        The graph. Its weights and directions are used.
    min_weight : float, default 0.05
        The factor, from 0 to 1, for the weight of an edge without votes. It rises in equal steps
        to 1 for an edge with all the votes.
    ensemble_size : int, default 16
        The number of runs that vote.
    resolution : float, default 1.0
        The factor of the expected edge weight in the modularity, at least 0. Higher values give
        smaller communities.
    threshold : float, default 1e-7
        Vertices stop moving on a level when the modularity has no more than this left to gain.
    seed : int, default 0
        The random seed, at least 0. The same seed on the same grid gives the same communities.
    max_iter : int, default 64
        The greatest number of sweeps over the vertices each time that they move on a level.
    max_level : int, optional
        The greatest number of levels in the last run. By default there is no limit.

    Returns
    -------
    communities : dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``community``. Communities are numbered from 0.
    modularity : float
        The modularity of those communities with the graph's own weights, in its directed form for
        a directed graph.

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
    >>> g = graph.Graph.from_networkx(comms, nx.ring_of_cliques(4, 5))
    >>> communities, modularity = graph.ecg(g)
    >>> communities.compute()["community"].value_counts().tolist()
    [5, 5, 5, 5]
    >>> round(modularity, 3)
    0.659
    """
    search = functools.partial(
        _search,
        min_weight=check_real("min_weight", min_weight, 0, 1),
        ensemble_size=check_integer("ensemble_size", ensemble_size, 1),
        max_level=check_max_level(max_level),
    )
    return find_communities("ecg", g, search, resolution, threshold, max_iter, seed)


def _search(
    graph: LocalGraph,
    finest: Level,
    sweeps: Sweeps,
    min_weight: float,
    ensemble_size: int,
    max_level: float,
) -> Array:
    edges = with_whole_weights(graph, graph.incoming)  # Tiny weights would underflow below.
    weights = graph.xp.zeros(len(edges.block.indices))
    for _ in range(ensemble_size):
        labels = move_vertices(finest, finest.singletons(), sweeps)
        weights += is_inside(edges, labels[graph.grid.all_ranks.own])
    weights *= (1 - min_weight) / ensemble_size
    weights += min_weight
    if edges.block.weights is not None:
        weights *= edges.block.weights
    voted = Level.from_graph(graph, edges.with_weights(weights), finest.resolution)
    return louvain_search(voted, sweeps, max_level)
