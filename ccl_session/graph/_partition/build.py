"""The job that turns each rank's rows of an edge list into its partition of a graph."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccl_session import Communicator, Handle, progress
from ccl_session._common.arrays import Array, reusing_memory
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._kernels.arrays import isin_sorted, run_starts
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.checksum import checksum
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.ids import IdType, common_id_type, normalize_dtype, tuples_of
from ccl_session.graph._partition.local import GraphPartition, LocalGraph
from ccl_session.graph._partition.ownership import Ownership
from ccl_session.graph._partition.renumber import Codes, encode, renumber
from ccl_session.graph._partition.repeats import check_sample, differing_weights, drop_mirror_images
from ccl_session.graph._partition.shuffle import key_parts, shuffle_keys

_STAGES = 3
# With no more rows than this on a rank, the host builds a GPU's graph in less time than CuPy takes
# to compile one operation.
MAX_HOST_ROWS = 2**21


@dataclass(frozen=True)
class EdgeListSpec:
    """The arguments of ``Graph.from_edges`` that say how to read the edge list."""

    source: Hashable | list[Hashable]
    target: Hashable | list[Hashable]
    weight: Hashable | None
    directed: bool
    duplicates: str | None
    is_matrix: bool = False  # Whether the rows are the entries of an adjacency matrix.

    @property
    def weighted(self) -> bool:
        return self.weight is not None or self.duplicates in ("sum", "count")


class EdgeList(NamedTuple):
    """One rank's rows of an edge list, checked and ready to be stored."""

    id_type: IdType
    codes: Codes
    weights: Array | None
    checksum: int | None
    xp: Any  # Where the graph is built.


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
    edges: pd.DataFrame,
    vertices: pd.Series | range,
    id_type: IdType | None,
    can_be_rebuilt: bool,
) -> GraphInfo:
    """Store this rank's ``GraphPartition`` in ``handle.state[key]``, and describe the graph.

    Without an ``id_type``, the IDs are checked and one is chosen.
    """
    return store(
        handle, key, spec, _edge_list(handle, spec, edges, vertices, id_type, can_be_rebuilt)
    )


def array_module_for(handle: Handle, rows: int) -> Any:
    """Choose where all ranks build a graph, given the number of this rank's rows."""
    return np if handle.world.allreduce(rows, "max") <= MAX_HOST_ROWS else handle.xp


def _edge_list(
    handle: Handle,
    spec: EdgeListSpec,
    edges: pd.DataFrame,
    vertices: pd.Series | range,
    id_type: IdType | None,
    can_be_rebuilt: bool,
) -> EdgeList:
    world = handle.world
    if isinstance(vertices, range):
        vertices = _materialize(vertices[handle.rank :: handle.size])
    id_type, columns = _id_columns(world, spec, edges, vertices, id_type)
    may_be_mirrored = spec.is_matrix and not spec.directed and spec.duplicates in ("sum", "count")
    is_read = spec.weight is not None and (spec.duplicates != "count" or may_be_mirrored)
    weights = _weights(handle, spec, edges, id_type, columns[:2]) if is_read else None

    xp = array_module_for(handle, len(edges) + len(vertices))
    weights = None if weights is None else xp.asarray(weights)
    id_arrays = [id_type.to_array(column, xp) for column in columns]
    codes = encode(id_arrays)
    total = checksum(world, id_arrays, codes, weights) if can_be_rebuilt else None
    if may_be_mirrored:
        codes, weights = drop_mirror_images(world, codes, weights)
    return EdgeList(id_type, codes, weights, total, xp)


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


def _materialize(vertices: range) -> pd.Series:
    if max(abs(vertices.start), abs(vertices.stop)) < 2**62:
        return pd.Series(pd.RangeIndex(vertices))
    return pd.Series(list(vertices), dtype=object)


def _id_columns(
    world: Communicator,
    spec: EdgeListSpec,
    edges: pd.DataFrame,
    vertices: pd.Series,
    id_type: IdType | None,
) -> tuple[IdType, list[pd.Series]]:
    """Return the IDs' type, and the sources, targets and further vertices, encoded if need be."""
    ends, vertices = (spec.source, spec.target), normalize_dtype(vertices)
    if isinstance(spec.source, list):
        id_type, columns = IdType(np.dtype(object)), []
    else:
        columns = [*(normalize_dtype(edges[end]) for end in ends), vertices]
        names = f"column {spec.source!r}", f"column {spec.target!r}", "vertices"
        id_type = id_type or common_id_type(world, dict(zip(names, columns, strict=True)))
    if id_type.is_encoded:
        error: Exception | None = None
        try:
            columns = columns or _tuple_columns(edges, ends, vertices)
            columns = list(map(id_type.convert, columns))
        except TypeError as found:
            error = TypeError(f"a vertex ID cannot be used: {found}")
        except ValueError as found:
            error = found
        raise_on_all_ranks(world, error)
    return id_type, columns


def _tuple_columns(edges: pd.DataFrame, ends: Any, vertices: pd.Series) -> list[pd.Series]:
    for vertex in vertices:
        if not isinstance(vertex, tuple) or len(vertex) != len(ends[0]):
            raise ValueError(f"vertices must be tuples of {len(ends[0])} values, not {vertex!r}")
    parts = ([(f"column {name!r}", normalize_dtype(edges[name])) for name in end] for end in ends)
    return [*map(tuples_of, parts), vertices]


def _weights(
    handle: Handle, spec: EdgeListSpec, edges: pd.DataFrame, id_type: IdType, ends: list[pd.Series]
) -> Array:
    column = normalize_dtype(edges[spec.weight]).infer_objects()
    error: Exception | None = None
    is_decimal = pd.api.types.infer_dtype(column) == "decimal"  # Common in data from databases.
    if column.dtype.kind in "biuf" or is_decimal or column.isna().all():
        weights = column.to_numpy("float64", na_value=np.nan)
        for row in np.flatnonzero(~np.isfinite(weights))[:1]:
            source, target = (
                id_type.to_objects(id_type.convert(end.iloc[[row]]))[0] for end in ends
            )
            error = ValueError(
                f"weights must be finite, but edge ({source!r}, {target!r}) has weight "
                f"{'NaN' if np.isnan(weights[row]) else weights[row]} in column {spec.weight!r}"
            )
    else:
        error = TypeError(f"weights must be real numbers, but {spec.weight!r} is {column.dtype}")
    raise_on_all_ranks(handle.world, error)
    return weights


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
