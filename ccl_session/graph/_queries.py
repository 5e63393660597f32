"""The jobs that list a graph's edges and vertices, or select some of them for a new graph."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._partition.derive import Selection, select_once, select_vertices
from ccl_session.graph._partition.local import LocalGraph, as_frame
from ccl_session.graph._partition.requests import mask_of


class EdgeRows(NamedTuple):
    """Some edges on the host, whose ends are positions in ``ids``."""

    ids: pd.Series  # Distinct, and in the type that the ranks work in.
    sources: Array
    targets: Array
    weights: Array | None


def edge_rows(graph: LocalGraph) -> EdgeRows:
    """Return this rank's share of the edges. An undirected one starts at its lesser ID."""
    rows = _with_ids(graph, select_once(graph))
    if graph.partition.directed:
        return rows
    places = np.empty(len(rows.ids), "int32")
    places[rows.ids.argsort()] = np.arange(len(rows.ids))
    swap = places[rows.sources] > places[rows.targets]
    return rows._replace(
        sources=np.where(swap, rows.targets, rows.sources),
        targets=np.where(swap, rows.sources, rows.targets),
    )


def edges(graph: LocalGraph) -> pd.DataFrame:
    return _frame(graph, edge_rows(graph), "src", "dst")


def vertices(graph: LocalGraph) -> pd.DataFrame:
    return graph.result()


def neighbors(graph: LocalGraph, ids: pd.Series, direction: str) -> pd.DataFrame:
    adjacency = graph.outgoing if direction == "out" else graph.incoming
    block, is_asked = adjacency.block, adjacency.major.allgather(mask_of(graph, ids))
    positions = block.edges_of(graph.xp.flatnonzero(is_asked))[1]
    majors = graph.xp.searchsorted(block.indptr, positions, side="right") - 1
    selection = Selection(
        adjacency.major.numbers(majors),
        adjacency.minor.numbers(block.indices[positions]),
        None if block.weights is None else block.weights[positions],
    )
    return _frame(graph, _with_ids(graph, selection), "vertex", "neighbor")


def subgraph(graph: LocalGraph, ids: pd.Series) -> Selection:
    return select_vertices(graph, mask_of(graph, ids))


def ego_graph(
    graph: LocalGraph, ids: pd.Series, radius: int, center: bool, undirected: bool
) -> Selection:
    xp, centers = graph.xp, mask_of(graph, ids, "center")
    adjacencies = [graph.incoming]
    if undirected and graph.partition.directed:
        adjacencies.append(graph.outgoing)
    frontier, unreached = xp.flatnonzero(centers), ~centers
    for level in range(radius):
        found = xp.concatenate([edges.pull(frontier, unreached)[0] for edges in adjacencies])
        if not graph.world.allreduce(len(found)):
            break
        frontier, unreached[found] = found, False
        progress(graph.grid.handle, level + 1, radius)
    return select_vertices(graph, ~unreached if center else ~unreached & ~centers)


def whole(graph: LocalGraph, reverse: bool) -> Selection:
    sources, targets, weights, _ = select_once(graph)
    ends = (targets, sources) if reverse else (sources, targets)
    return Selection(*ends, weights, graph.full(True, "bool"))


def _with_ids(graph: LocalGraph, selection: Selection) -> EdgeRows:
    sources, targets, weights, _ = selection
    ids, places = graph.fetch_ids(np.concatenate([to_host(sources), to_host(targets)]))
    weights = None if weights is None else to_host(weights).copy()  # Not the block's own array.
    return EdgeRows(pd.Series(ids), places[: len(sources)], places[len(sources) :], weights)


def _frame(graph: LocalGraph, rows: EdgeRows, source: str, target: str) -> pd.DataFrame:
    ids = graph.partition.id_type.to_output(rows.ids)
    columns = {source: ids.take(rows.sources), target: ids.take(rows.targets)}
    if rows.weights is not None:
        columns["weight"] = rows.weights
    return as_frame(columns, graph.row_labels(len(rows.sources)))
