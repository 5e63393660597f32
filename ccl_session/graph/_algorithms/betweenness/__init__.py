"""Betweenness centrality of vertices and of edges."""

from __future__ import annotations

import math
import numbers
from dataclasses import replace
from typing import Any

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_bool, check_integer
from ccl_session.graph import _queries
from ccl_session.graph._algorithms import sources
from ccl_session.graph._algorithms.betweenness.by_distance import add_by_distance
from ccl_session.graph._algorithms.betweenness.by_hops import Totals, add_by_hops
from ccl_session.graph._algorithms.distances import batches_with_distances
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.shuffle import key_parts, shuffle_keys
from ccl_session.graph._proxy import GraphProxy


def betweenness_centrality(
    g: Graph,
    k: Any = None,
    *,
    normalized: bool = True,
    endpoints: bool = False,
    weighted: bool = False,
    seed: int = 0,
) -> dd.DataFrame:
    """Sum, over all pairs of vertices, the fraction of their shortest paths through each vertex.

    It takes a search of the whole graph for each source, so on a large graph pass ``k``.

    Parameters
    ----------
    g : Graph
        The graph.
    k : int or collection of IDs, optional
        Estimate the scores from the paths that start at this many random vertices, or at these
        vertices. By default the scores are exact. If there is only one source, its own score is NaN
        unless ``endpoints`` is set, as in NetworkX.
    normalized : bool, default True
        Whether to divide by the number of pairs.
    endpoints : bool, default False
        Whether a path also counts for its two ends.
    weighted : bool, default False
        Whether the length of a path is the sum of its weights, which must be positive, instead of
        its number of edges.
    seed : int, default 0
        The random seed, at least 0. The same seed gives the same sources on any grid.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``betweenness_centrality``.

    Raises
    ------
    ValueError
        If ``k`` is out of range, empty or lists a vertex that is not in the graph, a weight that is
        used is not positive, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 0, 1, 2, 3], "dst": [1, 2, 3, 3, 4]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> scores = graph.betweenness_centrality(g, normalized=False).compute()
    >>> scores.sort_values("vertex")["betweenness_centrality"].tolist()
    [0.0, 1.0, 1.0, 3.0, 0.0]
    """
    proxy, endpoints = get_proxy(g), check_bool("endpoints", endpoints)
    arguments = _checked(proxy, "betweenness_centrality", k, seed, weighted, normalized)
    return proxy.run_algorithm("betweenness", _vertex_job, *arguments, endpoints)


def edge_betweenness_centrality(
    g: Graph,
    k: Any = None,
    *,
    normalized: bool = True,
    weighted: bool = False,
    seed: int = 0,
) -> dd.DataFrame:
    """Sum, over all pairs of vertices, the fraction of their shortest paths along each edge.

    It takes a search of the whole graph for each source, so on a large graph pass ``k``.

    Parameters
    ----------
    g : Graph
        The graph.
    k : int or collection of IDs, optional
        Estimate the scores from the paths that start at this many random vertices, or at these
        vertices. By default the scores are exact.
    normalized : bool, default True
        Whether to divide by the number of pairs.
    weighted : bool, default False
        Whether the length of a path is the sum of its weights, which must be positive, instead of
        its number of edges.
    seed : int, default 0
        The random seed, at least 0. The same seed gives the same sources on any grid.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each edge, with its ``src``, ``dst`` and ``betweenness_centrality``. An undirected
        edge has one row, as in ``Graph.edges``.

    Raises
    ------
    ValueError
        If ``k`` is out of range, empty or lists a vertex that is not in the graph, a weight that is
        used is not positive, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2], "dst": [1, 2, 3]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> scores = graph.edge_betweenness_centrality(g, normalized=False).compute()
    >>> scores.sort_values("src")["betweenness_centrality"].round(3).tolist()
    [3.0, 4.0, 3.0]
    """
    proxy = get_proxy(g)
    arguments = _checked(proxy, "edge_betweenness_centrality", k, seed, weighted, normalized)
    return proxy.run_algorithm("edge-betweenness", _edge_job, *arguments)


def _checked(
    proxy: GraphProxy, name: str, k: Any, seed: int, weighted: bool, normalized: bool
) -> tuple[Any, int, bool, bool]:
    """Return the first arguments of either job."""
    if pd.api.types.is_list_like(k):
        k = sources.listed_vertices(proxy, k)
    elif isinstance(k, numbers.Integral) and not isinstance(k, bool):
        k = check_integer("k", k, 1, proxy.info.num_vertices)
    elif k is not None:
        raise TypeError(f"k must be a number of sources or a collection of IDs, not {k!r}")
    seed, normalized = check_integer("seed", seed, 0), check_bool("normalized", normalized)
    return k, seed, sources.uses_weights(proxy, name, weighted), normalized


def _vertex_job(
    graph: LocalGraph,
    k: int | pd.Series | None,
    seed: int,
    weighted: bool,
    normalized: bool,
    endpoints: bool,
) -> pd.DataFrame:
    totals = Totals(graph.full(0), endpoints, None)
    slots, count = _add_dependencies(graph, k, seed, weighted, totals)
    ends = graph.partition.num_vertices - (not endpoints)
    scores = totals.vertices * _scale(graph, ends, count, normalized)
    if not endpoints:
        # The paths from a source cannot pass through it, so it has one sample fewer.
        scores[slots] = totals.vertices[slots] * _scale(graph, ends, count - 1, normalized)
    return graph.result(betweenness_centrality=scores)


def _edge_job(
    graph: LocalGraph, k: int | pd.Series | None, seed: int, weighted: bool, normalized: bool
) -> pd.DataFrame:
    partition, flows = graph.partition, graph.xp.zeros(len(graph.outgoing.block.indices))
    _, count = _add_dependencies(graph, k, seed, weighted, Totals(graph.full(0), False, flows))
    scores = _by_incoming_edge(graph, flows) + (0 if partition.directed else flows)
    scores *= _scale(graph, partition.num_vertices, count, normalized)
    scored = replace(partition, incoming=graph.incoming.with_weights(scores).block)
    table = _queries.edges(LocalGraph(graph.grid.handle, scored))
    return table.rename(columns={"weight": "betweenness_centrality"})


def _by_incoming_edge(graph: LocalGraph, flows: Array) -> Array:
    """Move the value of each outgoing edge to the place of that edge among the incoming ones."""
    xp, grid, edges = graph.xp, graph.grid, graph.outgoing
    as_major, _ = key_parts(grid, edges.minor.all_numbers(xp))
    _, as_minor = key_parts(grid, edges.major.all_numbers(xp))
    keys = as_major[edges.block.indices] + as_minor[edges.block.majors()]
    return shuffle_keys(grid.world, keys, flows.copy(), "keep", grid.row.span * grid.col.span)[1]


def _add_dependencies(
    graph: LocalGraph, k: int | pd.Series | None, seed: int, weighted: bool, totals: Totals
) -> tuple[Array, int]:
    """Return the slots of this rank's sources, and the number of all ranks' sources."""
    if isinstance(k, int):
        slots = sources.sampled_slots(graph, k, seed)
    else:
        slots = sources.listed_slots(graph, k)
    count = int(graph.world.allreduce(len(slots)))
    if k is not None and not count:
        raise ValueError("k must list at least one vertex")
    if weighted:
        for searched in batches_with_distances(graph, graph.outgoing, slots):
            add_by_distance(graph, graph.outgoing, *searched, totals)
    else:
        for batch in sources.bit_batches(graph, slots, with_values=True):
            if not add_by_hops(graph, batch, totals):
                edges = graph.outgoing.unweighted()
                for searched in batches_with_distances(graph, edges, batch.slots):
                    add_by_distance(graph, edges, *searched, totals)
    return slots, count


def _scale(graph: LocalGraph, ends: int, samples: int, normalized: bool) -> float:
    """Return the factor for a sum over ``samples`` of the ``ends`` vertices that can end a path."""
    if ends < 2:
        return 1
    if not samples:
        return math.nan
    if normalized:
        return 1 / (samples * (ends - 1))
    return ends / samples / (1 if graph.partition.directed else 2)
