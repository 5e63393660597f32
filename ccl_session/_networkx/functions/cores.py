"""Cores and trusses."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import networkx as nx

from ccl_session import graph
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import integer, only_if, serves


def _refuse_loops(G: Operand) -> None:
    if G.has_loops:
        raise nx.NetworkXNotImplemented(
            "Input graph has self loops, which NetworkX does not permit here; remove them first"
        )


@serves()
def core_number(G: Operand) -> dict[Any, int]:
    _refuse_loops(G)
    return G.by_node(graph.core_number(G.structure()), "core_number")


def _cores(G: Operand, given: Mapping[Any, int] | None) -> Mapping[Any, int]:
    return core_number(G) if given is None else given


def _select(
    G: Operand,
    keep: Callable[[int, int], bool],
    k: int | None,
    cores: Mapping[Any, int] | None,
    below_main: int = 0,
) -> Any:
    """Return the subgraph where ``keep(core number, k)``. By default, k is near the main core's."""
    cores = _cores(G, cores)
    k = max(cores.values()) - below_main if k is None else k
    return G.subgraph(node for node, core in cores.items() if keep(core, k))


@serves()
def k_core(G: Operand, k: int | None = None, core_number: Mapping[Any, int] | None = None) -> Any:
    return _select(G, operator.ge, k, core_number)


@serves()
def k_shell(G: Operand, k: int | None = None, core_number: Mapping[Any, int] | None = None) -> Any:
    return _select(G, operator.eq, k, core_number)


@serves()
def k_crust(G: Operand, k: int | None = None, core_number: Mapping[Any, int] | None = None) -> Any:
    return _select(G, operator.le, k, core_number, below_main=1)


@serves(only_if(lambda call: not call.G.directed, "directed graphs are not supported"))
def k_corona(G: Operand, k: int | None, core_number: Mapping[Any, int] | None = None) -> Any:
    cores = _cores(G, core_number)
    k = max(cores.values()) if k is None else k
    with G.structure().subgraph(G.vertices_of(n for n in cores if cores[n] >= k)) as core:
        degrees = G.by_node(graph.degrees(core), "degree")
    return G.subgraph(node for node, degree in degrees.items() if degree == k == cores[node])


@serves(integer("k"))
def k_truss(G: Operand, k: int) -> Any:
    _refuse_loops(G)
    return G.like(graph.k_truss(G.structure(), max(k, 0)))
