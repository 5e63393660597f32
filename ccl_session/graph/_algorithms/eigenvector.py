"""Eigenvector centrality."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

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

# The weight of the old vector in the new one. Undamped, the scores of a bipartite graph oscillate.
_DAMPING = 0.25


def eigenvector_centrality(
    g: Graph, *, tol: float = 1e-6, max_iter: int | None = None
) -> dd.DataFrame:
    """Compute eigenvector centralities by power iteration.

    A vertex's score is proportional to the weighted sum of its in-neighbours' scores.

    Parameters
    ----------
    g : Graph
        The graph. If it has no weights, each edge weighs 1.
    tol : float, default 1e-6
        Stop when a step changes the scores, scaled to sum to 1, by at most this in the L1 norm.
        With 0, exactly ``max_iter`` steps run.
    max_iter : int, optional
        The greatest number of steps. By default the iteration takes those that ``tol`` needs, up
        to 100,000, or 1000 if ``tol`` is 0.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``eigenvector_centrality``. That column has a Euclidean
        norm of 1.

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
    >>> g = graph.Graph.from_edges(comms, edges, directed=False)
    >>> scores = graph.eigenvector_centrality(g).compute().sort_values("vertex")
    >>> scores["eigenvector_centrality"].round(3).tolist()
    [0.707, 0.5, 0.5]
    """
    stopping = StoppingCriterion.checked("eigenvector_centrality", tol, max_iter)
    proxy = get_proxy(g)
    proxy.check_non_negative_weights("eigenvector_centrality")
    return proxy.run_algorithm("eigenvector", _job, stopping)


def _job(graph: LocalGraph, stopping: StoppingCriterion) -> pd.DataFrame:
    momentum = Momentum(graph.grid, stopping.tol > 0 and not graph.partition.directed)
    scores = stopping.run(graph, partial(_steps, graph, momentum))
    length = graph.grid.sum(scores * scores)[0] ** 0.5
    return graph.result(eigenvector_centrality=safe_divide(scores, length))


def _steps(
    graph: LocalGraph, momentum: Momentum, saved: Array | None
) -> Iterator[tuple[Array, Array]]:
    multiply = scaled_product(graph, graph.incoming)
    scores = graph.full(1 / max(graph.partition.num_vertices, 1)) if saved is None else saved
    while True:
        received = multiply(scores)
        total = graph.grid.sum(received)[0]
        move = (safe_divide(received, total) - scores) * ((1 - _DAMPING) * (total != 0))
        scores = scores + move
        yield graph.grid.sum(abs(move))[0], scores
        scores = momentum.extrapolate(scores)
