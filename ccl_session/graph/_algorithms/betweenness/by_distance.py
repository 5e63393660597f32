"""Brandes's algorithm for a batch of sources, over the acyclic graphs of their shortest paths.

It keeps the logarithms of path counts, which cannot overflow.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ccl_session._common.arrays import Array, get_array_module
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._algorithms.betweenness.by_hops import Totals
from ccl_session.graph._algorithms.sources import Copies
from ccl_session.graph._kernels.arrays import reduce_by_key, repeat, scatter_sum
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.batches import Batch, gather
from ccl_session.graph._partition.local import LocalGraph


class _Round(NamedTuple):
    """Own ``slots`` whose predecessors all came in earlier rounds, and the major axis's like."""

    slots: Array
    rows: Array
    row_logs: Array


def add_by_distance(graph: LocalGraph, copies: Copies, batch: Batch, totals: Totals) -> None:
    """Add the batch's dependencies."""
    xp, major, minor = graph.xp, copies.edges.major, copies.edges.minor
    distances, sources = copies.distances(batch), copies.sources(batch)
    dag, originals = _shortest_edges(graph, copies, distances)
    logs, rounds = _count_paths(graph, copies, dag, sources)

    dependencies = xp.zeros(major.slots)
    share_logs = xp.zeros(minor.span)  # Of (1 + dependency) / paths.
    for slots, rows, row_logs in reversed(rounds):
        counts, edges = dag.edges_of(rows)
        owners = repeat(xp.arange(len(rows)), counts)
        flows = xp.exp2(row_logs[owners] + share_logs[dag.indices[edges]])
        if totals.edges is not None:
            xp.add.at(totals.edges, originals[edges], flows)
        xp.add.at(dependencies, *major.send_to_owners(rows, scatter_sum(owners, flows, len(rows))))
        columns, shares = gather(minor, slots, xp.log2(1 + dependencies[slots]) - logs[slots])
        share_logs[columns] = shares

    if totals.endpoints:
        dependencies += (distances > 0) & (distances < math.inf)
    else:
        dependencies[sources] = 0
    totals.vertices[:] += dependencies.reshape(-1, copies.count).sum(axis=1)


def _shortest_edges(graph: LocalGraph, copies: Copies, distances: Array) -> tuple[CsrBlock, Array]:
    """Return the edges that are on shortest paths, and their places in the original block."""
    xp, block, major, minor = graph.xp, copies.edges.block, copies.edges.major, copies.edges.minor
    rows = block.majors()
    starts, ends = major.allgather(distances)[rows], minor.allgather(distances)[block.indices]
    steps = 1 if block.weights is None else block.weights
    places = xp.flatnonzero((starts + steps == ends) & (ends < math.inf))

    is_level = starts[places] == ends[places]
    level, places = places[is_level], places[~is_level]
    error = None
    if (major.numbers(rows[level]) != minor.numbers(block.indices[level])).any():
        error = ValueError(
            "betweenness by weight needs positive weights, but an edge's weight is zero, or too "
            "small to change the length of a shortest path"
        )
    raise_on_all_ranks(graph.world, error)

    rows = rows[places].astype("int64")
    indptr = xp.searchsorted(rows, xp.arange(block.height + 1))
    dag = CsrBlock(indptr, block.indices[places], None, block.width)
    return dag, copies.original_edges(rows, places)


def _count_paths(
    graph: LocalGraph, copies: Copies, dag: CsrBlock, sources: Array
) -> tuple[Array, list[_Round]]:
    """Return log2 of each slot's number of shortest paths, and a topological order."""
    xp, major, minor = graph.xp, copies.edges.major, copies.edges.minor
    waiting = minor.reduce_scatter(scatter_sum(dag.indices, None, dag.width))
    logs, slots, rounds = xp.full(major.slots, -math.inf), sources, []
    logs[sources] = 0
    while graph.world.allreduce(len(slots)):
        rows, row_logs = gather(major, slots, logs[slots])
        rounds.append(_Round(slots, rows, row_logs))
        counts, edges = dag.edges_of(rows)
        found = dag.indices[edges].astype("int64"), repeat(row_logs, counts), xp.ones(len(edges))
        slots, sums, arrived = _sum_paths(*found)
        if minor.comm.size > 1:
            slots, sums, arrived = _sum_paths(*minor.send_to_owners(slots, sums, arrived))
        logs[slots] = xp.logaddexp2(logs[slots], sums)
        waiting[slots] -= arrived
        slots = slots[waiting[slots] == 0]
    return logs, rounds


def _sum_paths(keys: Array, logs: Array, edges: Array) -> tuple[Array, Array, Array]:
    """Return the distinct keys, ascending, with their sums of paths, as log2, and of edges."""
    xp = get_array_module(keys)
    distinct, greatest = reduce_by_key(keys, logs, "max")
    places = xp.searchsorted(distinct, keys)
    sums = scatter_sum(places, xp.exp2(logs - greatest[places]), len(distinct))
    return distinct, greatest + xp.log2(sums), scatter_sum(places, edges, len(distinct))
