"""Scores for pairs of nodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import dask.dataframe as dd
import networkx as nx
import pandas as pd

from ccl_session import graph
from ccl_session._networkx.converted import ConvertedGraph
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import only_if, serves
from ccl_session._networkx.search import require_nodes

_Pairs: TypeAlias = Iterable[tuple[Any, Any]]
_Scores: TypeAlias = Iterator[tuple[Any, Any, float]]

# By default the pairs are all those without an edge, which need not fit in memory at once.
_PAIRS_PER_JOB = 2**20

_FOR_PAIRS = serves(
    only_if(
        lambda call: call.ebunch is not None or isinstance(call.G, ConvertedGraph),
        "ebunch is needed, since the client doesn't know which pairs have no edge",
    )
)


def _pairs(G: Operand, ebunch: _Pairs | None) -> _Pairs:
    if ebunch is None:
        assert isinstance(G, ConvertedGraph)
        pairs: _Pairs = nx.non_edges(G.original)
        return pairs
    pairs = [(u, v) for u, v in ebunch]
    require_nodes(G, itertools.chain.from_iterable(pairs))
    return pairs


def _scores(
    G: Operand, measure: Callable[[graph.Graph, pd.DataFrame], dd.DataFrame], pairs: _Pairs
) -> _Scores:
    remaining = iter(pairs)
    while batch := list(itertools.islice(remaining, _PAIRS_PER_JOB)):
        first, second = map(G.vertices_of, zip(*batch, strict=True))
        table = pd.DataFrame({"first": first, "second": second}, dtype=object)
        scores = G.fetch(measure(G.structure(), table))[measure.__name__].sort_index()
        for (u, v), score in zip(batch, scores.tolist(), strict=True):
            if score == math.inf:
                raise ZeroDivisionError(f"a common neighbour of {u} and {v} has degree 1")
            yield u, v, score


@_FOR_PAIRS
def jaccard_coefficient(G: Operand, ebunch: _Pairs | None = None) -> _Scores:
    return _scores(G, graph.jaccard, _pairs(G, ebunch))


@_FOR_PAIRS
def adamic_adar_index(G: Operand, ebunch: _Pairs | None = None) -> _Scores:
    return _scores(G, graph.adamic_adar, _pairs(G, ebunch))


@_FOR_PAIRS
def preferential_attachment(G: Operand, ebunch: _Pairs | None = None) -> _Scores:
    pairs = _pairs(G, ebunch)
    degrees = G.by_node(graph.degrees(G.structure()), "degree")
    return ((u, v, degrees[u] * degrees[v]) for u, v in pairs)
