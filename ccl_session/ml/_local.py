"""A rank's part of a matrix, and the checks of its values that all ranks must pass together."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ccl_session import Handle
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.rank_errors import first_error
from ccl_session.ml._frames import has_only_sparse_columns, in_order, to_matrix
from ccl_session.ml._rows import Rows, column_sums


@dataclasses.dataclass(frozen=True)
class MatrixSpec:
    """The requirements that every partition of a matrix must meet."""

    width: int
    dtype: np.dtype[Any]
    name: str = "X"
    finite: bool = True
    may_be_sparse: bool = False
    non_negative: bool = False
    columns: tuple[Any, ...] | None = None
    """The labels of a frame's columns."""


@dataclasses.dataclass(frozen=True)
class LocalMatrix:
    """One rank's rows of a ``DistributedMatrix``. It is the first argument of a job function."""

    handle: Handle
    rows: Rows
    positions: Array
    """The rows' global numbers, ascending, on the host. Only ``run_with_rows`` gives them."""
    total: int
    """The number of rows on all ranks."""
    weights: Array | None = None

    def weighted_sum(self, values: Array) -> Array:
        """Return the local weighted sum over axis 0 of values for the rows."""
        return column_sums(self.rows.xp, values, self.weights)


@contextlib.contextmanager
def errors_on_all_ranks(handle: Handle) -> Iterator[None]:
    """If the checks inside fail on any rank, raise a ``ValueError`` on every rank.

    The session then needs no rebuild. The body must not communicate.
    """
    problem = None
    try:
        yield
    except (ValueError, TypeError) as error:
        problem = ValueError(str(error))
    if found := first_error(handle.world, problem):
        rank, first = found
        raise ValueError(f"{first} (found on rank {rank})")


def _as_numbers(xp: Any, part: Any, dtype: np.dtype[Any], name: str) -> Array:
    if part.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"Complex data not supported in {name}")
    if part.dtype.kind not in "biufc":
        part = part.astype(dtype)
    return xp.asarray(to_host(part) if xp is np else part)


def check_values(rows: Rows, spec: MatrixSpec) -> None:
    """Raise for values that ``spec`` forbids, and name the first column of a frame that has one."""
    values = Rows(rows.data.data[:, None], np, rows.dtype) if rows.is_sparse else rows
    # One pass settles the usual case.
    with np.errstate(over="ignore", invalid="ignore"):
        if not spec.non_negative and np.isfinite(to_host(values.data.sum())):
            return
    # Any NaN or infinity shows in the minimum or maximum, which need no temporary array.
    blocks = (values.data[batch] for batch in values.batches())
    extremes = [extreme for block in blocks for extreme in (block.min(), block.max())]
    found = to_host(values.xp.stack(extremes)).astype(np.float64) if extremes else np.zeros(1)
    faults: list[tuple[Callable[[Array], Array], str]] = [
        (np.isnan, f"Input {spec.name} contains NaN"),
        (np.isinf, f"Input {spec.name} contains infinity"),
    ]
    if spec.non_negative:
        faults.append((lambda x: x < 0, f"Negative values in data passed as {spec.name}"))
    for is_bad, message in faults:
        if is_bad(found).any():
            if spec.columns is not None:
                message += f" in column {spec.columns[_first_column(rows, is_bad)]!r}"
            raise ValueError(message)


def _first_column(rows: Rows, is_bad: Callable[[Array], Array]) -> int:
    if rows.is_sparse:
        return int(rows.data.indices[is_bad(rows.data.data)].min())
    bad = [is_bad(to_host(rows.data[batch])).any(axis=0) for batch in rows.batches()]
    return int(np.any(bad, axis=0).argmax())


def checked_rows(xp: Any, part: Any, spec: MatrixSpec) -> Rows:
    """Check an array, frame or sparse matrix. In a job, call it in ``errors_on_all_ranks``."""
    if part.shape[0] == 0 and not scipy.sparse.issparse(part):
        if isinstance(part, pd.DataFrame) and spec.may_be_sparse and has_only_sparse_columns(part):
            return Rows(scipy.sparse.csr_array((0, spec.width), dtype=spec.dtype), xp, spec.dtype)
        return Rows(xp.empty((0, spec.width), spec.dtype), xp, spec.dtype)
    if part.shape[1:] != (spec.width,):
        raise ValueError(
            f"{spec.name} should have {spec.width} columns in every partition, "
            f"but one has the shape {part.shape}"
        )
    if isinstance(part, pd.DataFrame):
        if spec.columns is not None:
            part = in_order(part, spec.columns, spec.name)
        spec = dataclasses.replace(spec, columns=tuple(part.columns))
        part = to_matrix(part, spec.dtype, spec.name, sparse=spec.may_be_sparse)
        if xp is not np and not scipy.sparse.issparse(part):
            part = np.ascontiguousarray(part)
    if scipy.sparse.issparse(part):
        # The client misses this if a Dask array's meta wrongly claims dense chunks.
        if not spec.may_be_sparse:
            raise TypeError(f"{spec.name} has sparse partitions, but has to be dense")
        data = scipy.sparse.csr_array(part, dtype=spec.dtype)
        if not data.has_canonical_format:
            data = data.copy()
            data.sum_duplicates()
    else:
        data = _as_numbers(xp, part, spec.dtype, spec.name)
    rows = Rows(data, xp, spec.dtype)
    if spec.finite:
        check_values(rows, spec)
    return rows


def checked_columns(xp: Any, part: Any, spec: MatrixSpec) -> Rows:
    """Like ``checked_rows``, but accept a vector as one column."""
    if isinstance(part, pd.Series):
        part = to_matrix(part.to_frame(), spec.dtype, spec.name, sparse=False)
    elif part.ndim == 1:
        part = part[:, None]
    return checked_rows(xp, part, spec)


def with_weights(local: LocalMatrix, part: Any) -> LocalMatrix:
    """Attach this rank's sample weights, if there are any. All ranks must call it together."""
    if part is None:
        return local
    spec = MatrixSpec(1, np.dtype(np.float64), "sample_weight", non_negative=True)
    with errors_on_all_ranks(local.handle):
        weights = checked_columns(local.rows.xp, part, spec).block(slice(None))[:, 0]
    weights = local.rows.xp.ascontiguousarray(weights)
    if local.handle.world.allreduce(float(weights.sum())) == 0:
        raise ValueError("sample_weight is zero for all rows: at least one must be non-zero")
    return dataclasses.replace(local, weights=weights)
