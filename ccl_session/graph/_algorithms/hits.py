"""Hubs and authorities."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.iteration import (
    Momentum,
    StoppingCriterion,
    safe_divide,
    scaled_product,
)
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph


def hits(g: Graph, *, tol: float = 1e-6, max_iter: int | None = None) -> dd.DataFrame:
    """Compute hub and authority scores by the HITS algorithm.

    Parameters
    ----------
    g : Graph
        The graph. If it has no weights, each edge weighs 1.
    tol : float, default 1e-6
        Stop when a step changes the hub scores by at most this in the L1 norm. With 0, exactly
        ``max_iter`` steps run.
    max_iter : int, optional
        The greatest number of steps. By default the iteration takes those that ``tol`` needs, up
        to 100,000, or 1000 if ``tol`` is 0.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its scores in ``hubs`` and ``authorities``. Each column sums
        to 1, or is all 0 if the graph has no edges.

    Raises
    ------
    ConvergenceError
        If ``max_iter`` steps don't reach ``tol``.
    ValueError
        If an argument is out of range, a weight is negative, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 0], "dst": [1, 2]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> graph.hits(g).compute().set_index("vertex").sort_index().round(3)
            hubs  authorities
    vertex
    0        1.0          0.0
    1        0.0          0.5
    2        0.0          0.5
    """
    stopping = StoppingCriterion.checked("hits", tol, max_iter)
    proxy = get_proxy(g)
    proxy.check_non_negative_weights("hits")
    return proxy.run_algorithm("hits", _job, stopping)


def _job(graph: LocalGraph, stopping: StoppingCriterion) -> pd.DataFrame:
    momentum = Momentum(graph.grid, stopping.tol > 0)
    hubs, authorities = stopping.run(graph, partial(_steps, graph, momentum), itemgetter(0))
    return graph.result(hubs=hubs, authorities=authorities)


def _steps(
    graph: LocalGraph, momentum: Momentum, saved: Array | None
) -> Iterator[tuple[Array, tuple[Array, Array]]]:
    def scaled(scores: Array) -> Array:
        return safe_divide(scores, graph.grid.sum(scores)[0])

    from_sources = scaled_product(graph, graph.incoming)
    from_targets = scaled_product(graph, graph.outgoing)
    hubs = scaled(graph.full(1)) if saved is None else saved
    while True:
        authorities = scaled(from_sources(hubs))
        last, hubs = hubs, scaled(from_targets(authorities))
        yield graph.grid.sum(abs(hubs - last))[0], (hubs, authorities)
        hubs = momentum.extrapolate(hubs)
