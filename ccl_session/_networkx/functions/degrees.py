"""The functions of degrees alone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import dask.dataframe as dd

from ccl_session import graph
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import serves


def degree_frame(G: Operand) -> dd.DataFrame:
    """Return the degrees, in which each of a multigraph's parallel edges counts."""
    if G.multigraph:
        return graph.degrees(G.weighted(None), weighted=True)
    return graph.degrees(G.structure())


def _centrality(G: Operand, column: str) -> dict[Any, float]:
    if len(G) <= 1:
        return dict.fromkeys(G.vertices, 1)
    table = G.fetch(degree_frame(G))
    return G.by_node(table.assign(score=table[column] * (1 / (len(G) - 1))), "score")


@serves()
def degree_centrality(G: Operand) -> dict[Any, float]:
    return _centrality(G, "degree")


@serves()
def in_degree_centrality(G: Operand) -> dict[Any, float]:
    return _centrality(G, "in_degree")


@serves()
def out_degree_centrality(G: Operand) -> dict[Any, float]:
    return _centrality(G, "out_degree")


@serves()
def isolates(G: Operand) -> Iterator[Any]:
    frame = graph.degrees(G.structure())
    return iter(G.by_node(frame[frame["degree"] == 0], "degree"))


@serves()
def number_of_isolates(G: Operand) -> int:
    return int(G.fetch((graph.degrees(G.structure())["degree"] == 0).sum()))
