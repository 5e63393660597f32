"""Core numbers, by peeling off the vertices of least degree."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.arrays import count_by_index, sorted_unique
from ccl_session.graph._partition.local import LocalGraph


def core_number(g: Graph) -> dd.DataFrame:
    """Gives ``vertex`` and ``core_number``: the largest k for which the vertex is in a subgraph
    whose degrees are all at least k.

    In a directed graph, in-edges and out-edges both count. Loops and weights are ignored.
    """
    return get_proxy(g).compute("core-number", _job)


def _job(graph: LocalGraph) -> pd.DataFrame:
    xp, world = graph.xp, graph.world
    sides = [graph.incoming, graph.outgoing] if graph.partition.directed else [graph.incoming]
    degree = sum((edges.major_degrees() - graph.partition.loops for edges in sides), graph.full(0))
    core = graph.full(0, "int64")
    remains = graph.full(True, "bool")
    done = 0
    while done < graph.partition.num_vertices:
        k = int(world.allreduce(float(xp.where(remains, degree, xp.inf).min()), "min"))
        peeled = xp.flatnonzero(remains & (degree <= k))
        while count := world.allreduce(len(peeled)):
            progress(graph.grid.handle, done := done + count, graph.partition.num_vertices)
            core[peeled] = k
            remains[peeled] = False
            touched = []
            for edges in sides:
                losses = count_by_index(edges.expand(peeled), edges.minor.span)
                slots, lost = edges.minor.send_to_owners(*losses)
                xp.add.at(degree, slots, -lost)
                touched.append(slots)
            slots = xp.concatenate(touched)
            peeled = sorted_unique(slots[remains[slots] & (degree[slots] <= k)])
    return graph.result(core_number=core)
