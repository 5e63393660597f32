"""Client-side checks of a graph's inputs, and their conversion to edge and vertex lists."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import scipy.sparse

from ccl_session._common.validation import check_comms, check_synchronous, type_name
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._partition.edge_list import EdgeListSpec
from ccl_session.graph._partition.encoding import keeps_its_type
from ccl_session.graph._partition.ids import IdType
from ccl_session.graph._partition.objects import ObjectTable
from ccl_session.graph._partition.renumber import too_many_vertices


def check_session(comms: Any) -> None:
    check_synchronous(check_comms(comms), "ccl_session.graph")


def check_duplicates(duplicates: Any) -> None:
    if duplicates not in (None, "sum", "count", "min", "max"):
        raise ValueError(
            f"duplicates must be 'sum', 'count', 'min', 'max' or None, not {duplicates!r}"
        )


def edge_columns(edges: Any, spec: EdgeListSpec) -> Any:
    """Select the columns that the graph needs, so that no others are read or moved."""
    if not isinstance(edges, pd.DataFrame | dd.DataFrame):
        raise TypeError(f"edges must be a pandas or Dask DataFrame, not {type_name(edges)}")
    wanted: list[tuple[str, Any]] = [("source", spec.source), ("target", spec.target)]
    if isinstance(spec.source, list) or isinstance(spec.target, list):
        lengths = {len(names) if isinstance(names, list) else 0 for _, names in wanted}
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError(
                "source and target must be equally long lists of columns, or one column each, "
                f"not {spec.source!r} and {spec.target!r}"
            )
        wanted = [(argument, name) for argument, names in wanted for name in names]
    if spec.weight is not None:
        wanted.append(("weight", spec.weight))
    columns = list(edges.columns)
    for argument, name in wanted:
        # True and False would compare equal to the columns 1 and 0.
        if isinstance(name, bool | dd.Series) or not isinstance(name, Hashable):
            raise TypeError(f"{argument} must be a column's name, not {type_name(name)}")
        if columns.count(name) != 1:
            problem = "several columns" if name in columns else "no column"
            raise ValueError(f"edges has {problem} {name!r} for {argument}; it has {columns}")
    names = list(dict.fromkeys(name for _, name in wanted))
    # Selecting all of a Dask frame's columns would still cost a task for each partition.
    return edges if isinstance(edges, dd.DataFrame) and names == columns else edges[names]


def vertex_list(vertices: Any) -> Any:
    """Convert the ``vertices`` argument to a range, or a pandas or Dask Series."""
    if vertices is None:
        return range(0)
    if isinstance(vertices, range) and vertices[NO_VERTEX:]:
        raise too_many_vertices()  # Refuse now, before the workers run out of memory.
    if isinstance(vertices, pd.MultiIndex):
        vertices = vertices.to_flat_index()
    if isinstance(vertices, dd.Index | pd.Index):  # Dask's Index is a Series too.
        return vertices.to_series()
    if isinstance(vertices, range | pd.Series | dd.Series):
        return vertices
    if isinstance(vertices, np.ndarray | da.Array):
        if vertices.ndim != 1:
            raise ValueError(f"vertices must have one dimension, not shape {vertices.shape}")
        if isinstance(vertices, da.Array):
            return dd.from_dask_array(vertices, columns="vertex")
        return pd.Series(vertices)
    not_a_list = str | bytes | pd.DataFrame | dd.DataFrame
    if isinstance(vertices, not_a_list) or not isinstance(vertices, Iterable):
        raise TypeError(f"vertices must be a collection of IDs, not {type_name(vertices)}")
    return _id_series(vertices)


def one_or_more_vertices(vertices: Any, id_type: IdType) -> pd.Series | dd.Series:
    """Convert an ID or a collection of IDs to a Series. A tuple is an ID if the graph's can be."""
    is_collection = isinstance(vertices, Iterable) and not isinstance(vertices, str | bytes)
    if (
        id_type.is_encoded
        and isinstance(vertices, Hashable)
        and not isinstance(vertices, dd.Series)
    ):
        is_collection = is_collection and not id_type.can_encode(vertices)
    if not is_collection and not isinstance(vertices, da.Array | dd.Series):
        return pd.Series([vertices], dtype=object)
    ids = vertex_list(vertices)
    if isinstance(ids, range):
        return _id_series(ids)
    if ids.dtype.kind == "b" and id_type.is_encoded and id_type.table is None:
        # True and False would be taken for the vertices 1 and 0.
        raise TypeError("vertices must be a collection of IDs, not a mask of bools")
    return ids


def _id_series(ids: Iterable[Any]) -> pd.Series:
    """Make a Series of IDs without converting them to floats, which would round large ones."""
    series = pd.Series(list(ids), dtype=object)
    try:
        inferred = series.infer_objects()
    except UnicodeEncodeError:  # Arrow's strings cannot hold a lone surrogate.
        return series
    return series if inferred.dtype.kind in "fcMm" else inferred


def scipy_edges(matrix: Any) -> pd.DataFrame:
    if not scipy.sparse.issparse(matrix):
        raise TypeError(f"matrix must be a SciPy sparse array, not {type_name(matrix)}")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"matrix must be square, not of shape {matrix.shape}")
    # To SciPy, repeated entries are one entry with their sum.
    entries = matrix.tocsr(copy=True)
    entries.sum_duplicates()
    entries = entries.tocoo()
    edges = pd.DataFrame({"src": entries.row, "dst": entries.col}, dtype="int64")
    return edges[entries.data] if matrix.dtype == bool else edges.assign(weight=entries.data)


def networkx_lists(graph: Any, weight: str | None) -> tuple[pd.DataFrame, pd.Series, IdType | None]:
    """Return the edges and the vertices, and the IDs' type if they are encoded."""
    if not hasattr(graph, "adjacency"):
        raise TypeError(f"graph must be a NetworkX graph, not {type_name(graph)}")
    if not isinstance(weight, str | None):
        raise TypeError(f"weight must be an edge attribute's name or None, not {weight!r}")
    nodes, id_type = _id_series(graph), None
    if nodes.hasnans:
        raise ValueError("a node is NaN or NA, which in results would stand for no vertex")
    if not _are_integers_or_strings(nodes):
        others = [node for node in graph if not keeps_its_type(node)]
        id_type = IdType(np.dtype(object), ObjectTable(others) if others else None)
        nodes = id_type.convert(pd.Series(list(graph), dtype=object))
    rows, position = list(graph.edges(data=True)), {node: i for i, node in enumerate(graph)}
    ends = (np.fromiter((position[row[end]] for row in rows), "int64") for end in range(2))
    sources, targets = (nodes.take(end).reset_index(drop=True) for end in ends)
    edges = pd.DataFrame({"src": sources, "dst": targets})
    if weight is not None and any(weight in row[2] for row in rows):
        edges["weight"] = [row[2].get(weight, 1) for row in rows]
    return edges, nodes, id_type


def _are_integers_or_strings(ids: pd.Series) -> bool:
    kind = pd.api.types.infer_dtype(ids, skipna=False)
    if kind == "integer":
        low, high = int(ids.min()), int(ids.max())
        return (low >= -(2**63) and high < 2**63) or (low >= 0 and high < 2**64)
    return kind in ("string", "empty") and not re.search("[\ud800-\udfff]", "".join(ids))
