"""One of our own graphs as NetworkX's argument. Its edges stay on the ranks."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any

import dask.dataframe as dd
import pandas as pd

from ccl_session import Comms
from ccl_session._networkx.edges import Parallel
from ccl_session._networkx.operand import Operand
from ccl_session.graph import Graph
from ccl_session.graph._graph import get_proxy
from ccl_session.graph._partition.derive import Selection, select_edges
from ccl_session.graph._partition.local import LocalGraph


class NativeGraph(Operand):
    """Lasts for one call. Its nodes are the vertex IDs, and its one edge attribute the weight.

    That attribute is named ``"weight"``, and also as the column that it came from.
    """

    multigraph = False

    def __init__(self, g: Graph) -> None:
        self._g, self.directed = g, g.directed

    def __len__(self) -> int:
        return self._g.num_vertices

    @property
    def num_edges(self) -> int:
        return self._g.num_edges

    @cached_property
    def has_loops(self) -> bool:
        return any(get_proxy(self._g).run_job("has-loops", _has_loops))

    @cached_property
    def vertices(self) -> dict[Any, Any]:
        ids = self.fetch(self._g.vertices()).tolist()
        return dict(zip(ids, ids, strict=True))

    def nodes_of(self, vertices: pd.Series) -> list[Any]:
        return list(vertices.tolist())

    def session(self) -> Comms:
        return self._g.comms

    def least_weight(self, weight: Hashable) -> float:
        if not self._has(weight):
            return 1.0
        return min(get_proxy(self._g).run_job("least-weight", _least_weight))

    def has_integer_weights(self, weight: Hashable | None) -> bool:
        return not self._has(weight)

    def structure(self, *, reverse: bool = False) -> Graph:
        return self._reversed if reverse and self.directed else self._g

    def weighted(
        self, weight: Hashable | None, parallel: Parallel = "sum", *, reverse: bool = False
    ) -> Graph:
        g = self.structure(reverse=reverse)
        if self._has(weight) or not g.weighted:
            return g
        return Graph(get_proxy(g).derive("unit-weights", _with_unit_weights))

    def tree(
        self, reached: pd.DataFrame, sources: Sequence[Any], weight: Hashable | None, reverse: bool
    ) -> dict[Any, Any]:
        parents = reached["predecessor"].astype(object)
        parents = parents.where(parents.notna(), None).tolist()
        return dict(zip(self.nodes_of(reached["vertex"]), parents, strict=True))

    def by_edge(self, frame: dd.DataFrame, column: str) -> dict[tuple[Any, Any], Any]:
        table = self.fetch(frame)
        pairs = zip(table["src"].tolist(), table["dst"].tolist(), strict=True)
        return dict(zip(pairs, table[column].tolist(), strict=True))

    def subgraph(self, nodes: Iterable[Any]) -> Graph:
        return self._g.subgraph(list(nodes))

    def like(self, selection: Graph) -> Graph:
        return selection

    @cached_property
    def _reversed(self) -> Graph:
        return self._g.reverse()

    def _has(self, weight: Hashable | None) -> bool:
        if self._g.weighted and weight not in (None, "weight"):
            # NetworkX would give every edge the weight 1, which is never what was meant.
            raise ValueError(
                f"a graph.Graph has no edge attribute {weight!r}: its weights are 'weight', "
                "whatever their column was called"
            )
        return self._g.weighted and weight is not None


def _has_loops(graph: LocalGraph) -> bool:
    return bool(graph.partition.loops.any())


def _least_weight(graph: LocalGraph) -> float:
    weights = graph.incoming.block.weights
    return float(weights.min()) if weights is not None and len(weights) else 1.0


def _with_unit_weights(graph: LocalGraph) -> Selection:
    edges = select_edges(graph)
    ones = graph.xp.ones(len(edges.sources))
    return edges._replace(weights=ones, vertices=graph.full(True, "bool"))
