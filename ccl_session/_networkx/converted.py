"""A NetworkX graph, with its copies on the ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import dask.dataframe as dd
import networkx as nx
import numpy as np
import pandas as pd

from ccl_session import Comms
from ccl_session._networkx import sessions
from ccl_session._networkx.edges import (
    Edges,
    Parallel,
    first_found_tree,
    read_edges,
    read_weights,
    sinks_first,
)
from ccl_session._networkx.operand import Operand
from ccl_session.graph import Graph


class _Form(NamedTuple):
    """One way to read the edges. Ways that give the same graph are equal."""

    weight: Hashable | None
    parallel: Parallel | None
    reverse: bool


class _Weights(NamedTuple):
    least: float
    are_integers: bool
    are_all_one: bool


class ConvertedGraph(Operand):
    """What NetworkX keeps in a graph's cache, and drops from it when the graph changes.

    A node's vertex is its position in the graph. Each form of the graph is sent at its first use,
    and again if the session is another or has lost it.
    """

    __networkx_backend__ = "ccl_session"

    def __init__(self, original: Any) -> None:
        self.original = original
        self.directed, self.multigraph = original.is_directed(), original.is_multigraph()
        self.is_view = hasattr(original, "_graph")
        self._weights: dict[Hashable, _Weights] = {}
        self._edges: dict[_Form, Edges] = {}
        self._graphs: dict[_Form, Graph] = {}

    @classmethod
    def of(cls, original: Any) -> ConvertedGraph:
        """Share one conversion among NetworkX's cache entries, which are by attribute."""
        cache = getattr(original, "__networkx_cache__", None)
        if cache and nx.config.cache_converted_graphs:
            for entry in list(cache.get("backends", {}).get("ccl_session", {}).values()):
                if isinstance(entry, cls) and entry.original is original and not entry.is_view:
                    return entry
        return cls(original)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle or a deep copy of the graph has its cache too. None is a miss there.
        return type(None), ()

    def __len__(self) -> int:
        return len(self.original)

    @cached_property
    def num_edges(self) -> int:
        return int(self.original.number_of_edges())

    @cached_property
    def has_loops(self) -> bool:
        return any(node in neighbours for node, neighbours in self.original.adjacency())

    @cached_property
    def nodes(self) -> list[Any]:
        return list(self.original)

    @cached_property
    def vertices(self) -> dict[Any, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    def nodes_of(self, vertices: pd.Series) -> list[Any]:
        return list(map(self.nodes.__getitem__, vertices.tolist()))

    def in_order(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.sort_values("vertex")

    def session(self) -> Comms:
        return sessions.require()

    def least_weight(self, weight: Hashable) -> float:
        return self._describe(weight).least

    def has_integer_weights(self, weight: Hashable | None) -> bool:
        return weight is None or self._describe(weight).are_integers

    def structure(self, *, reverse: bool = False) -> Graph:
        plain = self._form(None, "min", reverse)
        sent = (form for form in list(self._graphs) if form.reverse == plain.reverse)
        return self._graph(next(sent, plain))

    def weighted(
        self, weight: Hashable | None, parallel: Parallel = "sum", *, reverse: bool = False
    ) -> Graph:
        return self._graph(self._form(weight, parallel, reverse))

    def tree(
        self, reached: pd.DataFrame, sources: Sequence[Any], weight: Hashable | None, reverse: bool
    ) -> dict[Any, Any]:
        distance = np.full(len(self), math.inf)
        distance[reached["vertex"].to_numpy()] = reached["distance"].to_numpy("float64")
        edges = self._kept_edges(self._form(weight, "min", reverse))
        parents = first_found_tree(edges, distance, self.vertices_of(sources))
        nodes = [*self.nodes, None]
        return {nodes[vertex]: nodes[parent] for vertex, parent in parents.items()}

    def sinks_first(self, components: list[set[Any]]) -> list[set[Any]]:
        if len(components) < 2:
            return components
        labels = np.empty(len(self), "int64")
        members = self.vertices_of(itertools.chain.from_iterable(components))
        labels[members] = np.repeat(np.arange(len(components)), list(map(len, components)))
        edges = self._kept_edges(self._form(None, "min", False))
        return [components[label] for label in sinks_first(edges, labels, len(components))]

    def by_edge(self, frame: dd.DataFrame, column: str) -> dict[tuple[Any, Any], Any]:
        table = self.fetch(frame)
        values = dict(zip(self._pairs(table), table[column].tolist(), strict=True))
        return {
            (u, v): values[u, v] if (u, v) in values else values[v, u]
            for u, v in self.original.edges
        }

    def subgraph(self, nodes: Iterable[Any]) -> Any:
        return self.original.subgraph(nodes).copy()

    def like(self, selection: Graph) -> Any:
        with selection:
            edges = self.fetch(selection.edges())
        return self.original.edge_subgraph(self._pairs(edges)).copy()

    def _pairs(self, edges: pd.DataFrame) -> Iterator[tuple[Any, Any]]:
        return zip(self.nodes_of(edges["src"]), self.nodes_of(edges["dst"]), strict=True)

    def _describe(self, weight: Hashable) -> _Weights:
        if weight not in self._weights:
            values = read_weights(self.original, weight)
            if values is None:
                self._weights[weight] = _Weights(math.nan, False, False)
            else:
                least = float(values.min()) if len(values) else 1.0
                are_integers = values.dtype.kind != "f" or not len(values)
                self._weights[weight] = _Weights(least, are_integers, bool((values == 1).all()))
        return self._weights[weight]

    def _form(self, weight: Hashable | None, parallel: Parallel, reverse: bool) -> _Form:
        if weight is not None and self._describe(weight).are_all_one:
            weight = None
        return _Form(weight, parallel if self.multigraph else None, reverse and self.directed)

    def _read(self, form: _Form) -> Edges:
        adjacency = self.original._pred if form.reverse else self.original._adj
        return read_edges(adjacency, self.vertices, form.weight, form.parallel)

    def _kept_edges(self, form: _Form) -> Edges:
        if form not in self._edges:
            self._edges[form] = self._read(form)
        return self._edges[form]

    def _graph(self, form: _Form) -> Graph:
        comms, g = self.session(), self._graphs.get(form)
        if g is None or g.comms is not comms or g._proxy.unavailable_reason:
            g = self._graphs[form] = self._send(comms, self._edges.get(form) or self._read(form))
        return g

    def _send(self, comms: Comms, edges: Edges) -> Graph:
        table = pd.DataFrame({"src": edges.sources, "dst": edges.targets})
        if edges.weights is not None:
            table["weight"] = edges.weights
        return Graph.from_edges(
            comms,
            table if self.directed else table[edges.sources <= edges.targets],
            weight=None if edges.weights is None else "weight",
            directed=self.directed,
            vertices=range(len(self)),
        )
