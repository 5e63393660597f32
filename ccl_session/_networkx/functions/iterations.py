"""The scores that come from a power iteration, which stop by NetworkX's rules."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import networkx as nx
import pandas as pd

from ccl_session import graph
from ccl_session._common.arrays import Array
from ccl_session._networkx.functions.components import is_all_reachable
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import (
    integer,
    is_number,
    number,
    only_if,
    serves,
    weights,
    weights_problem,
    without,
)
from ccl_session.graph._algorithms.iteration import StoppingCriterion, safe_divide
from ccl_session.graph._graph import get_proxy
from ccl_session.graph._partition.local import LocalGraph

# Where NetworkX solves with LAPACK or ARPACK, the result is nearly exact, and so must ours be.
_NEARLY_EXACT = 1e-12
# There, max_iter counts ARPACK's restarts. One has 20 Lanczos steps, each worth about 20 of ours.
_STEPS_PER_RESTART = 400

_STOPPING = number("tol"), integer("max_iter")


@contextmanager
def _converging(max_iter: int, *, is_possible: bool) -> Iterator[None]:
    if not is_possible:
        raise nx.PowerIterationFailedConvergence(max_iter)
    try:
        yield
    except graph.ConvergenceError as error:
        raise nx.PowerIterationFailedConvergence(max_iter) from error


@contextmanager
def _declining_if_unconverged() -> Iterator[None]:
    """For a function that NetworkX solves directly, even where an iteration can't."""
    try:
        yield
    except graph.ConvergenceError as error:
        raise NotImplementedError(str(error)) from error


def _is_distribution(values: Any) -> bool:
    return isinstance(values, Mapping) and all(is_number(value, 0) for value in values.values())


@serves(
    *_STOPPING,
    number("alpha", 0, 1),
    without("nstart"),
    without("dangling"),
    only_if(
        lambda call: call.personalization is None or _is_distribution(call.personalization),
        "personalization must be a dict of numbers that are not negative",
    ),
    weights(),
)
def pagerank(
    G: Operand,
    alpha: float = 0.85,
    personalization: Mapping[Any, float] | None = None,
    max_iter: int = 100,
    tol: float = 1e-6,
    nstart: None = None,
    weight: Hashable | None = "weight",
    dangling: None = None,
) -> dict[Any, float]:
    if not len(G):
        return {}
    restart = None if personalization is None else G.by_vertex(personalization)
    if restart is not None and not restart.any():
        raise ZeroDivisionError("personalization is zero for all nodes")
    with _converging(max_iter, is_possible=max_iter > 0 and tol > 0):
        scores = graph.pagerank(G.weighted(weight), alpha, restart, len(G) * tol, max_iter)
    return G.by_node(scores, "pagerank")


@serves(
    *_STOPPING,
    without("nstart"),
    only_if(lambda call: call.normalized, "without normalized, the scores' sign is arbitrary"),
    only_if(
        lambda call: not len(call.G) or (len(call.G) > 1 and call.G.num_edges),
        "the scores are undefined without two nodes and an edge",
    ),
    lambda call: weights_problem(call.G, "weight", negative=False, zero=True),
)
def hits(
    G: Operand, max_iter: int = 100, tol: float = 1e-8, nstart: None = None, normalized: bool = True
) -> tuple[dict[Any, float], dict[Any, float]]:
    if not len(G):
        return {}, {}
    with _converging(max_iter, is_possible=max_iter > 0):
        # SciPy's svds squares tol before it gives it to ARPACK.
        tol, steps = max(tol**2, _NEARLY_EXACT), max_iter * _STEPS_PER_RESTART
        scores = G.fetch(graph.hits(G.weighted("weight"), tol=tol, max_iter=steps))
    return G.by_node(scores, "hubs"), G.by_node(scores, "authorities")


_KATZ = number("alpha", 0), number("beta"), weights(negative=True)


@serves(
    *_STOPPING,
    *_KATZ,
    without("nstart"),
    only_if(lambda call: abs(call.beta) > max(call.tol, 0), "beta must be larger than tol"),
)
def katz_centrality(
    G: Operand,
    alpha: float = 0.1,
    beta: float = 1.0,
    max_iter: int = 1000,
    tol: float = 1e-6,
    nstart: None = None,
    normalized: bool = True,
    weight: Hashable | None = None,
) -> dict[Any, float]:
    if not len(G):
        return {}
    # NetworkX's first step goes from 0 to beta, which is where ours starts.
    with _converging(max_iter, is_possible=max_iter > 1 and tol > 0):
        scores = graph.katz_centrality(
            G.weighted(weight),
            alpha,
            beta,
            tol=tol / abs(beta),
            max_iter=max_iter - 1,
            normalized=bool(normalized),
        )
    return G.by_node(scores, "katz_centrality")


@serves(
    number("alpha", 0),
    number("beta", 0),
    only_if(lambda call: call.beta and len(call.G) != 1, "it needs two nodes, and a beta above 0"),
    weights(),
)
def katz_centrality_numpy(
    G: Operand,
    alpha: float = 0.1,
    beta: float = 1.0,
    normalized: bool = True,
    weight: Hashable | None = None,
) -> dict[Any, float]:
    with _declining_if_unconverged():
        scores = graph.katz_centrality(
            G.weighted(weight), alpha, beta, tol=_NEARLY_EXACT, normalized=bool(normalized)
        )
    return G.by_node(scores, "katz_centrality")


def _starts_at_all_nodes(call: SimpleNamespace) -> bool:
    start = call.nstart
    return start is None or (_is_distribution(start) and start.keys() == call.G.vertices.keys())


@serves(
    *_STOPPING,
    only_if(_starts_at_all_nodes, "nstart must give each node a number that is not negative"),
    weights(negative=True),
)
def eigenvector_centrality(
    G: Operand,
    max_iter: int = 100,
    tol: float = 1e-6,
    nstart: Mapping[Any, float] | None = None,
    weight: Hashable | None = None,
) -> dict[Any, float]:
    _refuse_null_graph(G)
    if nstart is not None and not any(nstart.values()):
        raise nx.NetworkXError("the initial vector cannot have all zero values")
    proxy = get_proxy(G.weighted(weight or None))
    start = None if nstart is None else proxy.by_vertex("nstart", G.by_vertex(nstart))
    with _converging(max_iter, is_possible=max_iter > 0 and tol > 0):
        stopping = StoppingCriterion.checked("eigenvector_centrality", len(G) * tol, max_iter)
        scores = proxy.run_algorithm("eigenvector", _shifted_iteration, start, stopping)
    return G.by_node(scores, "score")


def _shifted_iteration(
    local: LocalGraph, start_by_id: pd.Series | None, stopping: StoppingCriterion
) -> pd.DataFrame:
    """Iterate with A + I, as NetworkX does. Our own steps would stop at other scores."""
    start = local.full(1)
    if start_by_id is not None:
        start[local.slots_of(start_by_id, "nstart")] = local.xp.asarray(start_by_id.to_numpy())
    start /= local.grid.sum(start)[0]
    return local.result(score=stopping.run(local, partial(_shifted_steps, local, start)))


def _shifted_steps(
    local: LocalGraph, start: Array, saved: Array | None
) -> Iterator[tuple[Array, Array]]:
    multiply, scores = local.incoming.product(), start if saved is None else saved
    while True:
        last, scores = scores, scores + multiply(scores)
        # Scale by the L1 norm first, or the squares could overflow.
        scores = safe_divide(scores, local.grid.sum(abs(scores))[0])
        scores = safe_divide(scores, local.grid.sum(scores * scores)[0] ** 0.5)
        yield local.grid.sum(abs(scores - last))[0], scores


@serves(
    only_if(lambda call: len(call.G) not in (1, 2), "ARPACK needs three nodes"),
    weights(zero=False),
)
def eigenvector_centrality_numpy(
    G: Operand, weight: Hashable | None = None, max_iter: int = 50, tol: float = 0
) -> dict[Any, float]:
    _refuse_null_graph(G)
    g = G.weighted(weight)
    if not is_all_reachable(G):
        raise nx.AmbiguousSolution("this does not give consistent results for disconnected graphs")
    with _declining_if_unconverged():
        scores = graph.eigenvector_centrality(g, tol=_NEARLY_EXACT)
    return G.by_node(scores, "eigenvector_centrality")


def _refuse_null_graph(G: Operand) -> None:
    if not len(G):
        raise nx.NetworkXPointlessConcept("the null graph has no centrality")
