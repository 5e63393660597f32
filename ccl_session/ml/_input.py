"""The kinds of data that callers pass, checked as far as the client can."""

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
from ccl_session.ml._share import Expected

Columns = Sequence[Any] | str | None
"""A result's column names in a frame, or a prefix to number them with."""


def is_distributed(data: Any) -> bool:
    return isinstance(data, Shards) or dask.is_dask_collection(data)


def is_sparse(data: Any) -> bool:
    if isinstance(data, Shards | da.Array):
        data = data.meta if isinstance(data, Shards) else data._meta
    return bool(scipy.sparse.issparse(data))


def meta_of(data: Any) -> Any:
    """An empty host array or frame with the type and columns of distributed data."""
    if isinstance(data, Shards):
        return data.meta
    if not hasattr(data, "_meta"):
        raise TypeError(f"Dask data must be an array or a frame, not a {type(data).__name__}")
    if not isinstance(data, da.Array):
        return data._meta
    if np.isnan(data.shape[1:]).any():
        data = data.copy().compute_chunk_sizes()
    return np.empty((0, *data.shape[1:]) if data.ndim else (), data.dtype)


def as_kind(values: Array, index: pd.Index | None, columns: Columns) -> Any:
    """Host values as they are, or as pandas data when their input had an ``index``."""
    if index is None:
        return values
    if values.ndim == 1:
        return pd.Series(values, index=index)
    if isinstance(columns, str):
        columns = [f"{columns}{number}" for number in range(values.shape[1])]
    return pd.DataFrame(values, index=index, columns=columns)


@dataclasses.dataclass(frozen=True)
class Input:
    """A matrix argument."""

    data: Any
    """A NumPy array, a CSR matrix, a Dask collection or Shards."""
    header: Any
    """Host data that shows the columns."""
    expected: Expected
    index: pd.Index | None = None
    """The index of a pandas frame."""

    @property
    def is_distributed(self) -> bool:
        return is_distributed(self.data)


def column_types(meta: Any, name: str) -> list[np.dtype[Any]]:
    """The NumPy types of the columns, which have to hold numbers."""
    if isinstance(meta, pd.DataFrame):
        numeric = pd.api.types.is_numeric_dtype
        if others := {
            column: str(kind) for column, kind in meta.dtypes.items() if not numeric(kind)
        }:
            raise ValueError(f"{name} must hold numbers, but has the columns {others}")
        return [np.dtype(getattr(kind, "numpy_dtype", kind)) for kind in meta.dtypes]
    if meta.dtype.kind not in "biufcO":
        raise ValueError(f"{name} must hold numbers, but has the type {meta.dtype}")
    return [meta.dtype]


def read_input(X: Any, owner: str, *, sparse: bool = False, non_negative: bool = False) -> Input:
    """Values of distributed data are left for the ranks to check."""
    if not is_distributed(X):
        # "numeric" would leave a list that holds None as objects, and unchecked.
        has_type = isinstance(X, np.ndarray | pd.DataFrame) or scipy.sparse.issparse(X)
        data = check_array(
            X,
            accept_sparse="csr" if sparse else False,
            dtype="numeric" if has_type else [np.float64, np.float32],
            ensure_non_negative=non_negative,
            estimator=owner,
            input_name="X",
        )
        expected = _expected(data.shape[1], [data.dtype], sparse, non_negative)
        index = X.index if isinstance(X, pd.DataFrame) else None
        return Input(data, X if hasattr(X, "columns") else data, expected, index)

    meta = meta_of(X)
    if meta.ndim != 2 or meta.shape[1] == 0:
        raise ValueError(f"X must be 2D with columns, but its rows have the shape {meta.shape[1:]}")
    types = column_types(meta, "X")
    if any(kind.kind == "c" for kind in types):
        raise ValueError("Complex data not supported in X")
    if is_sparse(X) and not sparse:
        raise TypeError(f"X is sparse, but {owner} needs dense data")
    return Input(X, meta, _expected(meta.shape[1], types, sparse, non_negative))


def _expected(width: int, types: list[np.dtype[Any]], sparse: bool, non_negative: bool) -> Expected:
    dtype = np.dtype(np.float32 if np.result_type(*types) == np.float32 else np.float64)
    return Expected(width, dtype, may_be_sparse=sparse, non_negative=non_negative)


def read_companion(values: Any, name: str) -> tuple[Any, tuple[int, ...]]:
    """Data with a row for each row of X, such as y, and the shape of such a row."""
    if is_sparse(values):
        raise TypeError(f"{name} is sparse, but has to be dense")
    if is_distributed(values):
        meta = meta_of(values)
        return values.to_series() if isinstance(meta, pd.Index) else values, tuple(meta.shape[1:])
    values = np.asarray(values)
    if values.ndim == 0:
        raise ValueError(f"{name} must have one entry for each row of X, got {values.item()!r}")
    return values, values.shape[1:]


def computed(values: Any) -> Any:
    """``values`` in this process."""
    values = values.to_dask() if isinstance(values, Shards) else values
    return values.compute() if dask.is_dask_collection(values) else values


def read_target(y: Any, owner: str) -> tuple[Any, tuple[int, ...]]:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None")
    y, row_shape = read_companion(y, "y")
    if len(row_shape) > 1 or 0 in row_shape:
        raise ValueError(f"y must be a vector or have columns, but its rows have shape {row_shape}")
    return y, row_shape
