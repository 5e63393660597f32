"""What the backend's functions need of their graph argument, wherever its edges are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import dask.dataframe as dd
import networkx as nx
import pandas as pd
from distributed import Client

from ccl_session import Comms
from ccl_session._networkx.edges import Parallel
from ccl_session.graph import Graph


class Operand(ABC):
    """A graph in NetworkX's terms.

    A *node* is what NetworkX's caller sees, and a *vertex* is that node's ID on the ranks.
    """

    directed: bool
    multigraph: bool

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def num_edges(self) -> int: ...

    @property
    @abstractmethod
    def has_loops(self) -> bool: ...

    @property
    @abstractmethod
    def vertices(self) -> Mapping[Any, Any]:
        """The vertex of each node, in the graph's order."""

    @abstractmethod
    def nodes_of(self, vertices: pd.Series) -> list[Any]: ...

    @abstractmethod
    def session(self) -> Comms: ...

    @abstractmethod
    def least_weight(self, weight: Hashable) -> float:
        """Return a number with the sign of the least weight, or NaN if the weights won't do."""

    @abstractmethod
    def has_integer_weights(self, weight: Hashable | None) -> bool: ...

    @abstractmethod
    def structure(self, *, reverse: bool = False) -> Graph:
        """Return the graph on the ranks, for an algorithm that ignores any weights."""

    @abstractmethod
    def weighted(
        self, weight: Hashable | None, parallel: Parallel = "sum", *, reverse: bool = False
    ) -> Graph:
        """Return the graph on the ranks, where an edge without that attribute weighs 1."""

    @abstractmethod
    def tree(
        self, reached: pd.DataFrame, sources: Sequence[Any], weight: Hashable | None, reverse: bool
    ) -> dict[Any, Any]:
        """Return the parent of each node that a search has reached, nearest first.

        A source has the parent None, which NetworkX allows no node to be.
        """

    @abstractmethod
    def by_edge(self, frame: dd.DataFrame, column: str) -> dict[tuple[Any, Any], Any]:
        """Like ``by_node``, for a result with the columns ``src`` and ``dst``."""

    @abstractmethod
    def subgraph(self, nodes: Iterable[Any]) -> Any:
        """Return a new graph of the caller's kind."""

    @abstractmethod
    def like(self, selection: Graph) -> Any:
        """Return a graph of the caller's kind, given one that is derived from ``structure()``."""

    def __str__(self) -> str:
        return f"with {len(self)} nodes and {self.num_edges} edges"

    def __contains__(self, node: Any) -> bool:
        try:
            return node in self.vertices
        except TypeError:
            return False

    def fetch(self, frame: Any) -> Any:
        """Compute a result on the session's client, which need not be the current one."""
        client = self.session().client
        return frame.compute(scheduler=client if isinstance(client, Client) else None)

    def by_node(self, frame: dd.DataFrame | pd.DataFrame, column: str) -> dict[Any, Any]:
        """Return a result's column as Python's own numbers."""
        table = frame if isinstance(frame, pd.DataFrame) else self.fetch(frame)
        table = self.in_order(table)
        return dict(zip(self.nodes_of(table["vertex"]), table[column].tolist(), strict=True))

    def in_order(self, table: pd.DataFrame) -> pd.DataFrame:
        return table

    def sinks_first(self, components: list[set[Any]]) -> list[set[Any]]:
        """Put strong components in reverse topological order, if the client has the edges."""
        return components

    def groups(self, frame: dd.DataFrame, column: str) -> list[set[Any]]:
        """Return the sets of nodes that have one label, in the order of their first nodes."""
        groups: dict[int, set[Any]] = {}
        for node, label in self.by_node(frame, column).items():
            groups.setdefault(label, set()).add(node)
        return list(groups.values())

    def vertices_of(self, nodes: Iterable[Any]) -> list[Any]:
        return list(map(self.vertices.__getitem__, nodes))

    def by_vertex(self, values: Mapping[Any, Any]) -> pd.Series:
        """Index numbers by vertex, and leave out the keys that are not nodes."""
        nodes = [node for node in values if node in self]
        index = pd.Series(self.vertices_of(nodes), dtype=object)
        return pd.Series([values[node] for node in nodes], index, "float64")

    def select(self, nbunch: Any) -> list[Any]:
        """Return the nodes that an ``nbunch`` argument stands for."""
        if nbunch is None:
            return list(self.vertices)
        if nbunch in self:
            return [nbunch]
        try:
            return [node for node in nbunch if node in self.vertices]
        except TypeError as error:
            raise nx.NetworkXError(f"{nbunch} is not a node of G, nor a list of nodes") from error
