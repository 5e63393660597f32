"""Katz centrality."""

from __future__ import annotations

from collections.abc import Iterator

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
    """Gives ``vertex`` and ``katz_centrality``: ``beta`` plus ``alpha`` times the weighted sum
    over in-neighbours, scaled to Euclidean length 1 if ``normalized``.

    It converges only for ``alpha`` below 1 / the adjacency matrix's largest eigenvalue. ``tol``
    bounds the mean change of a vertex in a step, in units of ``beta``.
    """
    alpha, beta = check_real("alpha", alpha, 0), check_real("beta", beta)
    normalized = check_bool("normalized", normalized)
    hint = "alpha must be below 1 / the largest eigenvalue of the adjacency matrix"
    stopping = StoppingCriterion.checked("katz_centrality", tol, max_iter, hint)
    return get_proxy(g).compute("katz", _job, alpha, beta, normalized, stopping)


def _job(
    graph: LocalGraph, alpha: float, beta: float, normalized: bool, stopping: StoppingCriterion
) -> pd.DataFrame:
    scores = beta * stopping.run(graph, _steps(graph, alpha))
    if normalized:
        # Scale by the L1 norm first, or the squares could overflow.
        scores = safe_divide(scores, graph.grid.sum(abs(scores))[0])
        scores = safe_divide(scores, graph.grid.sum(scores * scores)[0] ** 0.5)
    return graph.result(katz_centrality=scores)


def _steps(graph: LocalGraph, alpha: float) -> Iterator[tuple[Array, Array]]:
    multiply = graph.incoming.product()
    scores = ones = graph.full(1)
    while True:
        last, scores = scores, alpha * multiply(scores) + ones
        yield graph.grid.sum(abs(scores - last))[0] / max(graph.partition.num_vertices, 1), scores
