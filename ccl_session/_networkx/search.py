"""One search on the ranks, and NetworkX's views of its result."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import networkx as nx

from ccl_session import graph
from ccl_session._networkx.operand import Operand
from ccl_session._networkx.registry import Check, is_number, only_if


def limit(name: str, low: float = -math.inf) -> Check:
    def is_valid(call: SimpleNamespace) -> bool:
        value = getattr(call, name)
        return value is None or value == math.inf or is_number(value, low)

    return only_if(is_valid, f"{name} must be a number of at least {low}")


def require_nodes(
    G: Operand, nodes: Iterable[Any], error: type[Exception] = nx.NodeNotFound, role: str = "Node"
) -> None:
    for node in nodes:
        if node not in G:
            raise error(f"{role} {node} is not in G")


class Search:
    """The shortest paths from the nearest source. Without ``weight``, edges are counted."""

    def __init__(
        self,
        G: Operand,
        sources: Iterable[Any],
        weight: Hashable | None = None,
        cutoff: float | None = None,
        *,
        reverse: bool = False,
    ) -> None:
        self._G, self._weight, self._reverse = G, weight, reverse
        self._sources = list(dict.fromkeys(sources))
        require_nodes(G, self._sources, role="Source")
        start = G.vertices_of(self._sources)
        if weight is None:
            depth = None if cutoff is None else math.ceil(min(max(cutoff, 0), len(G)))
            frame = graph.bfs(G.structure(reverse=reverse), start, depth_limit=depth)
        else:
            frame = graph.sssp(G.weighted(weight, "min", reverse=reverse), start, cutoff=cutoff)
        table = G.in_order(G.fetch(frame))
        table["distance"] = table["distance"].to_numpy("float64", na_value=math.inf)
        self._reached = table[table["distance"] < math.inf].sort_values("distance", kind="stable")

    @cached_property
    def lengths(self) -> dict[Any, Any]:
        """The distance of each node that was reached, nearest first."""
        distances = self._reached["distance"]
        if self._G.has_integer_weights(self._weight):
            distances = distances.astype("int64")
        nodes = self._G.nodes_of(self._reached["vertex"])
        return dict(zip(nodes, distances.tolist(), strict=True))

    @cached_property
    def parents(self) -> dict[Any, Any]:
        return self._G.tree(self._reached, self._sources, self._weight, self._reverse)

    def length(self, target: Any) -> Any:
        self._require_path(target)
        return self.lengths[target]

    def path(self, target: Any) -> list[Any]:
        self._require_path(target)
        backwards = [target]
        while (parent := self.parents[backwards[-1]]) is not None:
            backwards.append(parent)
        return backwards[::-1]

    def paths(self) -> dict[Any, list[Any]]:
        """Return all paths in the edges' direction, so toward the source of a reverse search."""
        paths: dict[Any, list[Any]] = {}
        for node, parent in self.parents.items():
            if parent in paths:
                paths[node] = [*paths[parent], node]
            else:  # A source, or a parent that an edge of weight zero leaves listed later.
                paths[node] = self.path(node)
        return {node: path[::-1] for node, path in paths.items()} if self._reverse else paths

    def _require_path(self, target: Any) -> None:
        if target not in self.lengths:
            raise nx.NetworkXNoPath(f"No path to {target}.")
