"""Weakly connected components, by hooking trees together and compressing their paths.

Each rank first replaces its edges with a forest that connects the same vertices. After that, every
two rounds at least halve the number of trees in a component, whatever its diameter.
"""

from __future__ import annotations

import itertools

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._kernels.arrays import reduce_by_key
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.local import LocalGraph


def connected_components(g: Graph) -> dd.DataFrame:
    """Label the weakly connected components.

    Parameters
    ----------
    g : Graph
        The graph. The directions of its edges are ignored.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its component's ``label``. Labels are consecutive from 0.

    Raises
    ------
    ValueError
        If the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 3], "dst": [1, 2, 4]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> labels = graph.connected_components(g).compute()
    >>> sorted(sorted(vertices) for _, vertices in labels.groupby("label")["vertex"])
    [[0, 1, 2], [3, 4]]
    """
    return get_proxy(g).run_algorithm("connected-components", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    xp, grid, edges = graph.xp, graph.grid, graph.incoming
    parent, left, right = edges.contract_components()
    _compress_paths(grid, parent)
    for step in itertools.count(1):
        progress(grid.handle, step)
        (roots,) = grid.fetch(xp.concatenate([left, right]), parent)
        left, right = roots[: len(left)], roots[len(left) :]
        crossing = xp.flatnonzero(left != right)
        if not graph.world.allreduce(len(crossing)):
            break
        left, right = left[crossing], right[crossing]
        hooks = reduce_by_key(xp.maximum(left, right), xp.minimum(left, right), "min")
        xp.minimum.at(parent, *grid.send_to_owners(*hooks))
        _compress_paths(grid, parent)
    return graph.result(label=consecutive_labels(graph, parent))


def consecutive_labels(graph: LocalGraph, roots: Array) -> Array:
    """Number the components from 0, given the vertex that stands for each slot's component."""
    is_root = (roots == graph.grid.own_numbers()) & graph.full(True, "bool")
    return graph.grid.fetch(roots, graph.grid.enumerate_selected(is_root))[0]


def _compress_paths(grid: Grid, parent: Array) -> None:
    """Point every vertex at its root. Each round halves the depth of the trees."""
    active = grid.xp.flatnonzero(parent != grid.own_numbers())
    while grid.world.allreduce(len(active)):
        above = parent[active]
        (parent[active],) = grid.fetch(above, parent)
        active = active[parent[active] != above]
