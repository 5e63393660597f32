"""Brandes's algorithm for a batch of sources, over the acyclic graphs of their shortest paths.

It keeps the logarithms of path counts, which cannot overflow.
"""

from __future__ import annotations

import math

from ccl_session._common.arrays import Array
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._algorithms.betweenness.by_hops import Totals
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.batches import Batch, widened
from ccl_session.graph._partition.frontiers import Frontier
from ccl_session.graph._partition.local import LocalGraph


def add_by_distance(
    graph: LocalGraph, edges: Adjacency, batch: Batch, distances: Array, totals: Totals
) -> None:
    """Add the batch's dependencies, given a column of distances for each source."""
    xp, count = graph.xp, distances.shape[1]
    dag, rows, places = _shortest_paths(graph, edges, distances)
    sources, distances = batch.slots * count + batch.places, distances.ravel()
    reached = distances < math.inf

    # These are all log2. A vertex's share is (1 + its dependency) / its paths.
    starts = xp.full(len(distances), -math.inf)
    starts[sources] = 0
    paths = _sum_over_predecessors(graph, dag, starts)
    paths[sources] = 0
    own_shares = xp.where(reached, -paths, -math.inf)
    reverse = Adjacency(dag.transposed_block(), dag.minor, dag.major)
    later_shares = _sum_over_predecessors(graph, reverse, own_shares)

    if totals.edges is not None:
        shares = xp.logaddexp2(own_shares, later_shares)
        logs = dag.major.allgather(paths)[rows] + dag.minor.allgather(shares)[dag.block.indices]
        xp.add.at(totals.edges, places, xp.exp2(logs))
    dependencies = xp.exp2(paths + later_shares)
    if totals.endpoints:
        dependencies += reached & (distances > 0)
    else:
        dependencies[sources] = 0
    totals.vertices[:] += dependencies.reshape(-1, count).sum(axis=1)


def _shortest_paths(
    graph: LocalGraph, edges: Adjacency, distances: Array
) -> tuple[Adjacency, Array, Array]:
    """Return the edges that are on shortest paths, their rows, and their places in ``edges``.

    Each column ``c`` of the distances has a copy of each index ``i``, which is ``i * count + c``.
    """
    block, count = edges.block, distances.shape[1]
    starts, ends = edges.major.allgather(distances), edges.minor.allgather(distances)
    indptr, places = edges.kernels.tight_edges(block, starts, ends)
    dag = CsrBlock(indptr, block.indices[places], None, block.width * count)
    rows, error = dag.majors(), None
    dag.indices[...] = dag.indices * count + rows % count
    major, minor = widened(edges.major, count), widened(edges.minor, count)
    is_level = starts.ravel()[rows] == ends.ravel()[dag.indices]
    if is_level.any():
        if (major.numbers(rows[is_level]) != minor.numbers(dag.indices[is_level])).any():
            error = ValueError(
                "betweenness by weight needs positive weights, but an edge's weight is zero, or "
                "too small to change the length of a shortest path"
            )
        # Loops are on no shortest path, whatever they weigh.
        kept = graph.xp.flatnonzero(~is_level)
        dag = CsrBlock(graph.xp.searchsorted(kept, indptr), dag.indices[kept], None, dag.width)
        rows, places = rows[kept], places[kept]
    raise_on_all_ranks(graph.world, error)
    return Adjacency(dag, major, minor), rows, places


def _sum_over_predecessors(graph: LocalGraph, dag: Adjacency, terms: Array) -> Array:
    """Return each slot's sum of its predecessors' ``terms`` and sums. All are log2."""
    local = dag.kernels.PathSums(dag.block, dag.owned, dag.minor_sums(), terms)
    frontier = Frontier(local, dag.block, dag.major, dag.minor)
    while graph.world.allreduce(frontier.advance(math.inf)):
        pass
    return local.sums
