"""A rank's share of the data, and the checks that all ranks must pass together."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ccl_session import Handle
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.rank_errors import first_error
from ccl_session.ml._rows import Rows


@dataclasses.dataclass(frozen=True)
class Expected:
    """What every part of a matrix has to be."""

    width: int
    dtype: np.dtype[Any]
    name: str = "X"
    finite: bool = True
    may_be_sparse: bool = False
    non_negative: bool = False


@dataclasses.dataclass(frozen=True)
class Share:
    """What a job knows of a matrix on one rank."""

    handle: Handle
    rows: Rows
    positions: Array
    """The rows' global numbers, ascending, on the host."""
    total: int
    """The number of rows on all ranks."""
    weights: Array | None = None

    def weighted_sum(self, values: Array, span: slice = slice(None)) -> Array:
        """The local sum over axis 0 of values that belong to the rows in ``span``."""
        if self.weights is None:
            return values.sum(axis=0, dtype=np.float64)
        return self.weights[span] @ values.astype(np.float64, copy=False)


@contextlib.contextmanager
def agreed(handle: Handle) -> Iterator[None]:
    """Raises on every rank what the local checks inside raise on any, so nothing is rebuilt."""
    problem = None
    try:
        yield
    except (ValueError, TypeError) as error:
        problem = ValueError(str(error))
    if found := first_error(handle.world, problem):
        rank, first = found
        raise ValueError(f"{first} (found on rank {rank})")


def _as_numbers(xp: Any, part: Any, dtype: np.dtype[Any], name: str) -> Array:
    if isinstance(part, pd.DataFrame | pd.Series):
        types = part.dtypes if part.ndim == 2 else [part.dtype]
        if all(isinstance(each, np.dtype) and each.kind in "biufc" for each in types):
            part = part.to_numpy(dtype=np.result_type(*types))
        else:
            part = part.to_numpy(dtype=dtype, na_value=np.nan)
        return part if xp is np else xp.asarray(np.ascontiguousarray(part))
    if part.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"Complex data not supported in {name}")
    if part.dtype.kind not in "biufc":
        part = part.astype(dtype)
    return xp.asarray(to_host(part) if xp is np else part)


def _check_values(rows: Rows, expected: Expected) -> None:
    values = Rows(rows.data.data[:, None], np, rows.dtype) if rows.is_sparse else rows
    # The extremes carry any NaN or infinity, and need no array of flags.
    blocks = (values.data[span] for span in values.spans())
    extremes = [extreme for block in blocks for extreme in (block.min(), block.max())]
    found = to_host(values.xp.stack(extremes)).astype(np.float64) if extremes else np.zeros(1)
    if np.isnan(found).any():
        raise ValueError(f"Input {expected.name} contains NaN")
    if np.isinf(found).any():
        raise ValueError(f"Input {expected.name} contains infinity")
    if expected.non_negative and found.min() < 0:
        raise ValueError(f"Negative values in data passed as {expected.name}")


def checked_rows(xp: Any, part: Any, expected: Expected) -> Rows:
    """Reads an array, frame or sparse matrix. It raises on this rank alone: see ``agreed``."""
    if part.shape[0] == 0 and not scipy.sparse.issparse(part):
        return Rows(xp.empty((0, expected.width), expected.dtype), xp, expected.dtype)
    if part.shape[1:] != (expected.width,):
        raise ValueError(
            f"{expected.name} should have {expected.width} columns in every partition, "
            f"but one has the shape {part.shape}"
        )
    if scipy.sparse.issparse(part):
        # The client can't tell where a Dask array's meta claims dense chunks.
        if not expected.may_be_sparse:
            raise TypeError(f"{expected.name} has sparse partitions, but has to be dense")
        data = scipy.sparse.csr_array(part, dtype=expected.dtype)
        if not data.has_canonical_format:
            data = data.copy()
            data.sum_duplicates()
    else:
        data = _as_numbers(xp, part, expected.dtype, expected.name)
    rows = Rows(data, xp, expected.dtype)
    if expected.finite:
        _check_values(rows, expected)
    return rows


def checked_columns(xp: Any, part: Any, expected: Expected) -> Rows:
    """Like ``checked_rows``, but takes a vector as one column."""
    if part.ndim == 1:
        part = part.to_frame() if isinstance(part, pd.Series) else part[:, None]
    return checked_rows(xp, part, expected)


def with_weights(share: Share, part: Any) -> Share:
    """Adds the rank's sample weights, if there are any. All ranks call it together."""
    if part is None:
        return share
    expected = Expected(1, np.dtype(np.float64), "sample_weight", non_negative=True)
    with agreed(share.handle):
        weights = checked_columns(share.rows.xp, part, expected).block(slice(None))[:, 0]
    if share.handle.world.allreduce(float(weights.sum())) == 0:
        raise ValueError("sample_weight is zero for all rows: at least one must be non-zero")
    return dataclasses.replace(share, weights=weights)
