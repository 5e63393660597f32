"""The public ``Graph`` class. Its methods check their arguments, and other modules do the work."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias

import dask.dataframe as dd
import pandas as pd
import scipy.sparse

from ccl_session import Comms
from ccl_session._common.validation import check_bool, check_integer, type_name
from ccl_session.graph import _conversion, _inputs, _queries, _repr, _storage
from ccl_session.graph._partition.edge_list import EdgeListSpec
from ccl_session.graph._proxy import GraphProxy

Duplicates: TypeAlias = Literal["sum", "count", "min", "max"] | None


class Graph:
    """A graph that is partitioned over the ranks of a session.

    Make one with ``from_edges``, ``from_scipy``, ``from_networkx``, ``load`` or ``read_edges``. It
    stays on the workers until ``close()``, the end of its ``with`` block, or garbage collection.

    Parameters
    ----------
    proxy : object
        Private. Use one of the constructors above, not the class itself.

    Notes
    -----
    After ``comms.recover()``, a graph that was made from a Dask DataFrame or from files is built
    again on its next use, provided that its source still gives the same edges. So are its subgraphs
    and other graphs that were derived from it, unless an algorithm's lazy result chose their
    vertices and the session has no ``retries``. Using any other graph then raises ``CommsError``.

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

    __networkx_backend__ = "ccl_session"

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
        source: Hashable | list[Hashable] = "src",
        target: Hashable | list[Hashable] = "dst",
        weight: Hashable | None = None,
        directed: bool = True,
        vertices: Iterable[Hashable] | None = None,
        duplicates: Duplicates = None,
    ) -> Self:
        """Build a graph from a DataFrame that has a row for each edge.

        Vertex IDs are all integers of up to 64 bits, all strings, all UUIDs or all tuples. Loops
        are kept. A repeated edge counts once, and in an undirected graph ``(b, a)`` repeats
        ``(a, b)``. Dask turns a frame's UUIDs and tuples into strings, unless its setting
        ``dataframe.convert-string`` is false.

        Parameters
        ----------
        comms : Comms
            A live session, whose ranks will hold the graph.
        edges : pandas.DataFrame or dask.dataframe.DataFrame
            The edge list. The graph keeps a Dask DataFrame, to rebuild itself after ``recover()``.
        source : hashable or list, default "src"
            The column with the vertex that each edge starts at. With a list of columns, the IDs are
            the tuples of their values.
        target : hashable or list, default "dst"
            The column with the vertex that each edge ends at, or as many columns as in ``source``.
        weight : hashable, optional
            The column with the weights, which must be finite numbers and are kept as float64. By
            default the graph has no weights.
        directed : bool, default True
            Whether the edges have a direction.
        vertices : range, sequence, array or Series, optional
            Vertices to include even if they have no edges. An array or Series may be Dask's.
        duplicates : {"sum", "count", "min", "max"}, optional
            How to combine the weights of a repeated edge. By default they must be equal. "count"
            makes the number of repeats the weight, and so does "sum" if there are no weights.

        Returns
        -------
        Graph
            The graph, partitioned over the session's ranks.

        Raises
        ------
        TypeError
            If an argument has the wrong type, the IDs are not all of one of these kinds, the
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
        source, target = (end.copy() if isinstance(end, list) else end for end in (source, target))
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
        duplicates : {"sum", "count", "min", "max"}, optional
            How to combine the entries ``[i, j]`` and ``[j, i]`` of an undirected graph, as in
            ``from_edges``. By default they must be equal if both are stored. In a wholly symmetric
            matrix they are one edge, and not a repeat.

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
        _inputs.check_session(comms)
        _inputs.check_duplicates(duplicates)
        directed, edges = check_bool("directed", directed), _inputs.scipy_edges(matrix)
        weight = "weight" if "weight" in edges else None
        spec = EdgeListSpec("src", "dst", weight, directed, duplicates, is_matrix=True)
        vertices = _inputs.vertex_list(range(matrix.shape[0]))
        return cls(GraphProxy.from_frames(comms, spec, edges, vertices))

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
            A graph or multigraph, directed or not, with any hashable objects as nodes.
        weight : str or None, default "weight"
            The edge attribute with the weights. If any edge has it, the graph is weighted, and
            edges without it weigh 1. None ignores all attributes.
        duplicates : {"sum", "count", "min", "max"}, optional
            How to combine the weights of a repeated edge. By default they must be equal. "count"
            makes the number of repeats the weight, and so does "sum" if there are no weights.

        Returns
        -------
        Graph
            A graph with the same vertices, which is directed if ``graph`` is.

        Raises
        ------
        TypeError
            If ``graph`` is not a NetworkX graph, or its weights are not numbers.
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
        _inputs.check_session(comms)
        _inputs.check_duplicates(duplicates)
        edges, nodes, id_type = _inputs.networkx_lists(graph, weight)
        column = "weight" if "weight" in edges else None
        spec = EdgeListSpec("src", "dst", column, graph.is_directed(), duplicates)
        return cls(GraphProxy.from_frames(comms, spec, edges, nodes, id_type))

    @classmethod
    def load(
        cls,
        comms: Comms,
        path: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load a graph that ``save`` wrote, with this or an earlier release.

        Parameters
        ----------
        comms : Comms
            A live session of any size and backend, whose ranks will hold the graph.
        path : str or path-like
            The folder or fsspec URL that was given to ``save``. Every worker must see it.
        storage_options : dict, optional
            Arguments for the fsspec file system, such as credentials.

        Returns
        -------
        Graph
            The graph of the latest save that was completed.

        Raises
        ------
        FileNotFoundError
            If no save there was completed, or a worker cannot find one of its files.
        ValueError
            If a file is damaged, or the save's format is newer than this release.
        """
        _inputs.check_session(comms)
        return cls(_storage.load(comms, _storage.Location.of(path, storage_options)))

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

    def is_directed(self) -> bool:
        """Return ``directed``. NetworkX's functions ask this of a graph.

        Returns
        -------
        bool
            Whether the edges have a direction.
        """
        return self.directed

    def is_multigraph(self) -> bool:
        """Say that there are no parallel edges. NetworkX's functions ask this of a graph.

        Returns
        -------
        bool
            Always False.
        """
        return False

    def vertices(self) -> dd.Series:
        """List the vertices, including isolated ones.

        Returns
        -------
        dask.dataframe.Series
            The IDs, in no particular order, with the name ``vertex``.

        Raises
        ------
        ValueError
            If the graph is closed.
        CommsError
            If the session fails, or has lost the graph.
        """
        ids: dd.Series = get_proxy(self).run_algorithm("vertices", _queries.vertices)["vertex"]
        return ids

    def edges(self) -> dd.DataFrame:
        """List the edges.

        Returns
        -------
        dask.dataframe.DataFrame
            A row for each edge, in no particular order, with its ``src`` and ``dst``, and its
            ``weight`` if the graph is weighted. An undirected edge has the lesser ID as ``src``, if
            the IDs are all integers, strings, UUIDs or tuples of those.

        Raises
        ------
        ValueError
            If the graph is closed.
        CommsError
            If the session fails, or has lost the graph.

        Examples
        --------
        >>> import networkx as nx
        >>> from ccl_session import graph
        >>> g = graph.Graph.from_networkx(comms, nx.path_graph(5))
        >>> sorted(g.edges().compute().to_numpy().tolist())
        [[0, 1], [1, 2], [2, 3], [3, 4]]
        """
        return get_proxy(self).run_algorithm("edges", _queries.edges)

    def neighbors(self, vertices: Any, *, direction: Literal["out", "in"] = "out") -> dd.DataFrame:
        """List the neighbours of some vertices.

        Parameters
        ----------
        vertices : hashable, collection, or pandas or Dask Series
            One vertex ID, or several.
        direction : {"out", "in"}, default "out"
            Whether to follow a directed graph's edges to successors, or back to predecessors.

        Returns
        -------
        dask.dataframe.DataFrame
            A row for each ``vertex`` and ``neighbor``, with the edge's ``weight`` if the graph is
            weighted. A vertex without neighbours has no row.

        Raises
        ------
        ValueError
            If a vertex is not in the graph, or the graph is closed.
        CommsError
            If the session fails, or has lost the graph.

        Examples
        --------
        >>> import networkx as nx
        >>> from ccl_session import graph
        >>> g = graph.Graph.from_networkx(comms, nx.path_graph(5))
        >>> sorted(g.neighbors(2)["neighbor"].compute())
        [1, 3]
        """
        if direction not in ("out", "in"):
            raise ValueError(f"direction must be 'out' or 'in', not {direction!r}")
        ids = get_proxy(self).spread_ids("the", vertices)
        return self._proxy.run_algorithm("neighbors", _queries.neighbors, ids, direction)

    def subgraph(self, vertices: Any) -> Self:
        """Build the graph of some vertices and all edges between them.

        Parameters
        ----------
        vertices : hashable, collection, or pandas or Dask Series
            The IDs of the vertices to keep. They may repeat.

        Returns
        -------
        Graph
            A new graph, which stays valid when this one is closed.

        Raises
        ------
        ValueError
            If a vertex is not in the graph, or the graph is closed.
        CommsError
            If the session fails, or has lost the graph.

        Examples
        --------
        >>> import networkx as nx
        >>> from ccl_session import graph
        >>> g = graph.Graph.from_networkx(comms, nx.path_graph(5))
        >>> part = g.subgraph([0, 1, 3])
        >>> part.num_vertices, part.num_edges
        (3, 1)
        """
        ids = get_proxy(self).spread_ids("the", vertices)
        return type(self)(self._proxy.derive("subgraph", _queries.subgraph, ids))

    def ego_graph(
        self, vertices: Any, radius: int = 1, *, center: bool = True, undirected: bool = False
    ) -> Self:
        """Build the subgraph of the vertices that are near a vertex, or near any of several.

        Parameters
        ----------
        vertices : hashable, collection, or pandas or Dask Series
            The ID of the vertex at the centre, or several.
        radius : int, default 1
            The greatest distance from a centre, in edges.
        center : bool, default True
            Whether to keep the centres themselves.
        undirected : bool, default False
            Whether to measure the distance along a directed graph's edges in both directions.

        Returns
        -------
        Graph
            A new graph, which stays valid when this one is closed.

        Raises
        ------
        ValueError
            If a vertex is not in the graph, or the graph is closed.
        CommsError
            If the session fails, or has lost the graph.

        Examples
        --------
        >>> import networkx as nx
        >>> from ccl_session import graph
        >>> g = graph.Graph.from_networkx(comms, nx.path_graph(5))
        >>> sorted(g.ego_graph(1, radius=2).vertices().compute())
        [0, 1, 2, 3]
        """
        radius = check_integer("radius", radius, 0)
        flags = check_bool("center", center), check_bool("undirected", undirected)
        ids = get_proxy(self).spread_ids("center", vertices)
        return type(self)(self._proxy.derive("ego-graph", _queries.ego_graph, ids, radius, *flags))

    def reverse(self) -> Self:
        """Build the graph in which every edge points the other way.

        Returns
        -------
        Graph
            A new graph, which stays valid when this one is closed. That of an undirected graph is
            a copy.

        Raises
        ------
        ValueError
            If the graph is closed.
        CommsError
            If the session fails, or has lost the graph.
        """
        return type(self)(get_proxy(self).derive("reverse", _queries.whole, True))

    def to_undirected(self, *, duplicates: Duplicates = None) -> Self:
        """Build the graph that has an undirected edge wherever this one has an edge.

        Parameters
        ----------
        duplicates : {"sum", "count", "min", "max"}, optional
            How to combine the weights of ``(a, b)`` and ``(b, a)``, as in ``from_edges``. By
            default they must be equal.

        Returns
        -------
        Graph
            A new graph, which stays valid when this one is closed.

        Raises
        ------
        ValueError
            If opposite edges have different weights without ``duplicates``, or the graph is closed.
        CommsError
            If the session fails, or has lost the graph.
        """
        _inputs.check_duplicates(duplicates)
        proxy = get_proxy(self).derive(
            "to-undirected", _queries.whole, False, directed=False, duplicates=duplicates
        )
        return type(self)(proxy)

    def to_networkx(self) -> Any:
        """Bring the whole graph to the client, as a NetworkX graph.

        Returns
        -------
        networkx.Graph or networkx.DiGraph
            A graph with the nodes in ascending order, and any weights as the attribute "weight".

        Raises
        ------
        ValueError
            If the graph is closed.
        CommsError
            If the session fails, or has lost the graph.
        """
        return _conversion.to_networkx(get_proxy(self))

    def to_scipy(self, vertices: Any = None) -> scipy.sparse.csr_array:
        """Bring the graph to the client, as a sparse adjacency matrix.

        Parameters
        ----------
        vertices : sequence, or pandas or Dask Series, optional
            The vertex of each row and column. Only the edges between these are fetched. By default
            all vertices, in ascending order, which is that of the nodes of ``to_networkx()``.

        Returns
        -------
        scipy.sparse.csr_array
            Entry ``[i, j]`` is the weight of the edge from i to j, or 1.0 if the graph has no
            weights. An undirected graph gives a symmetric matrix.

        Raises
        ------
        ValueError
            If a vertex is repeated or is not in the graph, or the graph is closed.
        CommsError
            If the session fails, or has lost the graph.

        Examples
        --------
        >>> import networkx as nx
        >>> from ccl_session import graph
        >>> g = graph.Graph.from_networkx(comms, nx.path_graph(5))
        >>> g.to_scipy([1, 0, 2]).toarray().tolist()
        [[0.0, 1.0, 1.0], [1.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
        """
        proxy = get_proxy(self)
        if vertices is None:
            return _conversion.to_scipy(proxy)
        ids = _inputs.one_or_more_vertices(vertices, proxy.info.id_type)
        ids = ids.compute() if isinstance(ids, dd.Series) else ids
        with self.subgraph(ids) as part:
            return _conversion.to_scipy(part._proxy, ids)

    def save(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> str:
        """Write the graph as Parquet files, which ``Graph.load`` and other tools can read.

        The files go into a new folder under ``path``. An earlier save there is removed only when
        this one is complete, and other files are left alone.

        Parameters
        ----------
        path : str or path-like
            A folder or an fsspec URL, which must be the same place for every worker.
        storage_options : dict, optional
            Arguments for the fsspec file system, such as credentials.

        Returns
        -------
        str
            The new folder. Its subfolders ``edges`` and ``vertices`` are Parquet data sets with the
            columns of ``edges()`` and ``vertices()``.

        Raises
        ------
        TypeError
            If a vertex ID is not a finite number, a string, bytes, a UUID, or a tuple or frozenset
            of those.
        OSError
            If a file cannot be written, or the workers don't see each other's files.
        ValueError
            If ``path`` holds a save in a newer format, or the graph is closed.
        CommsError
            If the session fails, or has lost the graph.

        Examples
        --------
        >>> import tempfile
        >>> import networkx as nx
        >>> import pandas as pd
        >>> from ccl_session import graph
        >>> g = graph.Graph.from_networkx(comms, nx.path_graph(5))
        >>> with tempfile.TemporaryDirectory() as path:
        ...     folder = g.save(path)
        ...     len(pd.read_parquet(f"{folder}/edges")), graph.Graph.load(comms, path).num_edges
        (4, 4)
        """
        return _storage.save(get_proxy(self), _storage.Location.of(path, storage_options))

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
