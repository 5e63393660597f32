"""Components, and the tests of a graph's shape that follow from their number."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import dask.dataframe as dd
import networkx as nx

from ccl_session import graph
from ccl_session._networkx.functions.degrees import degree_frame
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import only_if, serves, without


def _weak(G: Operand) -> dd.DataFrame:
    return graph.connected_components(G.structure())


def _strong(G: Operand) -> dd.DataFrame:
    return graph.strongly_connected_components(G.structure())


def _count(G: Operand, labels: dd.DataFrame) -> int:
    return int(G.fetch(labels["label"].max())) + 1 if len(G) else 0


def _refuse_null_graph(G: Operand) -> None:
    if not len(G):
        raise nx.NetworkXPointlessConcept("Connectivity is undefined when G has no nodes.")


@serves()
def connected_components(G: Operand) -> Iterator[set[Any]]:
    yield from G.groups(_weak(G), "label")


@serves()
def number_connected_components(G: Operand) -> int:
    return _count(G, _weak(G))


@serves()
def is_connected(G: Operand) -> bool:
    _refuse_null_graph(G)
    return number_connected_components(G) == 1


@serves()
def node_connected_component(G: Operand, n: Any) -> set[Any]:
    if n not in G:
        raise KeyError(n)
    return next(component for component in connected_components(G) if n in component)


@serves()
def weakly_connected_components(G: Operand) -> Iterator[set[Any]]:
    return connected_components(G)


@serves()
def number_weakly_connected_components(G: Operand) -> int:
    return number_connected_components(G)


@serves()
def is_weakly_connected(G: Operand) -> bool:
    return is_connected(G)


@serves()
def strongly_connected_components(G: Operand) -> Iterator[set[Any]]:
    # NetworkX doesn't promise this order, but its own condensation is tested by it.
    yield from G.sinks_first(G.groups(_strong(G), "label"))


@serves(without("source"))
def kosaraju_strongly_connected_components(G: Operand, source: None = None) -> Iterator[set[Any]]:
    return strongly_connected_components(G)


@serves()
def number_strongly_connected_components(G: Operand) -> int:
    return _count(G, _strong(G))


@serves()
def is_strongly_connected(G: Operand) -> bool:
    _refuse_null_graph(G)
    return number_strongly_connected_components(G) == 1


def is_all_reachable(G: Operand) -> bool:
    return is_strongly_connected(G) if G.directed else is_connected(G)


@serves()
def is_directed_acyclic_graph(G: Operand) -> bool:
    return G.directed and not has_cycle(G)


@serves(only_if(lambda call: call.G.directed, "undirected graphs are not supported"))
def has_cycle(G: Operand) -> bool:
    return G.has_loops or number_strongly_connected_components(G) < len(G)


@serves()
def is_forest(G: Operand) -> bool:
    _refuse_null_graph(G)
    return G.num_edges < len(G) and G.num_edges == len(G) - number_connected_components(G)


@serves()
def is_tree(G: Operand) -> bool:
    _refuse_null_graph(G)
    return G.num_edges == len(G) - 1 and is_connected(G)


@serves()
def is_branching(G: Operand) -> bool:
    return is_forest(G) and _has_single_parents(G)


@serves()
def is_arborescence(G: Operand) -> bool:
    return is_tree(G) and _has_single_parents(G)


def _has_single_parents(G: Operand) -> bool:
    return bool(G.fetch(degree_frame(G)["in_degree"].max()) <= 1)
