"""The modularity of given communities."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from collections.abc import Set as AbstractSet
from contextlib import closing
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ccl_session._common.arrays import Array, to_host
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session._common.validation import check_real, type_name
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels.arrays import repeat, scatter_sum
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.requests import numbers_of
from ccl_session.graph._proxy import GraphProxy


def modularity(
    g: Graph,
    communities: pd.DataFrame
    | dd.DataFrame
    | pd.Series
    | dd.Series
    | Mapping[Any, Hashable]
    | Iterable[AbstractSet[Any]],
    *,
    resolution: float = 1.0,
) -> float:
    """Compute the modularity of a division of the vertices into communities.

    It is the fraction of the edge weight that is inside communities, less the fraction that would
    be expected there if the edges were placed at random between vertices of the same degrees.

    Parameters
    ----------
    g : Graph
        The graph. Its weights and directions are used.
    communities : DataFrame, Series, dict or list of sets
        The community of every vertex, under any hashable name. A pandas or Dask DataFrame has the
        columns ``vertex`` and ``community``, or else ``vertex`` and ``label``. A Series or a dict
        is indexed by vertex ID. Each set of a list is one community, as in NetworkX.
    resolution : float, default 1.0
        The factor of the expected fraction, at least 0.

    Returns
    -------
    float
        The modularity, in its directed form for a directed graph. It is 0 if the weights add up to
        zero, or there are no edges.

    Raises
    ------
    TypeError
        If ``communities`` has none of those forms.
    ValueError
        If ``communities`` leaves a vertex out, has it twice or with a null, or has one that is not
        in the graph; or if ``resolution`` is negative, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import networkx as nx
    >>> from ccl_session import graph
    >>> g = graph.Graph.from_networkx(comms, nx.barbell_graph(4, 0))
    >>> round(graph.modularity(g, [{0, 1, 2}, {3, 4, 5, 6, 7}]), 3)
    0.222
    >>> round(graph.modularity(g, graph.label_propagation(g)), 3)
    0.423
    """
    resolution, table = check_real("resolution", resolution, 0), _as_table(communities)
    proxy = get_proxy(g)
    if isinstance(table, pd.DataFrame):
        table = _encoded(proxy, table.iloc[:, 0], table.iloc[:, 1])

    def attempt() -> float:
        with closing(proxy.distribute(table)) as rows:
            return proxy.run_job("modularity", _job, rows, resolution)[0]

    return proxy.with_retries("modularity", attempt)


def _as_table(communities: Any) -> Any:
    """Return a pandas or Dask DataFrame whose columns are the vertex and its community."""
    if isinstance(communities, pd.DataFrame | dd.DataFrame):
        columns = list(communities.columns)
        name = "community" if "community" in columns else "label"
        if columns.count("vertex") != 1 or columns.count(name) != 1:
            raise ValueError(
                f"communities needs the columns 'vertex' and 'community' or 'label', not {columns}"
            )
        return communities[["vertex", name]]
    is_series = isinstance(communities, pd.Series | dd.Series)
    if is_series and communities.name in ("community", "label") and not communities.index.name:
        raise ValueError(
            f"communities looks like the column {communities.name!r} of a result, whose index is "
            "not the vertex; pass the whole frame, or name the index 'vertex' if it is"
        )
    if isinstance(communities, pd.Series):
        communities = communities.set_axis(communities.index.to_flat_index())
    if is_series:
        return communities.rename("community of the vertex").reset_index()
    if isinstance(communities, Mapping):
        pairs = list(communities.items())
    else:
        groups = list(communities) if isinstance(communities, Iterable) else [communities]
        for group in groups:
            if not isinstance(group, AbstractSet | list | tuple | range):
                raise TypeError(
                    "communities must be a DataFrame, a Series, a dict or a list of sets, not "
                    + type_name(communities)
                    + (f" of {type_name(group)}" if group is not communities else "")
                )
        pairs = [(vertex, name) for name, group in enumerate(groups) for vertex in group]
    columns = [pd.Series([pair[i] for pair in pairs], dtype=object) for i in range(2)]
    return pd.DataFrame(dict(zip(["vertex", "community"], columns, strict=True)))


def _encoded(proxy: GraphProxy, vertices: pd.Series, names: pd.Series) -> pd.DataFrame:
    """Replace IDs and names of any class, whose copies on the ranks might not equal them."""
    proxy.check_ids("the communities'", vertices)
    codes, _ = pd.factorize(names)
    ids = proxy.info.id_type.convert(vertices).array
    return pd.DataFrame({"vertex": ids, "community": pd.arrays.IntegerArray(codes, codes < 0)})


def is_inside(edges: Adjacency, labels: Array) -> Array:
    """Return whether each edge's ends have the same label, given that of each slot."""
    majors = repeat(edges.major.allgather(labels), edges.block.row_lengths())
    return majors == edges.minor.allgather(labels)[edges.block.indices]


def _job(graph: LocalGraph, rows: pd.DataFrame, resolution: float) -> float:
    xp, grid, edges = graph.xp, graph.grid, graph.incoming
    labels, count = _labels_by_slot(graph, rows.iloc[:, 0], rows.iloc[:, 1])
    weights = edges.block.weights
    if weights is None:
        weights = xp.ones(len(edges.block.indices))
    # Scaled, so that no sum overflows.
    weights = xp.ldexp(weights, -math.frexp(float(grid.sum(abs(weights))[0]))[1])
    if not graph.partition.directed:  # A loop is the only edge that is not stored twice.
        weights[is_inside(edges, grid.own_numbers())] *= 2
    inside, total = grid.sum(weights[is_inside(edges, labels)], weights).tolist()
    if not total:
        return 0.0
    edges = edges.with_weights(weights)
    strengths = edges.minor_sums(), edges.product()(xp.ones(grid.slots))
    out, into = graph.world.allreduce(xp.stack([scatter_sum(labels, s, count) for s in strengths]))
    return float(inside / total - resolution * ((out / total) * (into / total)).sum())


def _labels_by_slot(graph: LocalGraph, vertices: pd.Series, names: pd.Series) -> tuple[Array, int]:
    """Return each slot's community as a number, and a bound on those numbers."""
    xp, world = graph.xp, graph.world
    numbers = numbers_of(graph, vertices, "the communities'")
    codes, distinct = pd.factorize(names)
    parts = world.allgather_object(pd.Series(distinct))
    first = sum(map(len, parts[: world.rank]))
    filled = [part for part in parts if len(part)] or parts
    common, everyones = pd.factorize(pd.concat(filled, ignore_index=True))
    named = xp.asarray(codes >= 0)
    slots, arrived = graph.grid.send_to_owners(
        numbers[named], xp.asarray(common[first + codes[codes >= 0]], "int32")
    )

    ids = graph.partition.ids
    uses, error = to_host(scatter_sum(slots, None, graph.grid.slots))[: len(ids)], None
    for slot in np.flatnonzero(uses != 1)[:1]:
        (vertex,) = graph.partition.id_type.to_output(ids.iloc[[slot]]).tolist()
        problem = "more than one community" if uses[slot] else "no community"
        error = ValueError(f"vertex {vertex!r} is given {problem}")
    raise_on_all_ranks(world, error)
    labels = xp.zeros(graph.grid.slots, "int32")
    labels[slots] = arrived
    return labels, max(len(everyones), 1)
