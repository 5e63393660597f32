"""The public ``Graph`` class: its constructors and properties."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, Literal, Self, TypeAlias

import dask.dataframe as dd
import pandas as pd

from ccl_session import Comms
from ccl_session._common.validation import check_bool, type_name
from ccl_session.graph import _inputs, _repr
from ccl_session.graph._partition.build import EdgeListSpec
from ccl_session.graph._proxy import GraphProxy

Duplicates: TypeAlias = Literal["sum", "min", "max"] | None


class Graph:
    """A graph partitioned over a session's grid, kept there until closed or collected.

    Make one with ``from_edges``, ``from_scipy``, ``from_networkx`` or ``read_edges``.
    """

    def __init__(self, proxy: GraphProxy) -> None:
        if not isinstance(proxy, GraphProxy):
            raise TypeError("make a Graph with Graph.from_edges, from_scipy or from_networkx")
        self._proxy = proxy

    @classmethod
    def from_edges(
        cls,
        comms: Comms,
        edges: pd.DataFrame | dd.DataFrame,
        *,
        source: Hashable = "src",
        target: Hashable = "dst",
        weight: Hashable | None = None,
        directed: bool = True,
        vertices: Iterable[int] | Iterable[str] | None = None,
        duplicates: Duplicates = None,
    ) -> Self:
        """Builds a graph from a pandas or Dask DataFrame with a row for each edge.

        IDs are integers of up to 64 bits, or strings. ``vertices`` adds isolated ones: a range,
        a sequence, an array, or a pandas or Dask Series. A repeated edge counts once; if its
        weights differ, ``duplicates`` must say whether to take their "sum", "min" or "max".
        """
        _inputs.check_session(comms)
        _inputs.check_duplicates(duplicates)
        spec = EdgeListSpec(source, target, weight, check_bool("directed", directed), duplicates)
        edges = _inputs.edge_columns(edges, spec)
        return cls(GraphProxy(comms, spec, edges, _inputs.vertex_list(vertices)))

    @classmethod
    def from_scipy(
        cls, comms: Comms, matrix: Any, *, directed: bool = True, duplicates: Duplicates = None
    ) -> Self:
        """Builds a graph on vertices 0 to n - 1 from a square SciPy sparse array or matrix.

        Each stored entry ``[i, j]`` is an edge from i to j with that weight. A bool matrix gives
        a graph without weights.
        """
        edges = _inputs.scipy_edges(matrix)
        return cls.from_edges(
            comms,
            edges,
            weight="weight" if "weight" in edges else None,
            directed=directed,
            vertices=range(matrix.shape[0]),
            duplicates=duplicates,
        )

    @classmethod
    def from_networkx(
        cls,
        comms: Comms,
        graph: Any,
        *,
        weight: str | None = "weight",
        duplicates: Duplicates = None,
    ) -> Self:
        """Builds a graph from a NetworkX graph whose nodes are integers or strings.

        It has weights if any edge has the attribute ``weight``; the other edges then weigh 1.
        """
        edges = _inputs.networkx_edges(graph, weight)
        return cls.from_edges(
            comms,
            edges,
            weight="weight" if "weight" in edges else None,
            directed=graph.is_directed(),
            vertices=list(graph),
            duplicates=duplicates,
        )

    @property
    def comms(self) -> Comms:
        return self._proxy.comms

    @property
    def num_vertices(self) -> int:
        return self._proxy.info.num_vertices

    @property
    def num_edges(self) -> int:
        """Repeats count once, and so does an undirected edge."""
        return self._proxy.info.num_edges

    @property
    def edges_per_rank(self) -> tuple[int, ...]:
        """The edges that each rank stores. An undirected edge is stored both ways."""
        return self._proxy.info.edges_per_rank

    @property
    def directed(self) -> bool:
        return self._proxy.spec.directed

    @property
    def weighted(self) -> bool:
        return self._proxy.spec.weight is not None

    def close(self) -> None:
        """Frees the graph on the workers. Results outlive it."""
        self._proxy.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return _repr.text(self._proxy)

    def _repr_html_(self) -> str:
        return _repr.html(self._proxy)


def get_proxy(g: Graph) -> GraphProxy:
    """Check an algorithm's graph argument, rebuild it if ``recover()`` lost it, and unwrap it."""
    if not isinstance(g, Graph):
        raise TypeError(f"g must be a ccl_session.graph.Graph, not {type_name(g)}")
    g._proxy.ensure_built()
    return g._proxy
