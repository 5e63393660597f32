"""Encoding of class labels of any type as integers, consistently across ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._local import LocalMatrix, errors_on_all_ranks


def _factorized(part: Any) -> tuple[Array, Array]:
    """Return each row's index into this rank's distinct labels, and those labels."""
    labels = np.asarray(part) if isinstance(part, pd.Series | pd.DataFrame) else to_host(part)
    if labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"y should be a 1d array, but a partition has the shape {labels.shape}")
    codes, distinct = pd.factorize(labels.ravel())
    if (codes < 0).any():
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
    """Return the sorted classes of all ranks, and each local row's index into them, on the host."""
    with errors_on_all_ranks(local.handle):
        codes, distinct = _factorized(part)
    found = [each for each in local.handle.world.allgather_object(distinct) if len(each)]
    try:
        classes = np.unique(np.concatenate(found))
    except TypeError as error:
        raise ValueError(
            f"Unknown label type: y mixes types that can't be sorted: {error}"
        ) from None
    return classes, np.searchsorted(classes, distinct.astype(classes.dtype))[codes]
