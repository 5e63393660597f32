"""Hubs and authorities."""

from __future__ import annotations

from collections.abc import Iterator

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.iteration import StoppingCriterion, safe_divide, scaled_product
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph


def hits(g: Graph, *, tol: float = 1e-6, max_iter: int = 1000) -> dd.DataFrame:
    """Gives ``vertex``, ``hubs`` and ``authorities``. Each sums to 1, or is 0 without edges.

    Weights are used if there are any. ``tol`` bounds the L1 change of ``hubs`` in a step.
    """
    stopping = StoppingCriterion.checked("hits", tol, max_iter)
    proxy = get_proxy(g)
    proxy.check_non_negative_weights("hits")
    return proxy.compute("hits", _job, stopping)


def _job(graph: LocalGraph, stopping: StoppingCriterion) -> pd.DataFrame:
    hubs, authorities = stopping.run(graph, _steps(graph))
    return graph.result(hubs=hubs, authorities=authorities)


def _steps(graph: LocalGraph) -> Iterator[tuple[Array, tuple[Array, Array]]]:
    def scaled(scores: Array) -> Array:
        return safe_divide(scores, graph.grid.sum(scores)[0])

    from_sources = scaled_product(graph, graph.incoming)
    from_targets = scaled_product(graph, graph.outgoing)
    hubs = scaled(graph.full(1))
    while True:
        authorities = scaled(from_sources(hubs))
        last, hubs = hubs, scaled(from_targets(authorities))
        yield graph.grid.sum(abs(hubs - last))[0], (hubs, authorities)
