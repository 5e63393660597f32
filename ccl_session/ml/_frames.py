"""Conversion of pandas frames to matrices, whatever the types of their columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from dask.dataframe.utils import UNKNOWN_CATEGORIES

from ccl_session._common.arrays import Array


def numeric_type(kind: Any) -> np.dtype[Any] | None:
    """Return the NumPy type of a column's values, or None if they are not numbers."""
    if isinstance(kind, pd.CategoricalDtype):
        # Until Dask has seen the data, it lists a placeholder. The ranks then check the values.
        is_unknown = UNKNOWN_CATEGORIES in kind.categories
        return np.dtype(np.float64) if is_unknown else numeric_type(kind.categories.dtype)
    if isinstance(kind, pd.SparseDtype):
        return numeric_type(kind.subtype)
    plain = getattr(kind, "numpy_dtype", kind)
    if isinstance(plain, np.dtype) and plain.kind in "biufc":
        return plain
    return np.dtype(np.float64) if pd.api.types.is_numeric_dtype(kind) else None


def in_order(frame: pd.DataFrame, columns: Sequence[Any], name: str) -> pd.DataFrame:
    """Return a partition with its columns in the order that its collection declares."""
    expected = pd.Index(columns)
    if frame.columns.equals(expected):
        return frame
    if not frame.columns.is_unique or set(frame.columns) != set(columns):
        raise ValueError(
            f"{name} should have the columns {list(columns)} in every partition, "
            f"but one has {list(frame.columns)}"
        )
    return frame.iloc[:, frame.columns.get_indexer(expected)]


def has_only_sparse_columns(frame: pd.DataFrame) -> bool:
    return all(
        isinstance(kind, pd.SparseDtype) and pd.notna(kind.fill_value) and kind.fill_value == 0
        for kind in frame.dtypes
    )


def to_matrix(frame: pd.DataFrame, dtype: np.dtype[Any], name: str, *, sparse: bool) -> Array:
    """Return the values on the host, with NaN for missing ones. ``sparse`` allows a CSR matrix."""
    types = list(frame.dtypes)
    if all(isinstance(kind, np.dtype) and kind.kind in "biufc" for kind in types):
        return frame.to_numpy(dtype=np.result_type(*types))
    if sparse and has_only_sparse_columns(frame):
        return scipy.sparse.csr_array(frame.sparse.to_coo(), dtype=dtype)
    matrix = np.empty(frame.shape, dtype, order="F")
    for number, (label, column) in enumerate(frame.items()):
        try:
            if isinstance(column.dtype, pd.SparseDtype):
                column = column.sparse.to_dense()
            elif isinstance(column.dtype, pd.CategoricalDtype):
                column = pd.Series(np.asarray(column))
            matrix[:, number] = column.to_numpy(dtype=dtype, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{name} must hold numbers, but in column {label!r}: {error}"
            ) from None
    return matrix
