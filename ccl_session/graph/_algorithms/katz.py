"""Katz centrality."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_bool, check_real
from ccl_session.graph._algorithms.iteration import StoppingCriterion, safe_divide
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph


def katz_centrality(
    g: Graph,
    alpha: float = 0.1,
    beta: float = 1.0,
    *,
    tol: float = 1e-6,
    max_iter: int = 1000,
    normalized: bool = True,
) -> dd.DataFrame:
    """Compute Katz centralities by power iteration.

    A vertex's score is ``beta`` plus ``alpha`` times the weighted sum of its in-neighbours' scores.

    Parameters
    ----------
    g : Graph
        The graph. Its weights are used if it has any, and may be negative.
    alpha : float, default 0.1
        The factor for each edge of a walk, at least 0. The iteration converges only if it is below
        the reciprocal of the adjacency matrix's largest eigenvalue.
    beta : float, default 1.0
        The score that every vertex has by itself.
    tol : float, default 1e-6
        Stop when a step changes the scores by at most this on average, in units of ``beta``. With
        0, exactly ``max_iter`` steps run.
    max_iter : int, default 1000
        The greatest number of steps.
    normalized : bool, default True
        Whether to scale the scores to a Euclidean norm of 1.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``katz_centrality``.

    Raises
    ------
    ConvergenceError
        If the scores overflow, or ``max_iter`` steps don't reach ``tol``.
    ValueError
        If an argument is out of range, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1], "dst": [1, 2]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> scores = graph.katz_centrality(g, alpha=0.5, normalized=False).compute()
    >>> scores.sort_values("vertex")["katz_centrality"].round(3).tolist()
    [1.0, 1.5, 1.75]
    """
    alpha, beta = check_real("alpha", alpha, 0), check_real("beta", beta)
    normalized = check_bool("normalized", normalized)
    hint = "alpha must be below 1 / the largest eigenvalue of the adjacency matrix"
    stopping = StoppingCriterion.checked("katz_centrality", tol, max_iter, hint)
    return get_proxy(g).run_algorithm("katz", _job, alpha, beta, normalized, stopping)


def _job(
    graph: LocalGraph, alpha: float, beta: float, normalized: bool, stopping: StoppingCriterion
) -> pd.DataFrame:
    scores = beta * stopping.run(graph, partial(_steps, graph, alpha))
    if normalized:
        # Scale by the L1 norm first, or the squares could overflow.
        scores = safe_divide(scores, graph.grid.sum(abs(scores))[0])
        scores = safe_divide(scores, graph.grid.sum(scores * scores)[0] ** 0.5)
    return graph.result(katz_centrality=scores)


def _steps(graph: LocalGraph, alpha: float, saved: Array | None) -> Iterator[tuple[Array, Array]]:
    multiply = graph.incoming.product()
    ones = graph.full(1)
    scores = ones if saved is None else saved
    while True:
        last, scores = scores, alpha * multiply(scores) + ones
        yield graph.grid.sum(abs(scores - last))[0] / max(graph.partition.num_vertices, 1), scores
