"""Direction-optimising breadth-first search: push from a small frontier, pull to a large one."""

from __future__ import annotations

import dask.dataframe as dd
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._graph import Graph, get_proxy
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.arrays import NO_VERTEX, min_by_index, repeat, run_starts
from ccl_session.graph._partition.local import LocalGraph

# Roughly how many times cheaper a pull step is per edge than a push step, as it skips most edges.
_PULL_ADVANTAGE = 6


def bfs(g: Graph, source: int | str) -> dd.DataFrame:
    """Find the paths with the fewest edges from one vertex, by breadth-first search.

    Parameters
    ----------
    g : Graph
        The graph. Its weights are ignored.
    source : int or str
        The ID of the vertex that the paths start at.

    Returns
    -------
    dask.dataframe.DataFrame
        A row for each ``vertex``, with its ``distance`` in edges and its ``predecessor`` on a
        shortest path. Both are null if no path leads there, and the source has no predecessor.

    Raises
    ------
    ValueError
        If ``source`` is not in the graph, or the graph is closed.
    CommsError
        If the session fails, or has lost the graph.

    Examples
    --------
    >>> import pandas as pd
    >>> from ccl_session import graph
    >>> edges = pd.DataFrame({"src": [0, 1, 2, 3], "dst": [1, 2, 0, 0]})
    >>> g = graph.Graph.from_edges(comms, edges)
    >>> graph.bfs(g, 1).compute().set_index("vertex").sort_index()
            distance  predecessor
    vertex
    0              2            2
    1              0         <NA>
    2              1            1
    3           <NA>         <NA>
    """
    proxy = get_proxy(g)
    return proxy.compute("bfs", _job, proxy.locate_source(source))


def _job(graph: LocalGraph, source: pd.Series) -> pd.DataFrame:
    xp, slots, vertices = graph.xp, graph.grid.slots, graph.partition.num_vertices
    frontier = graph.slots_of(source, "source")
    distance = xp.full(slots, -1, "int64")
    distance[frontier] = level = 0
    predecessor = xp.full(slots, NO_VERTEX, "int32")
    never_sent = xp.ones(graph.outgoing.minor.span, bool)
    out_degree, in_degree = graph.outgoing.major_degrees(), graph.incoming.major_degrees()
    reached, unreached_edges = 0, float(graph.grid.sum(in_degree)[0])
    while True:
        size, out_edges, in_edges = graph.grid.sum(
            xp.ones(len(frontier)), out_degree[frontier], in_degree[frontier]
        ).tolist()
        if not out_edges:
            break
        level, reached, unreached_edges = level + 1, reached + size, unreached_edges - in_edges
        progress(graph.grid.handle, reached, vertices)
        if out_edges * _PULL_ADVANTAGE > unreached_edges + vertices:
            found, parents = _pull(graph.incoming, distance == level - 1, distance < 0)
        else:
            found, parents = _push(graph.outgoing, frontier, never_sent)
        new = distance[found] < 0
        frontier, parents = min_by_index(found[new], parents[new], slots)
        distance[frontier] = level
        predecessor[frontier] = parents
    hops = to_host(distance)
    return graph.result(
        distance=pd.arrays.IntegerArray(hops, hops < 0), predecessor=graph.ids_of(predecessor)
    )


def _push(outgoing: Adjacency, frontier: Array, never_sent: Array) -> list[Array]:
    """Follow the frontier's out-edges. Return the slots that they reach, and their parents."""
    (majors,) = outgoing.major.allgather_sparse(frontier)
    counts, positions = outgoing.block.edges_of(majors)
    minors = outgoing.block.indices[positions]
    parents = repeat(outgoing.major.numbers(majors), counts)
    new = outgoing.xp.flatnonzero(never_sent[minors])
    minors, parents = min_by_index(minors[new], parents[new], outgoing.minor.span)
    never_sent[minors] = False
    return outgoing.minor.send_to_owners(minors, parents)


def _pull(incoming: Adjacency, in_frontier: Array, unreached: Array) -> list[Array]:
    """Like ``_push``, but look for the frontier among the unreached vertices' in-neighbours."""
    xp, block = incoming.xp, incoming.block
    in_frontier = incoming.minor.allgather(in_frontier)
    majors = xp.flatnonzero(incoming.major.allgather(unreached) & (block.row_lengths() > 0))
    # The first neighbour has a high degree and is often in the frontier, so try it first.
    neighbours = block.indices[block.indptr[majors]]
    missed = xp.flatnonzero(~in_frontier[neighbours])
    counts, positions = block.edges_of(majors[missed])
    others = block.indices[positions]
    hits = xp.flatnonzero(in_frontier[others])
    rows = xp.searchsorted(xp.cumsum(counts), hits, side="right")
    first = run_starts(rows)
    neighbours[missed[rows[first]]] = others[hits[first]]
    found = in_frontier[neighbours]
    return incoming.major.send_to_owners(majors[found], incoming.minor.numbers(neighbours[found]))
