"""The job that builds a graph from edges and vertices of another, without leaving the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._kernels.arrays import repeat
from ccl_session.graph._partition.build import GraphInfo, store
from ccl_session.graph._partition.checksum import checksum
from ccl_session.graph._partition.edge_list import EdgeList, EdgeListSpec, array_module_for
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.renumber import Codes, encode


class Selection(NamedTuple):
    """One rank's share of a new graph, in the vertex numbers of the old one.

    Any rank may give any edge. An undirected edge may be given in one direction or in both.
    """

    sources: Array
    targets: Array
    weights: Array | None  # None if, and only if, the old graph has no weights.
    #: By slot: whether the vertex stays even without edges. None keeps only the edges' ends.
    vertices: Array | None = None


def select_edges(graph: LocalGraph, chosen: Array | None = None) -> Selection:
    """Select the edges of ``graph.incoming.block`` that are in the mask ``chosen``, or all."""
    edges, block = graph.incoming, graph.incoming.block
    rows = slice(None) if chosen is None else chosen
    return Selection(
        edges.minor.numbers(block.indices[rows]),
        edges.major.numbers(block.majors()[rows]),
        None if block.weights is None else block.weights[rows],
    )


def select_once(graph: LocalGraph, chosen: Array | None = None) -> Selection:
    """Like ``select_edges``, but give an undirected edge that is chosen both ways only one way."""
    sources, targets, weights, _ = selection = select_edges(graph, chosen)
    if graph.partition.directed:
        return selection
    # The slots' parity decides, which leaves every rank about half of its edges.
    is_even = (sources // graph.world.size + targets // graph.world.size) & 1 == 0
    once = (sources <= targets) == is_even
    return Selection(sources[once], targets[once], None if weights is None else weights[once])


def select_vertices(graph: LocalGraph, chosen: Array) -> Selection:
    """Select the slots in the mask ``chosen``, and the edges between them."""
    edges, block = graph.incoming, graph.incoming.block
    is_inside = repeat(edges.major.allgather(chosen), block.row_lengths())
    is_inside &= edges.minor.allgather(chosen)[block.indices]
    return select_once(graph, is_inside)._replace(vertices=chosen)


def derive(
    graph: LocalGraph, key: str, spec: EdgeListSpec, job: Callable[..., Selection], *args: Any
) -> GraphInfo:
    """Store what the job selects in ``handle.state[key]``, and describe the new graph."""
    return store(graph.grid.handle, key, spec, _edge_list(graph, job(graph, *args)))


def _edge_list(graph: LocalGraph, selection: Selection) -> EdgeList:
    partition, count = graph.partition, len(selection.sources)
    kept = graph.full(False, "bool") if selection.vertices is None else selection.vertices
    kept = kept.astype(bool) & graph.full(True, "bool")
    parts = selection.sources, selection.targets, graph.grid.own_numbers()[kept]
    ids, places = graph.fetch_ids(np.concatenate([to_host(part) for part in parts]))
    xp = array_module_for(graph.grid.handle, count + len(partition.ids))
    ids = ids if isinstance(ids, pd.Series) else xp.asarray(ids)
    places = (np if isinstance(ids, pd.Series) else xp).asarray(places.astype("int64"))
    codes = Codes(places[:count], places[count : 2 * count], places[2 * count :], ids)
    weights = selection.weights
    if weights is not None and xp is np:
        weights = to_host(weights)
    # The old graph's checksum covers the edges, whose form here may depend on the grid.
    columns = [ids[:0], ids[:0], ids.take(codes.vertices)]
    total = checksum(graph.world, columns, encode(columns), None)
    return EdgeList(partition.id_type, codes, weights, total, xp)
