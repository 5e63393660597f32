"""Louvain communities, and the job that Leiden and ECG share with it."""

from __future__ import annotations

import functools
import itertools
import math
import uuid
from collections.abc import Callable
from typing import TypeAlias

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session import Handle, progress
from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_integer, check_real
from ccl_session.graph._algorithms.louvain.level import Level, number_communities
from ccl_session.graph._algorithms.louvain.local_moving import Sweeps
from ccl_session.graph._algorithms.louvain.multilevel import louvain_search
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph

Search: TypeAlias = Callable[[LocalGraph, Level, Sweeps], Array]
"""Returns a label for each vertex of the finest level, the same on all ranks."""


def louvain(
    g: Graph,
    *,
    resolution: float = 1.0,
    threshold: float = 1e-7,
    seed: int = 0,
    max_iter: int = 64,
    max_level: int | None = None,
) -> tuple[dd.DataFrame, float]:
    """Find communities of high modularity by the Louvain method.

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
        The greatest number of sweeps over the vertices each time that they move on a level.
        Reaching it is not an error.
    max_level : int, optional
        The greatest number of levels. With 1, vertices move but communities are never merged. By
        default there is no limit.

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
    >>> communities, modularity = graph.louvain(g)
    >>> sorted(sorted(group) for _, group in communities.compute().groupby("community")["vertex"])
    [[0, 1, 2], [3, 4, 5]]
    >>> round(modularity, 3)
    0.357
    """
    search = functools.partial(_search, max_level=check_max_level(max_level))
    return find_communities("louvain", g, search, resolution, threshold, max_iter, seed)


def _search(graph: LocalGraph, finest: Level, sweeps: Sweeps, max_level: float) -> Array:
    return louvain_search(finest, sweeps, max_level)


def check_max_level(max_level: int | None) -> float:
    return math.inf if max_level is None else check_integer("max_level", max_level, 1)


def find_communities(
    name: str,
    g: Graph,
    search: Search,
    resolution: float,
    threshold: float,
    max_iter: int,
    seed: int,
) -> tuple[dd.DataFrame, float]:
    """Check the arguments, run ``search`` on all ranks, and return what ``louvain`` does."""
    options = (
        check_real("resolution", resolution, 0),
        check_real("threshold", threshold, 0),
        check_integer("max_iter", max_iter, 1),
        check_integer("seed", seed, 0),
    )
    proxy = get_proxy(g)
    proxy.check_non_negative_weights(name)
    # The job returns the frame, so it leaves the modularity in handle.state for a second job.
    key = f"modularity-{uuid.uuid4().hex}"

    def attempt() -> tuple[dd.DataFrame, float]:
        communities = proxy.run_algorithm(name, _job, search, *options, key)
        return communities, proxy.comms.run(_read_modularity, key)[0]

    try:
        return proxy.with_retries(name, attempt)
    finally:
        proxy.comms.release(key)


def _read_modularity(handle: Handle, key: str) -> float:
    return float(handle.state[key])


def _job(
    graph: LocalGraph,
    search: Search,
    resolution: float,
    threshold: float,
    max_iter: int,
    seed: int,
    key: str,
) -> pd.DataFrame:
    grid = graph.grid
    random = np.random.default_rng([seed, grid.world.rank])
    finest = Level.from_graph(graph, graph.incoming, resolution)
    # The bar counts steps on all levels. It has no total, as their number isn't known in advance.
    steps = itertools.count(1)
    sweeps = Sweeps(random, threshold, max_iter, lambda: progress(grid.handle, next(steps)))
    labels = search(graph, finest, sweeps)
    grid.handle.state[key] = finest.modularity(labels)
    is_vertex = grid.all_ranks.allgather(graph.full(True, "bool"))
    numbers, _ = number_communities(labels[is_vertex], len(labels))
    return graph.result(community=numbers[labels[grid.all_ranks.own]])
