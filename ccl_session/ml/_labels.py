"""Encoding of class labels of any type as integers, consistently across ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import DataConversionWarning

from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session._warnings import warn
from ccl_session.ml._input import read_target
from ccl_session.ml._local import LocalMatrix, errors_on_all_ranks

# The host encodes so many labels in a few milliseconds, and has no kernels to compile first.
_MOST_HOST_LABELS = 2**18


class ClassColumns(pd.DataFrame):  # type: ignore[misc]
    """A frame that also takes ``[:, 1]``, which is how scikit-learn's scorers pick a class."""

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, tuple) and any(isinstance(each, slice) for each in key)
        return self.to_numpy()[key] if by_position else super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return pd.DataFrame, (pd.DataFrame(self),)


def read_labels(y: Any, owner: str) -> Any:
    y, row_shape = read_target(y, owner)
    if row_shape == (1,):
        message = "A column-vector y was passed when a 1d array was expected"
        warn(message, DataConversionWarning)
    elif row_shape:
        raise ValueError(f"y should be a 1d array, but has {row_shape[0]} columns")
    return y


def factorized(part: Any) -> tuple[Array, Array]:
    """Return each row's index into this rank's distinct labels, and on the host those labels."""
    labels = np.asarray(part) if isinstance(part, pd.Series | pd.DataFrame) else part
    if labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"y should be a 1d array, but a partition has the shape {labels.shape}")
    labels = (to_host(labels) if len(labels) <= _MOST_HOST_LABELS else labels).ravel()
    xp = get_array_module(labels)
    if xp is np:
        codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    else:
        distinct = xp.unique(labels)
        codes, distinct = xp.searchsorted(distinct, labels), to_host(distinct)
    if pd.isna(distinct).any():
        raise ValueError("Input y contains NaN or another missing value")
    distinct = np.asarray(distinct).astype(labels.dtype)

    values = distinct
    if labels.dtype == object:
        kind = pd.api.types.infer_dtype(distinct)
        if kind in ("floating", "mixed-integer-float"):
            values = distinct.astype(np.float64)
    if values.dtype.kind == "c":
        raise ValueError("Complex data not supported in y")
    if values.dtype.kind == "f" and np.isinf(values).any():
        raise ValueError("Input y contains infinity")
    if values.dtype.kind == "f" and (values != np.floor(values)).any():
        raise ValueError("Unknown label type: continuous. y must hold classes")
    return codes, distinct


def encode_labels(local: LocalMatrix, part: Any) -> tuple[Array, Array]:
    """Return the sorted classes of all ranks, and each local row's index into them."""
    with errors_on_all_ranks(local.handle):
        codes, distinct = factorized(part)
    return sort_classes(codes, distinct, local.handle.world.allgather_object(distinct))


def sort_classes(codes: Array, distinct: Array, all_distinct: list[Array]) -> tuple[Array, Array]:
    """Return the sorted union of ``all_distinct``, and the indices of ``distinct[codes]`` in it."""
    found = [each for each in all_distinct if len(each)]
    try:
        classes = np.unique(np.concatenate(found))
    except TypeError as error:
        raise ValueError(
            f"Unknown label type: y mixes types that can't be sorted: {error}"
        ) from None
    places = np.searchsorted(classes, distinct.astype(classes.dtype))
    return classes, get_array_module(codes).asarray(places)[codes]
