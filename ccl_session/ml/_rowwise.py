"""Application of a fitted model to rows: on the ranks, as Dask tasks or on the client."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse

from ccl_session import Comms, SessionClosedError, Shards
from ccl_session._common.arrays import Array
from ccl_session.ml._distributed import DistributedMatrix
from ccl_session.ml._input import Columns, MatrixInput, is_sparse, wrap_output
from ccl_session.ml._local import LocalMatrix, MatrixSpec, checked_rows
from ccl_session.ml._rows import Rows

RowFunction = Callable[[Rows], Array]


def distribute_if_live(
    comms: Comms | None, checked: MatrixInput, name: str
) -> DistributedMatrix | None:
    """Return the input on the ranks, or None for host data or if there is no live session.

    Shards always use their own session, because no other can read them.
    """
    if isinstance(checked.data, Shards):
        return DistributedMatrix(checked.data.comms, checked, name)
    try:
        return (
            DistributedMatrix(comms, checked, name)
            if comms is not None and checked.is_distributed
            else None
        )
    except SessionClosedError:
        return None


def apply(
    comms: Comms | None, checked: MatrixInput, name: str, fn: RowFunction, columns: Columns
) -> Any:
    """Apply ``fn`` to the rows, and return the result in the input's kind of container."""
    matrix = distribute_if_live(comms, checked, name)
    if matrix is None:
        return apply_without_session(checked, fn, columns)
    return matrix.map_rows(_job, fn, columns=columns)


def _job(local: LocalMatrix, fn: RowFunction) -> Array:
    return fn(local.rows)


def apply_without_session(checked: MatrixInput, fn: RowFunction, columns: Columns) -> Any:
    """Apply ``fn`` at once to host data, or lazily to a Dask collection."""
    data, spec = checked.data, checked.spec
    if not checked.is_distributed:
        values = fn(checked_rows(np, data, spec))
        return wrap_output(values, checked.index, columns)

    task = functools.partial(_partition, fn, spec, columns)
    out_meta = task(scipy.sparse.csr_array(checked.meta) if is_sparse(data) else checked.meta)
    if not isinstance(data, da.Array):
        return data.map_partitions(task, meta=out_meta)
    data = data.rechunk({1: -1}) if data.numblocks[1] > 1 else data
    chunks = data.chunks[0], *((length,) for length in out_meta.shape[1:])
    return data.map_blocks(
        task, chunks=chunks, drop_axis=[] if out_meta.ndim == 2 else 1, meta=out_meta
    )


def _partition(fn: RowFunction, spec: MatrixSpec, columns: Columns, part: Any) -> Any:
    values = fn(checked_rows(np, part, spec))
    index = part.index if isinstance(part, pd.DataFrame) else None
    return wrap_output(values, index, columns)


def project(rows: Rows, matrix: Array, origin: Array = None, offset: Array = 0.0) -> Array:
    """Return ``(rows - origin) @ matrix + offset``, computed in float64."""
    matrix, offset = (rows.xp.asarray(each, dtype=np.float64) for each in (matrix, offset))
    if rows.is_sparse:
        product = rows.centred_at(origin).matmul(matrix.reshape(len(matrix), -1))
        return (product + offset).reshape(len(rows), *matrix.shape[1:]).astype(rows.dtype)
    return rows.centred_at(origin).map(lambda block: block @ matrix + offset, matrix.shape[-1])
