"""Client-side checks of a graph's inputs, and their conversion to edge and vertex lists."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import scipy.sparse

from ccl_session._common.validation import check_comms, check_synchronous, type_name
from ccl_session.graph._kernels.arrays import NO_VERTEX
from ccl_session.graph._partition.build import EdgeListSpec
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
    wanted = {"source": spec.source, "target": spec.target}
    if spec.weight is not None:
        wanted["weight"] = spec.weight
    columns = list(edges.columns)
    for argument, name in wanted.items():
        # True and False would compare equal to the columns 1 and 0.
        if isinstance(name, bool | dd.Series) or not isinstance(name, Hashable):
            raise TypeError(f"{argument} must be a column's name, not {type_name(name)}")
        if columns.count(name) != 1:
            problem = "several columns" if name in columns else "no column"
            raise ValueError(f"edges has {problem} {name!r} for {argument}; it has {columns}")
    return edges[list(dict.fromkeys(wanted.values()))]


def vertex_list(vertices: Any) -> Any:
    """Convert the ``vertices`` argument to a range, or a pandas or Dask Series."""
    if vertices is None:
        return range(0)
    if isinstance(vertices, range) and vertices[NO_VERTEX:]:
        raise too_many_vertices()  # Refuse now, before the workers run out of memory.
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


def _id_series(ids: Iterable[Any]) -> pd.Series:
    """Make a Series of IDs without converting them to floats, which would round large ones."""
    series = pd.Series(list(ids), dtype=object)
    inferred = series.infer_objects()
    return series if inferred.dtype.kind == "f" else inferred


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


def networkx_edges(graph: Any, weight: str | None) -> pd.DataFrame:
    if not hasattr(graph, "is_multigraph"):
        raise TypeError(f"graph must be a NetworkX graph, not {type_name(graph)}")
    if not isinstance(weight, str | None):
        raise TypeError(f"weight must be an edge attribute's name or None, not {weight!r}")
    rows = list(graph.edges(data=True))
    edges = pd.DataFrame(
        {"src": _id_series(row[0] for row in rows), "dst": _id_series(row[1] for row in rows)}
    )
    if weight is not None and any(weight in row[2] for row in rows):
        edges["weight"] = [row[2].get(weight, 1) for row in rows]
    return edges
