"""The similarity of pairs of vertices by their common neighbours, as used to predict links."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.validation import check_integer, type_name
from ccl_session.graph._algorithms.similarity.all_pairs import score_all_pairs
from ccl_session.graph._algorithms.similarity.pairs import ENDS, score_pairs
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._proxy import GraphProxy


def jaccard(g: Graph, pairs: pd.DataFrame | dd.DataFrame) -> dd.DataFrame:
    """Compute the Jaccard coefficient of pairs of vertices.

    That is the number of common neighbours, divided by the number of vertices that are a
    neighbour of either.

    Parameters
    ----------
    g : Graph
        An undirected graph. Weights are ignored. A vertex with a loop is its own neighbour, but
        never a common neighbour of a pair that it is in.
    pairs : pandas.DataFrame or dask.dataframe.DataFrame
        Vertex IDs in the columns ``first`` and ``second``.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``jaccard`` of each pair, with the index of `pairs`.
        The score is 0 without a common neighbour. The rows of a pandas frame keep their order.

    Raises
    ------
    TypeError
        If `pairs` is not a DataFrame.
    ValueError
        If a column is missing, a vertex is not in the graph, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges, directed=False)
    >>> pairs = pd.DataFrame({"first": [1, 0], "second": [3, 3]})
    >>> graph.jaccard(g, pairs).compute()
       first  second  jaccard
    0      1       3      0.5
    1      0       3      0.0
    """
    return _for_pairs(g, "jaccard", pairs)


def sorensen(g: Graph, pairs: pd.DataFrame | dd.DataFrame) -> dd.DataFrame:
    """Compute the Sørensen coefficient of pairs of vertices.

    That is the number of common neighbours, divided by the mean of the two vertices' numbers of
    neighbours.

    Parameters
    ----------
    g : Graph
        An undirected graph. Weights are ignored. A vertex with a loop is its own neighbour, but
        never a common neighbour of a pair that it is in.
    pairs : pandas.DataFrame or dask.dataframe.DataFrame
        Vertex IDs in the columns ``first`` and ``second``.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``sorensen`` of each pair, with the index of `pairs`.
        The score is 0 without a common neighbour. The rows of a pandas frame keep their order.

    Raises
    ------
    TypeError
        If `pairs` is not a DataFrame.
    ValueError
        If a column is missing, a vertex is not in the graph, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.
    """
    return _for_pairs(g, "sorensen", pairs)


def overlap(g: Graph, pairs: pd.DataFrame | dd.DataFrame) -> dd.DataFrame:
    """Compute the overlap coefficient of pairs of vertices.

    That is the number of common neighbours, divided by the lesser of the two vertices' numbers of
    neighbours.

    Parameters
    ----------
    g : Graph
        An undirected graph. Weights are ignored. A vertex with a loop is its own neighbour, but
        never a common neighbour of a pair that it is in.
    pairs : pandas.DataFrame or dask.dataframe.DataFrame
        Vertex IDs in the columns ``first`` and ``second``.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``overlap`` of each pair, with the index of `pairs`.
        The score is 0 without a common neighbour. The rows of a pandas frame keep their order.

    Raises
    ------
    TypeError
        If `pairs` is not a DataFrame.
    ValueError
        If a column is missing, a vertex is not in the graph, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.
    """
    return _for_pairs(g, "overlap", pairs)


def cosine(g: Graph, pairs: pd.DataFrame | dd.DataFrame) -> dd.DataFrame:
    """Compute the cosine similarity of pairs of vertices.

    That is the number of common neighbours, divided by the geometric mean of the two vertices'
    numbers of neighbours.

    Parameters
    ----------
    g : Graph
        An undirected graph. Weights are ignored. A vertex with a loop is its own neighbour, but
        never a common neighbour of a pair that it is in.
    pairs : pandas.DataFrame or dask.dataframe.DataFrame
        Vertex IDs in the columns ``first`` and ``second``.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``cosine`` of each pair, with the index of `pairs`.
        The score is 0 without a common neighbour. The rows of a pandas frame keep their order.

    Raises
    ------
    TypeError
        If `pairs` is not a DataFrame.
    ValueError
        If a column is missing, a vertex is not in the graph, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.
    """
    return _for_pairs(g, "cosine", pairs)


def adamic_adar(g: Graph, pairs: pd.DataFrame | dd.DataFrame) -> dd.DataFrame:
    """Compute the Adamic-Adar index of pairs of vertices.

    That is the sum of ``1 / log(degree)`` over the common neighbours. It is infinite for a vertex
    paired with itself, if it has a neighbour of degree 1.

    Parameters
    ----------
    g : Graph
        An undirected graph. Weights are ignored. A vertex with a loop is its own neighbour, but
        never a common neighbour of a pair that it is in.
    pairs : pandas.DataFrame or dask.dataframe.DataFrame
        Vertex IDs in the columns ``first`` and ``second``.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``adamic_adar`` of each pair, with the index of `pairs`.
        The score is 0 without a common neighbour. The rows of a pandas frame keep their order.

    Raises
    ------
    TypeError
        If `pairs` is not a DataFrame.
    ValueError
        If a column is missing, a vertex is not in the graph, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.
    """
    return _for_pairs(g, "adamic_adar", pairs)


def all_pairs_jaccard(g: Graph, *, vertices: Any = None, topk: int | None = None) -> dd.DataFrame:
    """Compute `jaccard` for all pairs of different vertices that have a common neighbour.

    Parameters
    ----------
    g : Graph
        An undirected graph.
    vertices : ID or collection of IDs, optional
        The IDs that may be a pair's ``first``. By default all may, so each pair comes both ways.
    topk : int, optional
        Keep only this many pairs in all: those with the highest scores, and among equals those with
        the least IDs. The others are never in memory together.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``jaccard`` of each pair, whether or not an edge joins it.
        With `topk`, the best pair comes first.

    Raises
    ------
    TypeError
        If `topk` is not an integer.
    ValueError
        If a vertex is not in the graph, `topk` is below 1, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges, directed=False)
    >>> graph.all_pairs_jaccard(g, vertices=[1], topk=2).compute().round(2)
       first  second  jaccard
    0      1       3     0.50
    1      1       2     0.33
    """
    return _for_all_pairs(g, "jaccard", vertices, topk)


def all_pairs_sorensen(g: Graph, *, vertices: Any = None, topk: int | None = None) -> dd.DataFrame:
    """Compute `sorensen` for all pairs of different vertices that have a common neighbour.

    Parameters
    ----------
    g : Graph
        An undirected graph.
    vertices : ID or collection of IDs, optional
        The IDs that may be a pair's ``first``. By default all may, so each pair comes both ways.
    topk : int, optional
        Keep only this many pairs in all: those with the highest scores, and among equals those with
        the least IDs. The others are never in memory together.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``sorensen`` of each pair, whether or not an edge joins it.
        With `topk`, the best pair comes first.

    Raises
    ------
    TypeError
        If `topk` is not an integer.
    ValueError
        If a vertex is not in the graph, `topk` is below 1, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.
    """
    return _for_all_pairs(g, "sorensen", vertices, topk)


def all_pairs_overlap(g: Graph, *, vertices: Any = None, topk: int | None = None) -> dd.DataFrame:
    """Compute `overlap` for all pairs of different vertices that have a common neighbour.

    Parameters
    ----------
    g : Graph
        An undirected graph.
    vertices : ID or collection of IDs, optional
        The IDs that may be a pair's ``first``. By default all may, so each pair comes both ways.
    topk : int, optional
        Keep only this many pairs in all: those with the highest scores, and among equals those with
        the least IDs. The others are never in memory together.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``overlap`` of each pair, whether or not an edge joins it.
        With `topk`, the best pair comes first.

    Raises
    ------
    TypeError
        If `topk` is not an integer.
    ValueError
        If a vertex is not in the graph, `topk` is below 1, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.
    """
    return _for_all_pairs(g, "overlap", vertices, topk)


def all_pairs_cosine(g: Graph, *, vertices: Any = None, topk: int | None = None) -> dd.DataFrame:
    """Compute `cosine` for all pairs of different vertices that have a common neighbour.

    Parameters
    ----------
    g : Graph
        An undirected graph.
    vertices : ID or collection of IDs, optional
        The IDs that may be a pair's ``first``. By default all may, so each pair comes both ways.
    topk : int, optional
        Keep only this many pairs in all: those with the highest scores, and among equals those with
        the least IDs. The others are never in memory together.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``cosine`` of each pair, whether or not an edge joins it.
        With `topk`, the best pair comes first.

    Raises
    ------
    TypeError
        If `topk` is not an integer.
    ValueError
        If a vertex is not in the graph, `topk` is below 1, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.
    """
    return _for_all_pairs(g, "cosine", vertices, topk)


def all_pairs_adamic_adar(
    g: Graph, *, vertices: Any = None, topk: int | None = None
) -> dd.DataFrame:
    """Compute `adamic_adar` for all pairs of different vertices that have a common neighbour.

    Parameters
    ----------
    g : Graph
        An undirected graph.
    vertices : ID or collection of IDs, optional
        The IDs that may be a pair's ``first``. By default all may, so each pair comes both ways.
    topk : int, optional
        Keep only this many pairs in all: those with the highest scores, and among equals those with
        the least IDs. The others are never in memory together.

    Returns
    -------
    dask.dataframe.DataFrame
        The ``first``, ``second`` and ``adamic_adar`` of each pair, whether or not an edge joins it.
        With `topk`, the best pair comes first.

    Raises
    ------
    TypeError
        If `topk` is not an integer.
    ValueError
        If a vertex is not in the graph, `topk` is below 1, or the graph is directed or closed.
    CommsError
        If the session fails, or has lost the graph.
    """
    return _for_all_pairs(g, "adamic_adar", vertices, topk)


def _for_pairs(g: Graph, name: str, pairs: pd.DataFrame | dd.DataFrame) -> dd.DataFrame:
    proxy, job_name = _undirected_proxy(g, name), name.replace("_", "-")
    if not isinstance(pairs, pd.DataFrame | dd.DataFrame):
        raise TypeError(f"pairs must be a pandas or Dask DataFrame, not {type_name(pairs)}")
    columns = list(pairs.columns)
    if any(columns.count(end) != 1 for end in ENDS):
        raise ValueError(f"pairs must have one column 'first' and one 'second', but has {columns}")
    pairs = pairs[ENDS]
    if isinstance(pairs, dd.DataFrame):
        return proxy.run_algorithm(job_name, score_pairs, pairs, name)

    if proxy.info.id_type.table:  # The workers may be unable to recognize copies of such IDs.
        for end in ENDS:
            proxy.check_ids(f"the {end}", pairs[end])
        pairs = pairs.assign(**{end: proxy.info.id_type.convert(pairs[end]).array for end in ENDS})

    def attempt() -> dd.DataFrame:
        with closing(proxy.distribute(pairs)) as rows:
            return proxy.run_algorithm(job_name, score_pairs, rows, name)

    return proxy.with_retries(job_name, attempt)


def _for_all_pairs(g: Graph, name: str, vertices: Any, topk: int | None) -> dd.DataFrame:
    proxy = _undirected_proxy(g, f"all_pairs_{name}")
    if topk is not None:
        topk = check_integer("topk", topk, 1, allow_bool=False)
    if vertices is not None:
        vertices = proxy.spread_ids("the", vertices)
    job_name = f"all-pairs-{name}".replace("_", "-")
    return proxy.run_algorithm(job_name, score_all_pairs, vertices, name, topk)


def _undirected_proxy(g: Graph, name: str) -> GraphProxy:
    proxy = get_proxy(g)
    if g.directed:
        raise ValueError(f"{name} needs an undirected graph; use g.to_undirected()")
    return proxy
