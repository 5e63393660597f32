"""Closeness and harmonic centrality, which both sum over the distances to a vertex."""

from __future__ import annotations

import math
from typing import Any

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array, to_host
from ccl_session._common.validation import check_bool
from ccl_session.graph._algorithms.distances import batches_with_distances
from ccl_session.graph._algorithms.iteration import safe_divide
from ccl_session.graph._algorithms.sources import (
    bit_batches,
    listed_slots,
    listed_vertices,
    uses_weights,
)
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.batches import levels
from ccl_session.graph._partition.local import LocalGraph


def closeness_centrality(
    g: Graph,
    vertices: Any = None,
    *,
    wf_improved: bool = True,
    weighted: bool = False,
) -> dd.DataFrame:
    """Compute the reciprocal of the mean distance to each vertex from the others that reach it.

    It takes a search of the whole graph for each vertex, so on a large graph pass ``vertices``.

    Parameters
    ----------
    g : Graph
        The graph.
    vertices : ID or collection of IDs, optional
        The vertices to score. By default, all.
    wf_improved : bool, default True
        Whether to multiply a score by the fraction of the other vertices that reach the vertex, as
        Wasserman and Faust do, so that scores in different components can be compared.
    weighted : bool, default False
        Whether the length of a path is the sum of its weights instead of its number of edges.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each scored ``vertex``, with its ``closeness_centrality``. That is 0 if no other
        vertex reaches it.

    Raises
    ------
    ValueError
        If a listed vertex is not in the graph, a weight that is used is negative, or the graph is
        closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1], "dst": [1, 2]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> scores = graph.closeness_centrality(g).compute()
    >>> scores.sort_values("vertex")["closeness_centrality"].round(3).tolist()
    [0.0, 0.5, 0.667]
    """
    proxy, wf_improved = get_proxy(g), check_bool("wf_improved", wf_improved)
    weighted = uses_weights(proxy, "closeness_centrality", weighted)
    targets = listed_vertices(proxy, vertices)
    return proxy.run_algorithm("closeness", _closeness_job, targets, weighted, wf_improved)


def harmonic_centrality(
    g: Graph,
    vertices: Any = None,
    *,
    sources: Any = None,
    weighted: bool = False,
) -> dd.DataFrame:
    """Sum the reciprocals of the distances to each vertex from the others.

    It takes a search of the whole graph for each of ``vertices`` or each of ``sources``, whichever
    are fewer, so on a large graph pass one of them.

    Parameters
    ----------
    g : Graph
        The graph.
    vertices : ID or collection of IDs, optional
        The vertices to score. By default, all.
    sources : ID or collection of IDs, optional
        The vertices whose distances count. By default, all.
    weighted : bool, default False
        Whether the length of a path is the sum of its weights instead of its number of edges. A
        distance of zero adds nothing.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each scored ``vertex``, with its ``harmonic_centrality``.

    Raises
    ------
    ValueError
        If a listed vertex is not in the graph, a weight that is used is negative, or the graph is
        closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1], "dst": [1, 2]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> scores = graph.harmonic_centrality(g).compute()
    >>> scores.sort_values("vertex")["harmonic_centrality"].tolist()
    [0.0, 1.0, 1.5]
    """
    proxy = get_proxy(g)
    weighted = uses_weights(proxy, "harmonic_centrality", weighted)
    targets = listed_vertices(proxy, vertices)
    starts = listed_vertices(proxy, sources)
    return proxy.run_algorithm("harmonic", _harmonic_job, starts, targets, weighted)


def _closeness_job(
    graph: LocalGraph, vertices: pd.Series | None, weighted: bool, wf_improved: bool
) -> pd.DataFrame:
    targets = listed_slots(graph, vertices)
    reached, distances, _ = _sums(graph, listed_slots(graph, None), targets, weighted)
    others = reached - 1
    scores = safe_divide(others * (distances > 0), distances)
    if wf_improved:
        scores *= others / max(graph.partition.num_vertices - 1, 1)
    return _result(graph, targets, "closeness_centrality", scores)


def _harmonic_job(
    graph: LocalGraph, sources: pd.Series | None, vertices: pd.Series | None, weighted: bool
) -> pd.DataFrame:
    targets = listed_slots(graph, vertices)
    _, _, reciprocals = _sums(graph, listed_slots(graph, sources), targets, weighted)
    return _result(graph, targets, "harmonic_centrality", reciprocals)


def _result(graph: LocalGraph, slots: Array, name: str, scores: Array) -> pd.DataFrame:
    """The rows keep their labels, by which Dask and pandas align them with other results."""
    return graph.result(**{name: scores}).take(to_host(slots))


def _sums(graph: LocalGraph, sources: Array, targets: Array, weighted: bool) -> Array:
    """Return three rows, with a sum for each slot of ``targets`` over the sources that reach it.

    They are sums of 1, of the distance, and of its reciprocal unless it is zero.
    """
    sums = graph.xp.zeros((3, graph.grid.slots))
    if graph.world.allreduce(len(sources) - len(targets)) <= 0:
        (_forward_by_weight if weighted else _forward_by_hops)(graph, sources, sums)
    else:
        is_source = graph.full(False, "bool")
        is_source[sources] = True
        (_backward_by_weight if weighted else _backward_by_hops)(graph, is_source, targets, sums)
    return sums


def _forward_by_hops(graph: LocalGraph, sources: Array, sums: Array) -> None:
    for batch in bit_batches(graph, sources, with_values=False):
        for hops, level in enumerate(levels(graph.world, graph.outgoing, batch)):
            slots, counts = level.cells // batch.words, level.sizes()
            for row, term in zip(sums, _hop_terms(hops), strict=True):
                graph.xp.add.at(row, slots, counts * term)


def _backward_by_hops(graph: LocalGraph, is_source: Array, targets: Array, sums: Array) -> None:
    xp, edges = graph.xp, graph.incoming
    for batch in bit_batches(graph, targets, with_values=False):
        found = xp.zeros((3, 64 * batch.words))
        for hops, level in enumerate(levels(graph.world, edges, batch)):
            counts, counted = xp.zeros(64 * batch.words), is_source[level.cells // batch.words]
            edges.kernels.count_by_source(level.cells[counted], level.masks[counted], counts)
            for row, term in zip(found, _hop_terms(hops), strict=True):
                row += counts * term
        sums[:, batch.slots] = graph.world.allreduce(found)[:, batch.places]


def _forward_by_weight(graph: LocalGraph, sources: Array, sums: Array) -> None:
    for _, distances in batches_with_distances(graph, graph.outgoing, sources):
        sums += _terms(graph, distances).sum(axis=2)


def _backward_by_weight(graph: LocalGraph, is_source: Array, targets: Array, sums: Array) -> None:
    for batch, distances in batches_with_distances(graph, graph.incoming, targets):
        found = graph.world.allreduce(_terms(graph, distances[is_source]).sum(axis=1))
        sums[:, batch.slots] = found[:, batch.places]


def _hop_terms(hops: int) -> tuple[float, float, float]:
    return 1.0, float(hops), 1 / hops if hops else 0.0


def _terms(graph: LocalGraph, distances: Array) -> Array:
    xp, reached = graph.xp, distances < math.inf
    reciprocals = 1 / xp.where(distances > 0, distances, math.inf)
    return xp.stack([reached.astype("float64"), xp.where(reached, distances, 0), reciprocals])
