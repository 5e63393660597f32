"""The job that turns each rank's rows of an edge list into its partition of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccl_session import Handle, progress
from ccl_session._common.arrays import Array, reusing_memory
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._kernels.arrays import isin_sorted, run_starts
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.edge_list import EdgeList, EdgeListSpec, read_edge_list
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.ids import IdType
from ccl_session.graph._partition.local import GraphPartition, LocalGraph
from ccl_session.graph._partition.ownership import Ownership
from ccl_session.graph._partition.renumber import Codes, renumber
from ccl_session.graph._partition.repeats import check_sample, differing_weights
from ccl_session.graph._partition.shuffle import key_parts, shuffle_keys

_STAGES = 3


@dataclass(frozen=True)
class GraphInfo:
    """The facts about a built graph that the client keeps."""

    id_type: IdType
    ownership: Ownership
    num_vertices: int
    num_edges: int
    edges_per_rank: tuple[int, ...]
    negative_edge: str | None  # The description of one edge with a negative weight.
    checksum: int | None  # None unless the graph can be rebuilt.


@reusing_memory()
def build(
    handle: Handle,
    key: str,
    spec: EdgeListSpec,
    edges: Sequence[pd.DataFrame],
    vertices: pd.Series | range,
    id_type: IdType | None,
    can_be_rebuilt: bool,
) -> GraphInfo:
    """Store this rank's ``GraphPartition`` in ``handle.state[key]``, and describe the graph."""
    return store(
        handle, key, spec, read_edge_list(handle, spec, edges, vertices, id_type, can_be_rebuilt)
    )


def store(handle: Handle, key: str, spec: EdgeListSpec, edges: EdgeList) -> GraphInfo:
    """Do the work of ``build``. The caller must not keep ``edges``, or it takes more memory."""
    world, (id_type, codes, weights, edge_checksum, xp) = handle.world, edges
    combine = spec.duplicates if spec.weighted else None
    if combine == "count" or (combine and weights is None):
        combine, weights = "sum", xp.ones(len(codes.sources))
    if weights is not None and combine is None:
        check_sample(world, id_type, codes, weights, spec.directed)
    progress(handle, 1, _STAGES)

    renumber_map = renumber(world, codes)
    ids, slots, ownership = renumber_map.owned, renumber_map.slots, renumber_map.ownership
    grid = Grid(handle, slots, xp)
    keys, weights = _keys(grid, codes, renumber_map.numbers, weights, spec.directed, combine)
    del renumber_map, codes, edges
    progress(handle, 2, _STAGES)

    height, width = grid.col.span, grid.row.span
    keys, weights = shuffle_keys(world, keys, weights, combine, height * width)
    first_key = handle.rank * height * width
    block = get_kernels(xp).compress(keys, weights, height, width, first_key)
    # A loop is stored by its vertex's owner, the only rank in that vertex's grid row and column.
    first_loop = first_key + grid.col.own.start * width + grid.row.own.start
    loops = isin_sorted(keys, xp.arange(slots) * (width + 1) + first_loop)
    counts = world.allgather(np.array([[len(ids), len(keys), int(loops.sum())]]))
    num_vertices, stored, num_loops = counts.sum(axis=0).tolist()
    with np.errstate(over="ignore"):
        total_weight = stored if weights is None else float(grid.sum(abs(weights))[0])
    on_device = handle.xp.asarray
    partition = GraphPartition(
        directed=spec.directed,
        id_type=id_type,
        ownership=ownership,
        ids=ids,
        loops=on_device(loops),
        first_row=int(counts[: handle.rank, 0].sum()),
        num_vertices=num_vertices,
        stored_edges=stored,
        mean_weight=total_weight / max(stored, 1),
        incoming=CsrBlock(
            on_device(block.indptr),
            on_device(block.indices),
            None if weights is None else on_device(block.weights),
            width,
        ),
    )

    negative_edge = None
    if weights is not None:
        graph = LocalGraph(handle, partition)
        if repeated := _describe_first(graph, block, ~run_starts(keys)):
            raise differing_weights(repeated)
        if not np.isfinite(total_weight):
            raise ValueError(f"the weights in column {spec.weight!r} add up to beyond float64")
        negative_edge = _describe_first(graph, block, weights < 0)
    handle.state[key] = partition
    progress(handle, _STAGES, _STAGES)
    num_edges = stored if spec.directed else (stored + num_loops) // 2
    edges_per_rank = tuple(counts[:, 1].tolist())
    return GraphInfo(
        id_type, ownership, num_vertices, num_edges, edges_per_rank, negative_edge, edge_checksum
    )


def _keys(
    grid: Grid,
    codes: Codes,
    numbers: Array,
    weights: Array | None,
    directed: bool,
    combine: str | None,
) -> tuple[Array, Array | None]:
    """Return the edges' keys for ``shuffle_keys``, with targets as major ends, and the weights."""
    xp, pair_keys = grid.xp, get_kernels(grid.xp).pair_keys
    parts = key_parts(grid, xp.asarray(numbers))
    sources, targets = xp.asarray(codes.sources), xp.asarray(codes.targets)
    keys = xp.empty(len(sources) * (1 if directed else 2), "int64")
    pair_keys(targets, sources, *parts, keys[: len(sources)])
    if directed:
        return keys, None if weights is None else weights.copy()
    pair_keys(sources, targets, *parts, keys[len(sources) :])
    if weights is None:
        return keys, None
    # A loop is now there twice, which must not double its weight.
    back = xp.where(sources == targets, 0.0, weights) if combine == "sum" else weights
    return keys, xp.concatenate([weights, back])


def _describe_first(graph: LocalGraph, block: CsrBlock, chosen: Array) -> str | None:
    """Describe the first edge that any rank has ``chosen``. All ranks return the same text."""
    if not graph.world.allreduce(int(chosen.any()), "max"):
        return None
    xp, grid, weights = block.xp, graph.grid, block.weights
    assert weights is not None
    first = xp.flatnonzero(chosen)[:1]
    source = grid.row.numbers(block.indices[first])
    target = grid.col.numbers(xp.searchsorted(block.indptr, first, side="right") - 1)
    ends = tuple(graph.ids_of(xp.concatenate([source, target])).tolist())
    description = f"edge {ends} has weight {float(weights[first[0]])}" if ends else None
    return str(next(filter(None, graph.world.allgather_object(description))))
