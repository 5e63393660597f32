"""Client-side checks of the data that users pass: host arrays, Dask collections and Shards."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils import check_array

from ccl_session import Shards
from ccl_session._common.arrays import Array
from ccl_session.ml._frames import numeric_type, to_matrix
from ccl_session.ml._local import MatrixSpec, check_values
from ccl_session.ml._rows import Rows

Columns = Sequence[Any] | str | None
"""A result's column names in a frame, or a prefix to number them with."""


def is_distributed(data: Any) -> bool:
    return isinstance(data, Shards) or dask.is_dask_collection(data)


def is_sparse(data: Any) -> bool:
    if isinstance(data, Shards | da.Array):
        data = data.meta if isinstance(data, Shards) else data._meta
    return bool(scipy.sparse.issparse(data))


def meta_of(data: Any) -> Any:
    """Return an empty host array or frame with the type and columns of distributed data."""
    if isinstance(data, Shards):
        return data.meta
    if not hasattr(data, "_meta"):
        raise TypeError(f"Dask data must be an array or a frame, not a {type(data).__name__}")
    if not isinstance(data, da.Array):
        return data._meta
    if np.isnan(data.shape[1:]).any():
        data = data.copy().compute_chunk_sizes()
    return np.empty((0, *data.shape[1:]) if data.ndim else (), data.dtype)


def wrap_output(values: Array, index: pd.Index | None, columns: Columns) -> Any:
    """Return host values as pandas data if their input had an ``index``, and else unchanged."""
    if index is None:
        return values
    if scipy.sparse.issparse(values):
        # The columns are those of a sparse frame, and keep its fill value of zero.
        by_column = scipy.sparse.csc_matrix(values)
        arrays = {
            number: pd.arrays.SparseArray(by_column[:, number].toarray()[:, 0], fill_value=0)
            for number in range(values.shape[1])
        }
        frame = pd.DataFrame(arrays).set_axis(index)
        return frame if columns is None else frame.set_axis(columns, axis=1)
    if values.ndim == 1:
        return pd.Series(values, index=index)
    if isinstance(columns, str):
        columns = [f"{columns}{number}" for number in range(values.shape[1])]
    return pd.DataFrame(values, index=index, columns=columns)


@dataclasses.dataclass(frozen=True)
class MatrixInput:
    """A matrix argument that has passed the client's checks."""

    data: Any
    """A NumPy array, a CSR matrix, a Dask collection or Shards."""
    meta: Any
    """A host array or frame with the same columns: the data itself, or Dask's meta."""
    spec: MatrixSpec
    index: pd.Index | None = None
    """The index of a pandas frame."""

    @property
    def is_distributed(self) -> bool:
        return is_distributed(self.data)


def column_types(meta: Any, name: str) -> list[np.dtype[Any]]:
    """Return the NumPy types of the columns, and raise if one is not numeric."""
    if isinstance(meta, pd.DataFrame):
        types = list(map(numeric_type, meta.dtypes))
        pairs = zip(meta.dtypes.items(), types, strict=True)
        if others := {column: str(kind) for (column, kind), plain in pairs if plain is None}:
            raise ValueError(f"{name} must hold numbers, but has the columns {others}")
        return [kind for kind in types if kind is not None]
    if meta.dtype.kind not in "biufcO":
        raise ValueError(f"{name} must hold numbers, but has the type {meta.dtype}")
    return [meta.dtype]


def read_input(
    X: Any, owner: str, *, sparse: bool = False, non_negative: bool = False
) -> MatrixInput:
    """Check X. The values of distributed data are checked later, on the ranks."""
    if not is_distributed(X):
        return _read_host_input(X, owner, sparse, non_negative)

    meta = meta_of(X)
    if meta.ndim != 2:
        raise ValueError(f"X must be 2D with columns, but its rows have the shape {meta.shape[1:]}")
    if meta.shape[1] == 0:
        length = X.shape[0] if isinstance(X, Shards) else "n"
        raise ValueError(
            f"X has 0 feature(s) (shape=({length}, 0)) while a minimum of 1 is required."
        )
    types = column_types(meta, "X")
    if any(kind.kind == "c" for kind in types):
        raise ValueError("Complex data not supported in X")
    if is_sparse(X) and not sparse:
        raise TypeError(f"X is sparse, but {owner} needs dense data")
    return MatrixInput(X, meta, _matrix_spec(meta, types, sparse, non_negative))


def _read_host_input(X: Any, owner: str, sparse: bool, non_negative: bool) -> MatrixInput:
    is_frame, data = isinstance(X, pd.DataFrame), X
    if is_frame and X.size and all(numeric_type(kind) is not None for kind in X.dtypes):
        data = to_matrix(X, _result_type(column_types(X, "X")), "X", sparse=sparse)
    # "numeric" would leave a list that holds None as objects, and unchecked.
    has_type = isinstance(data, np.ndarray) or scipy.sparse.issparse(data)
    data = check_array(
        data,
        accept_sparse="csr" if sparse else False,
        dtype="numeric" if has_type else [np.float64, np.float32],
        ensure_all_finite=not is_frame,
        ensure_non_negative=non_negative and not is_frame,
        estimator=owner,
        input_name="X",
    )
    spec = _matrix_spec(X if is_frame else data, [data.dtype], sparse, non_negative)
    if is_frame:
        check_values(Rows(data, np, spec.dtype), spec)  # Unlike check_array, it names the column.
    return MatrixInput(
        data, X if hasattr(X, "columns") else data, spec, X.index if is_frame else None
    )


def _result_type(types: list[np.dtype[Any]]) -> np.dtype[Any]:
    return np.dtype(np.float32 if np.result_type(*types) == np.float32 else np.float64)


def _matrix_spec(
    meta: Any, types: list[np.dtype[Any]], sparse: bool, non_negative: bool
) -> MatrixSpec:
    return MatrixSpec(
        meta.shape[1],
        _result_type(types),
        may_be_sparse=sparse,
        non_negative=non_negative,
        columns=tuple(meta.columns) if isinstance(meta, pd.DataFrame) else None,
    )


def read_aligned(values: Any, name: str) -> tuple[Any, tuple[int, ...]]:
    """Check data that has a row for each row of X, such as y. Return it and a row's shape."""
    if is_sparse(values):
        raise TypeError(f"{name} is sparse, but has to be dense")
    if is_distributed(values):
        meta = meta_of(values)
        return values.to_series() if isinstance(meta, pd.Index) else values, tuple(meta.shape[1:])
    if isinstance(values, pd.DataFrame):
        return values, values.shape[1:]  # An error can then name the column.
    values = np.asarray(values)
    if values.ndim == 0:
        raise ValueError(f"{name} must have one entry for each row of X, got {values.item()!r}")
    return values, values.shape[1:]


def materialize(values: Any) -> Any:
    """Return ``values`` in this process's memory, computing them if they are distributed."""
    values = values.to_dask() if isinstance(values, Shards) else values
    return values.compute() if dask.is_dask_collection(values) else values


def read_target(y: Any, owner: str) -> tuple[Any, tuple[int, ...]]:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None")
    y, row_shape = read_aligned(y, "y")
    if len(row_shape) > 1 or 0 in row_shape:
        raise ValueError(f"y must be a vector or have columns, but its rows have shape {row_shape}")
    return y, row_shape
