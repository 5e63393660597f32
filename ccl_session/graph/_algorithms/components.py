"""Weakly connected components, by hooking trees together and flattening them.

Every two rounds at least halve the trees of a component, whatever its diameter.
"""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session._common.arrays import Array
from ccl_session.graph._graph import Graph, ready
from ccl_session.graph._partition.arrays import reduce_by_key
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.local import LocalGraph


def connected_components(g: Graph) -> dd.DataFrame:
    """Gives ``vertex`` and ``label``, which counts the weak components from 0."""
    return ready(g).compute("connected-components", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    xp, grid, edges = graph.xp, graph.grid, graph.incoming
    block = edges.block

    # One edge of each vertex joins most of a skewed graph, and leaves few edges to look at twice.
    parent = grid.own_numbers()
    listed = xp.flatnonzero(block.lengths())
    first_neighbours = edges.minor.numbers(block.minors[block.offsets[listed]])
    xp.minimum.at(parent, *edges.major.deliver(listed, first_neighbours))
    _flatten(grid, parent)

    left = edges.along_majors(edges.major.gather(parent))
    right = edges.minor.gather(parent)[block.minors]
    while True:
        apart = xp.flatnonzero(left != right)
        if not graph.world.allreduce(len(apart)):
            break
        left, right = left[apart], right[apart]
        hooks = reduce_by_key(xp.maximum(left, right), xp.minimum(left, right), "min")
        xp.minimum.at(parent, *grid.send(*hooks))
        _flatten(grid, parent)
        (roots,) = grid.fetch(xp.concatenate([left, right]), parent)
        left, right = roots[: len(apart)], roots[len(apart) :]

    is_root = (parent == grid.own_numbers()) & graph.full(True, "bool")
    return graph.result(label=grid.fetch(parent, grid.count_off(is_root))[0])


def _flatten(grid: Grid, parent: Array) -> None:
    """Points every vertex at its root, halving the depth of the trees in each round."""
    climbing = grid.xp.flatnonzero(parent != grid.own_numbers())
    while grid.world.allreduce(len(climbing)):
        above = parent[climbing]
        (parent[climbing],) = grid.fetch(above, parent)
        climbing = climbing[parent[climbing] != above]
