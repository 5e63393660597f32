"""What a breadth-first search reaches, and in which order."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import networkx as nx

from ccl_session._networkx.functions.paths import single_source_dijkstra_path_length
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import integer, only_if, serves, weights, without
from ccl_session._networkx.search import Search, limit, require_nodes

_IN_EDGE_ORDER = serves(without("sort_neighbors"), limit("depth_limit"))


def _search(G: Operand, source: Any, depth: float | None = None, reverse: bool = False) -> Search:
    require_nodes(G, [source], nx.NetworkXError, "The node")
    return Search(G, [source], cutoff=depth, reverse=bool(reverse))


@serves()
def descendants(G: Operand, source: Any) -> set[Any]:
    return _search(G, source).lengths.keys() - {source}


@serves()
def ancestors(G: Operand, source: Any) -> set[Any]:
    return _search(G, source, reverse=True).lengths.keys() - {source}


@serves(integer("distance"))
def descendants_at_distance(G: Operand, source: Any, distance: int) -> set[Any]:
    lengths = _search(G, source, distance).lengths
    return {node for node, length in lengths.items() if length == distance}


@serves()
def bfs_layers(G: Operand, sources: Any) -> Iterator[list[Any]]:
    # NetworkX starts in the order of a set.
    sources = [sources] if sources in G else list(set(sources))
    require_nodes(G, sources, nx.NetworkXError, "The node")
    if sources:
        search = Search(G, sources)
        layers: dict[int, list[Any]] = {}
        for node in search.parents:
            layers.setdefault(search.lengths[node], []).append(node)
        yield from layers.values()


@_IN_EDGE_ORDER
def bfs_edges(
    G: Operand,
    source: Any,
    reverse: bool = False,
    depth_limit: int | None = None,
    sort_neighbors: None = None,
) -> Iterator[tuple[Any, Any]]:
    for node, parent in _search(G, source, depth_limit, reverse).parents.items():
        if parent is not None:
            yield parent, node


@serves(without("neighbors"), limit("depth_limit"))
def generic_bfs_edges(
    G: Operand, source: Any, neighbors: None = None, depth_limit: int | None = None
) -> Iterator[tuple[Any, Any]]:
    return bfs_edges(G, source, depth_limit=depth_limit)


@_IN_EDGE_ORDER
def bfs_tree(
    G: Operand,
    source: Any,
    reverse: bool = False,
    depth_limit: int | None = None,
    sort_neighbors: None = None,
) -> Any:
    tree = nx.DiGraph()
    tree.add_node(source)
    tree.add_edges_from(bfs_edges(G, source, reverse, depth_limit))
    return tree


@_IN_EDGE_ORDER
def bfs_predecessors(
    G: Operand, source: Any, depth_limit: int | None = None, sort_neighbors: None = None
) -> Iterator[tuple[Any, Any]]:
    return ((node, parent) for parent, node in bfs_edges(G, source, depth_limit=depth_limit))


@_IN_EDGE_ORDER
def bfs_successors(
    G: Operand, source: Any, depth_limit: int | None = None, sort_neighbors: None = None
) -> Iterator[tuple[Any, list[Any]]]:
    children: dict[Any, list[Any]] = {source: []}
    for parent, node in bfs_edges(G, source, depth_limit=depth_limit):
        children.setdefault(parent, []).append(node)
    yield from children.items()


@serves(
    only_if(
        lambda call: not (call.undirected and call.G.directed),
        "a directed graph cannot be searched as an undirected one",
    ),
    limit("radius", 0),
    weights("distance"),
)
def ego_graph(
    G: Operand,
    n: Any,
    radius: float = 1,
    center: bool = True,
    undirected: bool = False,
    distance: Hashable | None = None,
) -> Any:
    if distance is None:
        near = Search(G, [n], cutoff=radius).lengths
    else:
        near = single_source_dijkstra_path_length(G, n, radius, distance)
    return G.subgraph(near if center else near.keys() - {n})
