"""Checks a rank's rows of an edge list, and converts them to arrays where the graph is built."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccl_session import Communicator, Handle
from ccl_session._common.arrays import Array
from ccl_session._common.rank_errors import raise_on_all_ranks
from ccl_session.graph._partition.checksum import checksum
from ccl_session.graph._partition.ids import (
    Column,
    Ids,
    IdType,
    common_id_type,
    normalize_dtype,
    tuples_of,
)
from ccl_session.graph._partition.renumber import Codes, encode
from ccl_session.graph._partition.repeats import drop_mirror_images

# With no more rows than this on a rank, the host builds a GPU's graph in less time than CuPy takes
# to compile one operation.
MAX_HOST_ROWS = 2**21
# An upload starts with a copy to pinned memory, and one thread copies too slowly for the bus.
_UPLOAD_THREADS = 4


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


def array_module_for(handle: Handle, rows: int) -> Any:
    """Choose where all ranks build a graph, given the number of this rank's rows."""
    return np if handle.world.allreduce(rows, "max") <= MAX_HOST_ROWS else handle.xp


def read_edge_list(
    handle: Handle,
    spec: EdgeListSpec,
    edges: Sequence[pd.DataFrame],
    vertices: pd.Series | range,
    id_type: IdType | None,
    can_be_rebuilt: bool,
) -> EdgeList:
    """``edges`` has one or more pieces, of one type. Without an ``id_type``, one is chosen."""
    world = handle.world
    if isinstance(vertices, range):
        vertices = _materialize(vertices[handle.rank :: handle.size])
    id_type, columns = _id_columns(world, spec, edges, vertices, id_type)
    may_be_mirrored = spec.is_matrix and not spec.directed and spec.duplicates in ("sum", "count")
    is_read = spec.weight is not None and (spec.duplicates != "count" or may_be_mirrored)

    xp = array_module_for(handle, sum(map(len, edges)) + len(vertices))
    weights = _weights(world, spec, edges, id_type, columns[:2], xp) if is_read else None
    id_arrays = [_id_array(id_type, column, xp) for column in columns]
    codes = encode(id_arrays)
    total = checksum(world, id_arrays, codes, weights) if can_be_rebuilt else None
    if may_be_mirrored:
        codes, weights = drop_mirror_images(world, codes, weights)
    return EdgeList(id_type, codes, weights, total, xp)


def _materialize(vertices: range) -> pd.Series:
    if max(abs(vertices.start), abs(vertices.stop)) < 2**62:
        return pd.Series(pd.RangeIndex(vertices))
    return pd.Series(list(vertices), dtype=object)


def _column(edges: Sequence[pd.DataFrame], name: Hashable, kinds: str = "") -> Column:
    """Select a column. It stays in pieces if its type is NumPy's, and of one of these kinds."""
    pieces = [normalize_dtype(piece[name]) for piece in edges]
    dtype = pieces[0].dtype
    if len(pieces) == 1 or (isinstance(dtype, np.dtype) and dtype.kind in kinds):
        return pieces
    return [pd.concat(pieces, ignore_index=True)]


def _concatenate(arrays: Sequence[Array], dtype: Any, xp: Any) -> Array:
    """Join host arrays in ``xp``'s memory. A join on the host takes longer than a GPU's build."""
    if len(arrays) == 1:
        return xp.asarray(arrays[0]).astype(dtype, copy=False)
    if xp is np:
        return np.concatenate(arrays, dtype=dtype, casting="unsafe")
    whole = xp.empty(sum(map(len, arrays)), dtype)
    device, stream = xp.cuda.Device().id, xp.cuda.get_current_stream()

    def upload(array: Array, end: int) -> None:
        with xp.cuda.Device(device), stream:
            whole[end - len(array) : end] = xp.asarray(array)

    with ThreadPoolExecutor(_UPLOAD_THREADS, "ccl-session-upload") as threads:
        list(threads.map(upload, arrays, accumulate(map(len, arrays))))
    return whole


def _id_array(id_type: IdType, column: Column, xp: Any) -> Ids:
    if len(column) == 1:
        return id_type.to_array(column[0], xp)
    return _concatenate([piece.to_numpy() for piece in column], id_type.integer_dtype, xp)


def _id_columns(
    world: Communicator,
    spec: EdgeListSpec,
    edges: Sequence[pd.DataFrame],
    vertices: pd.Series,
    id_type: IdType | None,
) -> tuple[IdType, list[Column]]:
    """Return the IDs' type, and the sources, targets and further vertices, encoded if need be."""
    ends: tuple[Any, Any] = spec.source, spec.target
    vertices = normalize_dtype(vertices)
    if isinstance(spec.source, list):
        id_type, columns = IdType(np.dtype(object)), []
    else:
        columns = [*(_column(edges, end, "iu") for end in ends), [vertices]]
        names = f"column {spec.source!r}", f"column {spec.target!r}", "vertices"
        id_type = id_type or common_id_type(world, dict(zip(names, columns, strict=True)))
    if id_type.is_encoded:
        error: Exception | None = None
        try:
            columns = columns or _tuple_columns(edges, ends, vertices)
            columns = [[id_type.convert(ids)] for (ids,) in columns]
        except TypeError as found:
            error = TypeError(f"a vertex ID cannot be used: {found}")
        except ValueError as found:
            error = found
        raise_on_all_ranks(world, error)
    return id_type, columns


def _tuple_columns(edges: Sequence[pd.DataFrame], ends: Any, vertices: pd.Series) -> list[Column]:
    for vertex in vertices:
        if not isinstance(vertex, tuple) or len(vertex) != len(ends[0]):
            raise ValueError(f"vertices must be tuples of {len(ends[0])} values, not {vertex!r}")
    parts = ([(f"column {name!r}", _column(edges, name)[0]) for name in end] for end in ends)
    return [*([tuples_of(part)] for part in parts), [vertices]]


def _has_only_numbers(column: pd.Series) -> bool:
    """Decimals are common in data from databases, and partitions of unlike types give objects."""
    return all(isinstance(value, Real | Decimal | np.bool_) for value in column.dropna())


def _weights(
    world: Communicator,
    spec: EdgeListSpec,
    edges: Sequence[pd.DataFrame],
    id_type: IdType,
    ends: list[Column],
    xp: Any,
) -> Array:
    column = [piece.infer_objects() for piece in _column(edges, spec.weight, "biuf")]
    first = column[0]
    error: Exception | None = None
    if first.dtype.kind in "biuf" or _has_only_numbers(first):
        arrays = [piece.to_numpy("float64", na_value=np.nan) for piece in column]
        weights = _concatenate(arrays, "float64", xp)
        if not (is_finite := xp.isfinite(weights)).all():
            row = int(is_finite.argmin())
            source, target = (
                id_type.to_objects(id_type.convert(pd.concat(end).iloc[[row]]))[0] for end in ends
            )
            weight = float(weights[row])
            error = ValueError(
                f"weights must be finite, but edge ({source!r}, {target!r}) has weight "
                f"{'NaN' if np.isnan(weight) else weight} in column {spec.weight!r}"
            )
    else:
        error = TypeError(f"weights must be real numbers, but {spec.weight!r} is {first.dtype}")
    raise_on_all_ranks(world, error)
    return weights
