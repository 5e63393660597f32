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

Duplicates: TypeAlias = Literal["sum", "count", "min", "max"] | None


class Graph:
    """A graph that is partitioned over the ranks of a session.

    Make one with ``from_edges``, ``from_scipy``, ``from_networkx`` or ``read_edges``. It stays on
    the workers until ``close()``, the end of its ``with`` block, or garbage collection.

    Parameters
    ----------
    proxy : object
        Private. Use one of the constructors above, not the class itself.

    Notes
    -----
    After ``comms.recover()``, a graph that was made from a Dask DataFrame or from files is built
    again on its next use, provided that its source still gives the same edges. Using any other
    graph then raises ``CommsError``.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> g
    <Graph: 4 vertices, 4 edges, directed, int64 IDs, on a 2x2 grid>
    >>> g.close()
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
        """Build a graph from a DataFrame that has a row for each edge.

        Vertex IDs are all strings, or all integers of up to 64 bits. Loops are kept. A repeated
        edge counts once, and in an undirected graph ``(b, a)`` repeats ``(a, b)``.

        Parameters
        ----------
        comms : Comms
            A live session, whose ranks will hold the graph.
        edges : pandas.DataFrame or dask.dataframe.DataFrame
            The edge list. The graph keeps a Dask DataFrame, to rebuild itself after ``recover()``.
        source : hashable, default "src"
            The column with the vertex that each edge starts at.
        target : hashable, default "dst"
            The column with the vertex that each edge ends at.
        weight : hashable, optional
            The column with the weights, which must be finite numbers and are kept as float64. By
            default the graph has no weights.
        directed : bool, default True
            Whether the edges have a direction.
        vertices : range, sequence, array or Series, optional
            Vertices to include even if they have no edges. An array or Series may be Dask's.
        duplicates : {"sum", "min", "max"}, optional
            How to combine the weights of a repeated edge. By default they must be equal.

        Returns
        -------
        Graph
            The graph, partitioned over the session's ranks.

        Raises
        ------
        TypeError
            If an argument has the wrong type, the IDs are not all integers or all strings, the
            weights are not numbers, or the session's client is asynchronous.
        ValueError
            If a column is missing, an ID is null, a weight is not finite, repeated edges have
            different weights without ``duplicates``, or there are more than about 2**31 vertices.

        Examples
        --------
        >>> import pandas as pd
        >>> from ccl_session import graph
        >>> edges = pd.DataFrame({"src": ["a", "b"], "dst": ["b", "c"], "km": [1.5, 4.0]})
        >>> g = graph.Graph.from_edges(comms, edges, weight="km", vertices=["z"])
        >>> g.num_vertices, g.num_edges, g.weighted
        (4, 2, True)
        """
        _inputs.check_session(comms)
        _inputs.check_duplicates(duplicates)
        spec = EdgeListSpec(source, target, weight, check_bool("directed", directed), duplicates)
        edges = _inputs.edge_columns(edges, spec)
        return cls(GraphProxy.from_frames(comms, spec, edges, _inputs.vertex_list(vertices)))

    @classmethod
    def from_scipy(
        cls, comms: Comms, matrix: Any, *, directed: bool = True, duplicates: Duplicates = None
    ) -> Self:
        """Build a graph from a sparse adjacency matrix.

        Parameters
        ----------
        comms : Comms
            A live session, whose ranks will hold the graph.
        matrix : scipy.sparse array or matrix of shape (n, n)
            Each stored entry ``[i, j]`` is an edge from i to j with that weight. A bool matrix
            gives a graph without weights, with an edge for each True entry.
        directed : bool, default True
            Whether the edges have a direction.
        duplicates : {"sum", "min", "max"}, optional
            How to combine the entries ``[i, j]`` and ``[j, i]`` of an undirected graph. By default
            they must be equal if both are stored.

        Returns
        -------
        Graph
            A graph with the vertices 0 to n - 1.

        Raises
        ------
        TypeError
            If ``matrix`` is not sparse, or its entries are not real numbers.
        ValueError
            If ``matrix`` is not square, an entry is not finite, or two entries for one undirected
            edge differ without ``duplicates``.

        Examples
        --------
        >>> import scipy.sparse
        >>> from ccl_session import graph
        >>> matrix = scipy.sparse.csr_array([[0, 2.0, 0], [0, 0, 0.5], [0, 0, 0]])
        >>> g = graph.Graph.from_scipy(comms, matrix)
        >>> g.num_vertices, g.num_edges
        (3, 2)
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
        """Build a graph from a NetworkX graph.

        Parameters
        ----------
        comms : Comms
            A live session, whose ranks will hold the graph.
        graph : networkx.Graph
            A graph or multigraph, directed or not, whose nodes are all integers or all strings.
        weight : str or None, default "weight"
            The edge attribute with the weights. If any edge has it, the graph is weighted, and
            edges without it weigh 1. None ignores all attributes.
        duplicates : {"sum", "min", "max"}, optional
            How to combine the weights of a repeated edge. By default they must be equal.

        Returns
        -------
        Graph
            A graph with the same vertices, which is directed if ``graph`` is.

        Raises
        ------
        TypeError
            If ``graph`` is not a NetworkX graph, its nodes are of another type, or its weights are
            not numbers.
        ValueError
            If a weight is not finite, or parallel edges have different weights without
            ``duplicates``.

        Examples
        --------
        >>> import networkx as nx
        >>> from ccl_session import graph
        >>> g = graph.Graph.from_networkx(comms, nx.path_graph(5))
        >>> g.num_vertices, g.num_edges, g.directed
        (5, 4, False)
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
        """The session that holds the graph."""
        return self._proxy.comms

    @property
    def num_vertices(self) -> int:
        """The number of vertices, including isolated ones."""
        return self._proxy.info.num_vertices

    @property
    def num_edges(self) -> int:
        """The number of edges. A repeated edge counts once, and so does an undirected edge."""
        return self._proxy.info.num_edges

    @property
    def edges_per_rank(self) -> tuple[int, ...]:
        """The number of edges that each rank stores. An undirected edge is stored both ways."""
        return self._proxy.info.edges_per_rank

    @property
    def directed(self) -> bool:
        """Whether the edges have a direction."""
        return self._proxy.spec.directed

    @property
    def weighted(self) -> bool:
        """Whether the edges have weights."""
        return self._proxy.spec.weighted

    def close(self) -> None:
        """Free the graph's memory on the workers.

        Results of algorithms stay valid. Closing a graph again does nothing.
        """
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
