"""Gathering of a few rows on every rank, in an order that doesn't depend on the partitioning."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cuda import kmeans as kernels
from ccl_session.ml._kmeans.assign import has_kernels
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._rows import Rows


def indices_up_to(rows: Rows, keys: Array, limit: float) -> Array:
    """Return, on the host, the indices of the rows whose keys don't exceed the limit."""
    if has_kernels(rows):
        return kernels.indices_up_to(rows.dtype, rows.xp.asarray(keys, np.float64), limit)
    return to_host(rows.xp.flatnonzero(keys <= np.float64(limit)))


def gather_rows(local: LocalMatrix, chosen: Array, *columns: Array) -> Array:
    """Gather the rows at every rank's local indices ``chosen``, in global order, on the host.

    ``chosen`` is on the host. Each of ``columns`` has a value for every local row, and is appended
    to the result.
    """
    indices = local.rows.xp.asarray(chosen)
    further = (to_host(column[indices]) for column in columns)
    table = np.column_stack([local.positions[chosen], local.rows.take(chosen), *further])
    table = local.handle.world.allgatherv(table)
    return table[np.argsort(table[:, 0]), 1:]


def smallest_rows(local: LocalMatrix, keys: Array, count: int, *columns: Array) -> Array:
    """Like ``gather_rows``, for up to ``count`` rows with the smallest finite keys."""
    xp, limit = local.rows.xp, float(np.finfo(np.float64).max)
    if len(keys) > count:
        # A GPU sorts faster than it partitions.
        ordered = np.partition(keys, count - 1) if xp is np else xp.sort(keys)
        limit = min(float(ordered[count - 1]), limit)
    chosen = indices_up_to(local.rows, keys, limit)
    chosen = chosen[np.argsort(to_host(keys[xp.asarray(chosen)]), kind="stable")[:count]]
    table = gather_rows(local, chosen, *columns, keys)
    return table[np.argsort(table[:, -1], kind="stable")[:count], :-1]


def sample_median(local: LocalMatrix, sample: int = 255) -> Array:
    """Return the median of evenly spaced rows: a central point that outliers don't move."""
    if local.rows.is_sparse:
        return np.zeros(local.rows.width, local.rows.dtype)  # Any other would make the rows dense.
    wanted = np.unique(np.linspace(0, local.total - 1, sample).astype(np.int64))
    starts, stops = (np.searchsorted(local.positions, wanted, side) for side in ("left", "right"))
    return np.median(gather_rows(local, starts[starts < stops]), axis=0).astype(local.rows.dtype)
