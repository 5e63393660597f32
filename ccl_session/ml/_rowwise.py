"""Applies a fitted model to rows, wherever they are and whether or not there is a session."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

from ccl_session import Comms, SessionClosedError, Shards
from ccl_session._common.arrays import Array
from ccl_session.ml._input import Columns, Input, as_kind
from ccl_session.ml._placed import Placed
from ccl_session.ml._rows import Rows
from ccl_session.ml._share import Expected, Share, checked_rows

RowFunction = Callable[[Rows], Array]


def place_if_live(comms: Comms | None, given: Input, name: str) -> Placed | None:
    """Host data stays here. Shards use their own session, as they can be read nowhere else."""
    if isinstance(given.data, Shards):
        return Placed(given.data.comms, given, name)
    try:
        return Placed(comms, given, name) if comms is not None and given.is_distributed else None
    except SessionClosedError:
        return None


def apply(comms: Comms | None, given: Input, name: str, fn: RowFunction, columns: Columns) -> Any:
    """``fn`` of the rows, in the input's kind. Distributed data uses the session, if it lives."""
    placed = place_if_live(comms, given, name)
    if placed is None:
        return apply_without_session(given, fn, columns)
    return placed.map_rows(_job, fn, columns=columns)


def _job(share: Share, fn: RowFunction) -> Array:
    return fn(share.rows)


def apply_without_session(given: Input, fn: RowFunction, columns: Columns) -> Any:
    """At once for host data, and lazily for a Dask collection."""
    data, expected = given.data, given.expected
    if not given.is_distributed:
        values = fn(checked_rows(np, data, expected))
        return as_kind(values, given.index, columns)

    task = functools.partial(_partition, fn, expected, columns)
    meta = task(given.header)
    if not isinstance(data, da.Array):
        return data.map_partitions(task, meta=meta)
    data = data.rechunk({1: -1}) if data.numblocks[1] > 1 else data
    chunks = data.chunks[0], *((length,) for length in meta.shape[1:])
    return data.map_blocks(task, chunks=chunks, drop_axis=[] if meta.ndim == 2 else 1, meta=meta)


def _partition(fn: RowFunction, expected: Expected, columns: Columns, part: Any) -> Any:
    values = fn(checked_rows(np, part, expected))
    index = part.index if isinstance(part, pd.DataFrame) else None
    return as_kind(values, index, columns)


def project(rows: Rows, matrix: Array, origin: Array = None, offset: Array = 0.0) -> Array:
    """``(rows - origin) @ matrix + offset``, computed in float64."""
    matrix, offset = (rows.xp.asarray(each, dtype=np.float64) for each in (matrix, offset))
    if rows.is_sparse:
        return (rows.times(matrix) + offset).astype(rows.dtype)
    return rows.about(origin).map(lambda block: block @ matrix + offset, matrix.shape[-1])
