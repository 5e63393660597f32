"""Katz centrality."""

from __future__ import annotations

import decimal
from collections.abc import Iterator
from functools import partial

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_bool, check_real
from ccl_session.graph._algorithms.iteration import ConvergenceError, StoppingCriterion, safe_divide
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.local import LocalGraph

# The steps that go into a bound on the largest eigenvalue, and how near to it an alpha is advised.
_BOUND_STEPS = 30
_ADVISED_FRACTION = 0.9


def katz_centrality(
    g: Graph,
    alpha: float = 0.1,
    beta: float = 1.0,
    *,
    tol: float = 1e-6,
    max_iter: int | None = None,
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
    max_iter : int, optional
        The greatest number of steps. By default the iteration takes those that ``tol`` needs, up
        to 100,000, or 1000 if ``tol`` is 0.
    normalized : bool, default True
        Whether to scale the scores to a Euclidean norm of 1.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``katz_centrality``.

    Raises
    ------
    ConvergenceError
        If the scores diverge, or ``max_iter`` steps don't reach ``tol``. The message gives an
        ``alpha`` that would work.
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
    stopping = StoppingCriterion.checked("katz_centrality", tol, max_iter, can_diverge=True)
    return get_proxy(g).run_algorithm("katz", _job, alpha, beta, normalized, stopping)


def _job(
    graph: LocalGraph, alpha: float, beta: float, normalized: bool, stopping: StoppingCriterion
) -> pd.DataFrame:
    try:
        scores = stopping.run(graph, partial(_steps, graph, alpha))
    except ConvergenceError as error:
        raise ConvergenceError(f"{error}; {_advice(graph, alpha, stopping)}") from None
    # Normalised scores depend only on beta's sign, and its size could make their sum overflow.
    scores = scores * ((beta > 0) - (beta < 0) if normalized else beta)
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


def _advice(graph: LocalGraph, alpha: float, stopping: StoppingCriterion) -> str:
    """Name an alpha that is sure to reach ``tol`` in ``max_iter`` steps.

    If ``|A| x <= bound * x`` for a positive ``x``, no eigenvalue exceeds ``bound``, and step k
    changes the scores by at most ``(alpha * bound) ** k * x / min(x)``. Power iteration finds an
    ``x`` with a low bound.
    """
    xp, edges = graph.xp, graph.incoming
    if edges.block.weights is not None:
        edges = edges.with_weights(abs(edges.block.weights))
    multiply, x = edges.product(), xp.ones(graph.grid.slots)
    advised, converges = 0.0, False
    for _ in range(_BOUND_STEPS):
        y = multiply(x)
        extremes = xp.stack([(y / x).max(), y.max(), -x.min()])
        bound, largest, negated_least = graph.world.allreduce(extremes, "max").tolist()
        if not largest:  # The products have underflowed.
            break
        rate = (stopping.tol * -negated_least) ** (1 / stopping.max_iter) if stopping.tol else 1
        advised = max(advised, min(rate, _ADVISED_FRACTION) / bound)
        converges |= alpha * bound < 1
        x = (x + y / largest) / 2
    rounded = decimal.Context(2, decimal.ROUND_DOWN).create_decimal(min(advised, alpha))
    if converges:
        return (
            f"this alpha needs a greater max_iter or tol, but alpha={float(rounded):g} would work"
        )
    return (
        "alpha must be below 1 / the largest eigenvalue of the adjacency matrix, and "
        f"alpha={float(rounded):g} would work"
    )
