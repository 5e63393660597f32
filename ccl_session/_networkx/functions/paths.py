"""Shortest paths. With no negative weight, one search serves Dijkstra's and Bellman-Ford's."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from typing import Any, TypeAlias

import networkx as nx

from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import serves, weights
from ccl_session._networkx.search import Search, limit, require_nodes

_Lengths: TypeAlias = dict[Any, Any]
_Paths: TypeAlias = dict[Any, list[Any]]
_Weight: TypeAlias = Hashable | None

_BY_EDGES = serves(limit("cutoff"))
_DIJKSTRA = serves(weights(), limit("cutoff", 0))
_WEIGHTED = serves(weights())


def _between(G: Operand, source: Any, target: Any, weight: _Weight = None) -> Search:
    require_nodes(G, [source], role="Source")
    require_nodes(G, [target], role="Target")
    return Search(G, [source], weight)


def _dijkstra(
    G: Operand, sources: Collection[Any], weight: _Weight, cutoff: float | None = None
) -> Search:
    if not sources:
        raise ValueError("sources must not be empty")
    if weight is None and cutoff is not None:
        cutoff = min(cutoff, len(G)) // 1  # The searches that count edges round it up instead.
    return Search(G, sources, weight, cutoff)


def _check_method(method: str) -> None:
    if method not in ("dijkstra", "bellman-ford"):
        raise ValueError(f"method not supported: {method}")


@serves()
def has_path(G: Operand, source: Any, target: Any) -> bool:
    return target in _between(G, source, target).lengths


@_WEIGHTED
def shortest_path(
    G: Operand,
    source: Any = None,
    target: Any = None,
    weight: _Weight = None,
    method: str = "dijkstra",
) -> Any:
    _check_method(method)
    if source is None and target is None:
        return all_pairs_dijkstra_path(G, weight=weight)
    if source is None:
        return Search(G, [target], weight, reverse=True).paths()
    if target is None:
        return Search(G, [source], weight).paths()
    if weight is not None and method == "bellman-ford":
        return bellman_ford_path(G, source, target, weight)
    return _between(G, source, target, weight).path(target)


@_WEIGHTED
def shortest_path_length(
    G: Operand,
    source: Any = None,
    target: Any = None,
    weight: _Weight = None,
    method: str = "dijkstra",
) -> Any:
    _check_method(method)
    if source is None and target is None:
        return all_pairs_dijkstra_path_length(G, weight=weight)
    if source is None:
        return Search(G, [target], weight, reverse=True).lengths
    if target is None:
        return Search(G, [source], weight).lengths
    if weight is not None:
        return dijkstra_path_length(G, source, target, weight)
    return _between(G, source, target).length(target)


@serves()
def bidirectional_shortest_path(G: Operand, source: Any, target: Any) -> list[Any]:
    return _between(G, source, target).path(target)


@_BY_EDGES
def single_source_shortest_path(G: Operand, source: Any, cutoff: float | None = None) -> _Paths:
    return Search(G, [source], cutoff=cutoff).paths()


@_BY_EDGES
def single_source_shortest_path_length(
    G: Operand, source: Any, cutoff: float | None = None
) -> _Lengths:
    return Search(G, [source], cutoff=cutoff).lengths


@_BY_EDGES
def single_target_shortest_path(G: Operand, target: Any, cutoff: float | None = None) -> _Paths:
    if target not in G:
        raise nx.NodeNotFound(f"Target {target} not in G")
    return Search(G, [target], cutoff=cutoff, reverse=True).paths()


@_BY_EDGES
def single_target_shortest_path_length(
    G: Operand, target: Any, cutoff: float | None = None
) -> _Lengths:
    require_nodes(G, [target], role="Target")
    return Search(G, [target], cutoff=cutoff, reverse=True).lengths


@_BY_EDGES
def all_pairs_shortest_path(
    G: Operand, cutoff: float | None = None
) -> Iterator[tuple[Any, _Paths]]:
    return ((node, single_source_shortest_path(G, node, cutoff)) for node in G.vertices)


@_BY_EDGES
def all_pairs_shortest_path_length(
    G: Operand, cutoff: float | None = None
) -> Iterator[tuple[Any, _Lengths]]:
    return ((node, single_source_shortest_path_length(G, node, cutoff)) for node in G.vertices)


@_WEIGHTED
def bidirectional_dijkstra(
    G: Operand, source: Any, target: Any, weight: _Weight = "weight"
) -> tuple[Any, list[Any]]:
    search = _between(G, source, target, weight)
    return search.length(target), search.path(target)


@_WEIGHTED
def dijkstra_path(G: Operand, source: Any, target: Any, weight: _Weight = "weight") -> Any:
    return single_source_dijkstra(G, source, target, weight=weight)[1]


@_WEIGHTED
def dijkstra_path_length(G: Operand, source: Any, target: Any, weight: _Weight = "weight") -> Any:
    return Search(G, [source], weight).length(target)


@_DIJKSTRA
def multi_source_dijkstra(
    G: Operand,
    sources: Collection[Any],
    target: Any = None,
    cutoff: float | None = None,
    weight: _Weight = "weight",
) -> tuple[Any, Any]:
    search = _dijkstra(G, sources, weight, cutoff)
    if target is None:
        return search.lengths, search.paths()
    return search.length(target), search.path(target)


@_DIJKSTRA
def multi_source_dijkstra_path(
    G: Operand, sources: Collection[Any], cutoff: float | None = None, weight: _Weight = "weight"
) -> _Paths:
    return _dijkstra(G, sources, weight, cutoff).paths()


@_DIJKSTRA
def multi_source_dijkstra_path_length(
    G: Operand, sources: Collection[Any], cutoff: float | None = None, weight: _Weight = "weight"
) -> _Lengths:
    return _dijkstra(G, sources, weight, cutoff).lengths


@_DIJKSTRA
def single_source_dijkstra(
    G: Operand,
    source: Any,
    target: Any = None,
    cutoff: float | None = None,
    weight: _Weight = "weight",
) -> tuple[Any, Any]:
    return multi_source_dijkstra(G, [source], target, cutoff, weight)


@_DIJKSTRA
def single_source_dijkstra_path(
    G: Operand, source: Any, cutoff: float | None = None, weight: _Weight = "weight"
) -> _Paths:
    return multi_source_dijkstra_path(G, [source], cutoff, weight)


@_DIJKSTRA
def single_source_dijkstra_path_length(
    G: Operand, source: Any, cutoff: float | None = None, weight: _Weight = "weight"
) -> _Lengths:
    return multi_source_dijkstra_path_length(G, [source], cutoff, weight)


@_DIJKSTRA
def all_pairs_dijkstra(
    G: Operand, cutoff: float | None = None, weight: _Weight = "weight"
) -> Iterator[tuple[Any, tuple[_Lengths, _Paths]]]:
    return ((node, single_source_dijkstra(G, node, None, cutoff, weight)) for node in G.vertices)


@_DIJKSTRA
def all_pairs_dijkstra_path(
    G: Operand, cutoff: float | None = None, weight: _Weight = "weight"
) -> Iterator[tuple[Any, _Paths]]:
    return ((node, _dijkstra(G, [node], weight, cutoff).paths()) for node in G.vertices)


@_DIJKSTRA
def all_pairs_dijkstra_path_length(
    G: Operand, cutoff: float | None = None, weight: _Weight = "weight"
) -> Iterator[tuple[Any, _Lengths]]:
    return ((node, _dijkstra(G, [node], weight, cutoff).lengths) for node in G.vertices)


@_WEIGHTED
def bellman_ford_path(G: Operand, source: Any, target: Any, weight: _Weight = "weight") -> Any:
    return dijkstra_path(G, source, target, weight)


@_WEIGHTED
def bellman_ford_path_length(
    G: Operand, source: Any, target: Any, weight: _Weight = "weight"
) -> Any:
    return dijkstra_path_length(G, source, target, weight)


@_WEIGHTED
def single_source_bellman_ford(
    G: Operand, source: Any, target: Any = None, weight: _Weight = "weight"
) -> tuple[Any, Any]:
    return single_source_dijkstra(G, source, target, weight=weight)


@_WEIGHTED
def single_source_bellman_ford_path(G: Operand, source: Any, weight: _Weight = "weight") -> _Paths:
    return single_source_dijkstra_path(G, source, weight=weight)


@_WEIGHTED
def single_source_bellman_ford_path_length(
    G: Operand, source: Any, weight: _Weight = "weight"
) -> _Lengths:
    return single_source_dijkstra_path_length(G, source, weight=weight)


@_WEIGHTED
def all_pairs_bellman_ford_path(
    G: Operand, weight: _Weight = "weight"
) -> Iterator[tuple[Any, _Paths]]:
    return all_pairs_dijkstra_path(G, weight=weight)


@_WEIGHTED
def all_pairs_bellman_ford_path_length(
    G: Operand, weight: _Weight = "weight"
) -> Iterator[tuple[Any, _Lengths]]:
    return all_pairs_dijkstra_path_length(G, weight=weight)
