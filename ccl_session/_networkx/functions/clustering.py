"""Triangles and clustering coefficients."""

from __future__ import annotations

from typing import Any

from ccl_session import graph
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import no_multigraph, only_if, serves, without


def _for_nodes(G: Operand, values: dict[Any, Any], nodes: Any) -> Any:
    if nodes is None:
        return values
    return values[nodes] if nodes in G else {node: values[node] for node in G.select(nodes)}


@serves(only_if(lambda call: call.nodes is None or not call.G.multigraph, "G is a multigraph"))
def triangles(G: Operand, nodes: Any = None) -> Any:
    return _for_nodes(G, G.by_node(graph.triangle_count(G.structure()), "triangle_count"), nodes)


@serves(no_multigraph, without("weight"))
def clustering(G: Operand, nodes: Any = None, weight: None = None) -> Any:
    return _for_nodes(G, G.by_node(graph.clustering(G.structure()), "clustering"), nodes)


@serves(no_multigraph, without("weight"))
def average_clustering(
    G: Operand, nodes: Any = None, weight: None = None, count_zeros: bool = True
) -> float:
    values = [value for value in clustering(G, nodes).values() if count_zeros or value]
    return float(sum(values) / len(values))


@serves(
    no_multigraph,
    only_if(
        lambda call: not (call.G.directed or call.G.has_loops),
        "directed graphs and loops are not supported",
    ),
)
def transitivity(G: Operand) -> float:
    g = G.structure()
    closed = 2 * int(G.fetch(graph.triangle_count(g)["triangle_count"].sum()))
    if not closed:
        return 0
    degrees = graph.degrees(g)["degree"]
    return closed / int(G.fetch((degrees * (degrees - 1)).sum()))
