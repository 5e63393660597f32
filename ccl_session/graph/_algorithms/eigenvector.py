"""Eigenvector centrality."""

from __future__ import annotations

from collections.abc import Iterator

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.iteration import StoppingCriterion, safe_divide, scaled_product
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph

# The weight of the old vector in the new one. Undamped, the scores of a bipartite graph oscillate.
_DAMPING = 0.25


def eigenvector_centrality(g: Graph, *, tol: float = 1e-6, max_iter: int = 1000) -> dd.DataFrame:
    """Gives ``vertex`` and ``eigenvector_centrality``, of Euclidean length 1.

    It is in proportion to the weighted sum over in-neighbours. ``tol`` bounds the L1 change in a
    step of the vector, scaled to sum to 1.
    """
    stopping = StoppingCriterion.checked("eigenvector_centrality", tol, max_iter)
    proxy = get_proxy(g)
    proxy.check_non_negative_weights("eigenvector_centrality")
    return proxy.compute("eigenvector", _job, stopping)


def _job(graph: LocalGraph, stopping: StoppingCriterion) -> pd.DataFrame:
    scores = stopping.run(graph, _steps(graph))
    length = graph.grid.sum(scores * scores)[0] ** 0.5
    return graph.result(eigenvector_centrality=safe_divide(scores, length))


def _steps(graph: LocalGraph) -> Iterator[tuple[Array, Array]]:
    multiply = scaled_product(graph, graph.incoming)
    scores = graph.full(1 / max(graph.partition.num_vertices, 1))
    while True:
        received = multiply(scores)
        total = graph.grid.sum(received)[0]
        move = (safe_divide(received, total) - scores) * ((1 - _DAMPING) * (total != 0))
        scores = scores + move
        yield graph.grid.sum(abs(move))[0], scores
