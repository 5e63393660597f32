"""The measures that sum over the shortest paths between all pairs of nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import networkx as nx

from ccl_session import graph
from ccl_session._networkx.functions.components import is_all_reachable
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import integer, no_multigraph, only_if, serves, weights
from ccl_session._networkx.search import require_nodes

_BETWEENNESS = (
    weights(zero=False),
    integer("k", optional=True),
    only_if(lambda call: call.k != 0, "k must not be 0"),
)


def _lengths(G: Operand, weight: Hashable | None) -> dict[str, Any]:
    """Return the arguments that make ``weight`` the length of an edge."""
    g = G.structure() if weight is None else G.weighted(weight, "min")
    return {"g": g, "weighted": weight is not None}


def _sample(G: Operand, k: int | None, seed: Any) -> list[Any] | None:
    """Draw the sources that NetworkX would draw."""
    if k is None:
        return None
    return G.vertices_of(nx.utils.create_py_random_state(seed).sample(list(G.vertices), k))


def _or_decline(betweenness: Callable[..., Any], **arguments: Any) -> Any:
    """Only the search finds a weight that is too small to lengthen the path before it."""
    try:
        return betweenness(**arguments)
    except ValueError as error:
        raise NotImplementedError(str(error)) from error


@serves(*_BETWEENNESS)
def betweenness_centrality(
    G: Operand,
    k: int | None = None,
    normalized: bool = True,
    weight: Hashable | None = None,
    endpoints: bool = False,
    seed: Any = None,
) -> dict[Any, float]:
    scores = _or_decline(
        graph.betweenness_centrality,
        k=_sample(G, None if k == len(G) else k, seed),
        normalized=bool(normalized),
        endpoints=bool(endpoints),
        **_lengths(G, weight),
    )
    return G.by_node(scores, "betweenness_centrality")


@serves(*_BETWEENNESS, no_multigraph)
def edge_betweenness_centrality(
    G: Operand,
    k: int | None = None,
    normalized: bool = True,
    weight: Hashable | None = None,
    seed: Any = None,
) -> dict[tuple[Any, Any], float]:
    scores = _or_decline(
        graph.edge_betweenness_centrality,
        k=_sample(G, k, seed),
        normalized=bool(normalized),
        **_lengths(G, weight),
    )
    return G.by_edge(scores, "betweenness_centrality")


@serves(weights("distance"))
def closeness_centrality(
    G: Operand, u: Any = None, distance: Hashable | None = None, wf_improved: bool = True
) -> Any:
    if u is not None:
        require_nodes(G, [u])
    scores = graph.closeness_centrality(
        vertices=None if u is None else G.vertices_of([u]),
        wf_improved=bool(wf_improved),
        **_lengths(G, distance),
    )
    by_node = G.by_node(scores, "closeness_centrality")
    return by_node if u is None else by_node[u]


@serves(weights("distance"))
def harmonic_centrality(
    G: Operand, nbunch: Any = None, distance: Hashable | None = None, sources: Any = None
) -> dict[Any, float]:
    scores = graph.harmonic_centrality(
        vertices=None if nbunch is None else G.vertices_of(G.select(nbunch)),
        sources=None if sources is None else G.vertices_of(G.select(sources)),
        **_lengths(G, distance),
    )
    return G.by_node(scores, "harmonic_centrality")


@serves()
def global_efficiency(G: Operand) -> float:
    return math.fsum(harmonic_centrality(G).values()) / max(len(G) * (len(G) - 1), 1)


def _total_distance(G: Operand, weight: Hashable | None) -> float:
    """Sum the distances of all ordered pairs, in a graph where each has a path."""
    scores = closeness_centrality(G, distance=weight, wf_improved=False).values()
    sums = [(len(G) - 1) / score for score in scores if score]
    return sum(map(round, sums)) if G.has_integer_weights(weight) else math.fsum(sums)


@serves(weights())
def wiener_index(G: Operand, weight: Hashable | None = None) -> float:
    if not is_all_reachable(G):
        return math.inf
    total = _total_distance(G, weight)
    return total if G.directed else total / 2


@serves(weights())
def average_shortest_path_length(
    G: Operand, weight: Hashable | None = None, method: str | None = None
) -> float:
    by_weight = "dijkstra", "bellman-ford", "floyd-warshall", "floyd-warshall-numpy"
    if method not in (None, "unweighted", *by_weight):
        raise ValueError(f"method not supported: {method}")
    if not is_all_reachable(G):
        raise nx.NetworkXError(f"Graph is not {'strongly ' * G.directed}connected.")
    total = _total_distance(G, None if method == "unweighted" else weight)
    return total / max(len(G) * (len(G) - 1), 1)
