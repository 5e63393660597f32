"""The job that turns each rank's rows of an edge list into its partition of a graph."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ccl_session import Handle, progress
from ccl_session._advice import Advice, AdviceText
from ccl_session._common.arrays import Array
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._partition.arrays import isin_sorted, run_starts
from ccl_session.graph._partition.block import CsrBlock
from ccl_session.graph._partition.checksum import checksum
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.ids import IdType, common_id_type, normalize_dtype
from ccl_session.graph._partition.local import GraphPartition, LocalGraph
from ccl_session.graph._partition.renumber import RenumberMap, renumber
from ccl_session.graph._partition.shuffle import key_parts, shuffle_keys

_STAGES = 3


@dataclass(frozen=True)
class EdgeListSpec:
    """The arguments of ``Graph.from_edges`` that say how to read the edge list."""

    source: Hashable
    target: Hashable
    weight: Hashable | None
    directed: bool
    duplicates: str | None


@dataclass(frozen=True)
class GraphInfo:
    """The facts about a built graph that the client keeps."""

    id_type: IdType
    num_vertices: int
    num_edges: int
    edges_per_rank: tuple[int, ...]
    negative_edge: str | None  # The description of one edge with a negative weight.
    checksum: int | None  # None unless the graph can be rebuilt.


def build(
    handle: Handle,
    key: str,
    spec: EdgeListSpec,
    edges: pd.DataFrame,
    vertices: pd.Series | range,
    can_be_rebuilt: bool,
) -> GraphInfo:
    """Store this rank's ``GraphPartition`` in ``handle.state[key]``, and describe the graph."""
    xp, world = handle.xp, handle.world
    if isinstance(vertices, range):
        vertices = _materialize(vertices[handle.rank :: handle.size])
    columns = [normalize_dtype(ids) for ids in (edges[spec.source], edges[spec.target], vertices)]
    names = f"column {spec.source!r}", f"column {spec.target!r}", "vertices"
    id_type = common_id_type(world, dict(zip(names, columns, strict=True)))
    weights = None if spec.weight is None else _weights(handle, spec, edges)

    progress(handle, 1, _STAGES)

    renumber_map = renumber(world, *map(id_type.convert, columns))
    ids, slots = renumber_map.owned, renumber_map.slots
    edge_checksum = checksum(world, renumber_map, weights) if can_be_rebuilt else None
    weights = None if weights is None else xp.asarray(weights)
    grid = Grid(handle, slots)
    keys, weights = _keys(grid, renumber_map, weights, spec.directed)
    del renumber_map
    progress(handle, 2, _STAGES)

    keys, weights = shuffle_keys(grid, keys, weights, spec.duplicates)
    # A loop is stored by its vertex's owner, the only rank in that vertex's grid row and column.
    own_slots = xp.arange(slots)
    own_majors, own_minors = (own_slots + axis.comm.rank * slots for axis in (grid.col, grid.row))
    loops = isin_sorted(keys, own_majors * grid.row.span + own_minors)
    counts = world.allgather(np.array([[len(ids), len(keys), int(loops.sum())]]))
    num_vertices, stored, num_loops = counts.sum(axis=0).tolist()
    partition = GraphPartition(
        directed=spec.directed,
        id_type=id_type,
        ids=ids,
        loops=loops,
        first_row=int(counts[: handle.rank, 0].sum()),
        num_vertices=num_vertices,
        incoming=CsrBlock.from_keys(keys, weights, (grid.col.span, grid.row.span)),
    )

    negative_edge = None
    if weights is not None:
        graph = LocalGraph(handle, partition)
        if repeated := _describe_first(graph, keys, ~run_starts(keys)):
            advice = Advice("; choose with {}, 'min' or 'max'", "duplicates", "sum")
            raise ValueError(AdviceText(f"{repeated} and is repeated with another", advice))
        with np.errstate(over="ignore"):
            if not xp.isfinite(grid.sum(abs(weights))[0]):
                raise ValueError(f"the weights in column {spec.weight!r} add up to beyond float64")
        negative_edge = _describe_first(graph, keys, weights < 0)
    handle.state[key] = partition
    progress(handle, _STAGES, _STAGES)
    num_edges = stored if spec.directed else (stored + num_loops) // 2
    edges_per_rank = tuple(counts[:, 1].tolist())
    return GraphInfo(id_type, num_vertices, num_edges, edges_per_rank, negative_edge, edge_checksum)


def _materialize(vertices: range) -> pd.Series:
    if max(abs(vertices.start), abs(vertices.stop)) < 2**62:
        return pd.Series(pd.RangeIndex(vertices))
    return pd.Series(list(vertices), dtype=object)


def _weights(handle: Handle, spec: EdgeListSpec, edges: pd.DataFrame) -> Array:
    column = normalize_dtype(edges[spec.weight]).infer_objects()
    ends = spec.source, spec.target
    error: Exception | None = None
    is_decimal = pd.api.types.infer_dtype(column) == "decimal"  # Common in data from databases.
    if column.dtype.kind in "biuf" or is_decimal or column.isna().all():
        weights = column.to_numpy("float64", na_value=np.nan)
        for row in np.flatnonzero(~np.isfinite(weights))[:1]:
            source, target = (normalize_dtype(edges[end]).iloc[[row]].item() for end in ends)
            error = ValueError(
                f"weights must be finite, but edge ({source!r}, {target!r}) has weight "
                f"{'NaN' if np.isnan(weights[row]) else weights[row]} in column {spec.weight!r}"
            )
    else:
        error = TypeError(f"weights must be real numbers, but {spec.weight!r} is {column.dtype}")
    raise_on_all_ranks(handle.world, error)
    return weights


def _keys(
    grid: Grid, renumber_map: RenumberMap, weights: Array | None, directed: bool
) -> tuple[Array, Array | None]:
    """Return the edges' keys for ``shuffle_keys``, with targets as major ends, and the weights."""
    as_major, as_minor = key_parts(grid, grid.xp.asarray(renumber_map.numbers))
    sources, targets = grid.xp.asarray(renumber_map.sources), grid.xp.asarray(renumber_map.targets)
    keys = as_major[targets]
    keys += as_minor[sources]
    if directed:
        return keys, weights
    not_loop = sources != targets
    keys = grid.xp.concatenate([keys, (as_major[sources] + as_minor[targets])[not_loop]])
    return keys, None if weights is None else grid.xp.concatenate([weights, weights[not_loop]])


def _describe_first(graph: LocalGraph, keys: Array, chosen: Array) -> str | None:
    """Describe the first edge that any rank has ``chosen``. All ranks return the same text."""
    if not graph.world.allreduce(int(chosen.any()), "max"):
        return None
    grid, weights = graph.grid, graph.partition.incoming.weights
    assert weights is not None
    first = graph.xp.flatnonzero(chosen)[:1]
    source = grid.row.numbers(keys[first] % grid.row.span)
    target = grid.col.numbers(keys[first] // grid.row.span)
    ends = tuple(graph.ids_of(graph.xp.concatenate([source, target])).tolist())
    description = f"edge {ends} has weight {float(weights[first[0]])}" if ends else None
    return str(next(filter(None, graph.world.allgather_object(description))))
