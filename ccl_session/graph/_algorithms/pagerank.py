"""PageRank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_real, type_name
from ccl_session.graph._algorithms.iteration import StoppingCriterion
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._partition.local import LocalGraph

# Without a ``max_iter``: the steps for ``tol=0``, and the greatest alpha that gets all it needs.
_USUAL_STEPS = 100
_MAX_ASSURED_ALPHA = 0.999


def pagerank(
    g: Graph,
    alpha: float = 0.85,
    personalization: Mapping[Any, float] | pd.Series | None = None,
    tol: float = 1e-6,
    max_iter: int | None = None,
    *,
    dtype: DTypeLike = "float64",
) -> dd.DataFrame:
    """Compute PageRank: the fraction of its time that a random walk spends at each vertex.

    The walk follows out-edges in proportion to their weights. It restarts with probability
    ``1 - alpha`` in each step, and always at a vertex without out-edges.

    Parameters
    ----------
    g : Graph
        The graph. If it has no weights, each edge weighs 1.
    alpha : float, default 0.85
        The damping factor, from 0 to 1.
    personalization : dict or pandas.Series, optional
        Non-negative numbers by vertex ID. The walk restarts at vertices in proportion to them, and
        never at an unlisted one. By default it restarts at all vertices equally. To use a column of
        another result, first call ``set_index("vertex")`` on that.
    tol : float, default 1e-6
        Stop when a step changes the scores by at most this in the L1 norm. Unlike NetworkX's, it is
        not multiplied by the number of vertices. With 0, exactly ``max_iter`` steps run.
    max_iter : int, optional
        The greatest number of steps. By default the iteration takes those that ``tol`` needs, for
        any ``alpha`` up to 0.999, or 100 if ``tol`` is 0.
    dtype : {"float64", "float32"}, default "float64"
        The type of the scores, during the iteration and in the result.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``pagerank``. That column sums to 1.

    Raises
    ------
    ConvergenceError
        If ``max_iter`` steps don't reach ``tol``.
    ValueError
        If an argument is out of range, a weight is negative, ``personalization`` is all zero or
        names a vertex that is not in the graph, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> graph.pagerank(g).compute().sort_values("vertex")["pagerank"].round(2).tolist()
    [0.33, 0.32, 0.31, 0.04]
    """
    alpha = check_real("alpha", alpha, 0, 1)
    dtype = np.dtype(dtype).name
    if dtype not in ("float32", "float64"):
        raise ValueError(f"dtype must be float32 or float64, not {dtype}")
    stopping = StoppingCriterion.checked("pagerank", tol, max_iter)
    if max_iter is None:
        stopping = _default_stopping(alpha, stopping.tol, dtype)
    proxy = get_proxy(g)
    proxy.check_non_negative_weights("pagerank")
    restart_by_id = None
    if personalization is not None:
        restart_by_id = proxy.by_vertex("personalization", _restart_probabilities(personalization))
    return proxy.run_algorithm("pagerank", _job, alpha, restart_by_id, dtype, stopping)


def _default_stopping(alpha: float, tol: float, dtype: str) -> StoppingCriterion:
    """Allow the steps that reach ``tol`` on any graph: step k changes at most ``2 * alpha**k``."""
    if not tol:
        return StoppingCriterion("pagerank", tol, _USUAL_STEPS)
    rate = min(max(alpha, 0.5), _MAX_ASSURED_ALPHA)
    steps = max(2 + math.ceil((math.log(tol) - math.log(2)) / math.log(rate)), _USUAL_STEPS)
    is_enough = alpha <= _MAX_ASSURED_ALPHA and tol >= float(np.finfo(dtype).eps)
    return StoppingCriterion("pagerank", tol, steps, is_enough=is_enough)


def _restart_probabilities(personalization: Any) -> pd.Series:
    if isinstance(personalization, Mapping):
        vertices = pd.Series(list(personalization), dtype=object)
        personalization = pd.Series(list(personalization.values()), vertices)
    if not isinstance(personalization, pd.Series):
        kind = type_name(personalization)
        raise TypeError(f"personalization must be a dict or a pandas Series, not {kind}")
    values = pd.to_numeric(personalization, errors="coerce").astype("float64")
    for vertex, value in personalization[~(np.isfinite(values) & (values >= 0))].items():
        raise ValueError(
            f"personalization must be finite and not negative, but vertex {vertex!r} has {value!r}"
        )
    for vertex in values.index[values.index.duplicated()]:
        raise ValueError(f"personalization names vertex {vertex!r} more than once")
    if not values.any():
        raise ValueError("personalization must be above zero for some vertex")
    values = values / values.max()
    return values / values.sum()


def _job(
    graph: LocalGraph,
    alpha: float,
    restart_by_id: pd.Series | None,
    dtype: str,
    stopping: StoppingCriterion,
) -> pd.DataFrame:
    uniform = graph.full(1 / max(graph.partition.num_vertices, 1), dtype)
    if restart_by_id is None:
        restart = uniform
    else:
        restart = graph.full(0, dtype)
        restart[graph.slots_of(restart_by_id, "personalization")] = graph.xp.asarray(
            restart_by_id.to_numpy()
        )

    def iterate(saved: Array | None) -> Iterator[tuple[Array, Array]]:
        return _steps(graph, alpha, restart, uniform if saved is None else saved)

    return graph.result(pagerank=stopping.run(graph, iterate))


def _steps(
    graph: LocalGraph, alpha: float, restart: Array, start: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield the iteration's steps.

    Each gathers along the grid row, reduces along the grid column, and allreduces two scalars.
    """
    xp, dtype, plan_update = graph.xp, start.dtype.name, get_kernels(graph.xp).pagerank_update
    multiply, fraction = _plan_walk(graph, dtype)
    scores, contributions = xp.zeros(len(start), dtype), xp.zeros(len(start), dtype)
    # A step in which every walk restarts sets the first scores and all that follows from them.
    begin = plan_update(0.0, start, fraction, scores, contributions)
    totals = graph.world.allreduce(begin(start, xp.zeros(2)))
    update = plan_update(alpha, restart, fraction, scores, contributions)
    while True:
        totals = graph.world.allreduce(update(multiply(contributions), totals))
        yield totals[0], scores


def _plan_walk(graph: LocalGraph, dtype: str) -> tuple[Callable[[Array], Array], Array]:
    """Return the product, and the factor for each vertex's score in it: 0 for a dangling vertex."""
    edges, block = graph.incoming, graph.incoming.block
    out_weight = edges.minor_sums()
    if block.weights is None:
        return edges.product(dtype), get_kernels(graph.xp).reciprocals(out_weight, dtype)
    # Weights and their inverses may overflow ``dtype``, so multiply by transition probabilities.
    has_out_edges = out_weight > 0
    probabilities = edges.minor.allgather(out_weight + ~has_out_edges)[block.indices]
    graph.xp.divide(block.weights, probabilities, out=probabilities)
    return edges.with_weights(probabilities).product(dtype), has_out_edges.astype(dtype)
