"""Gathering of a few rows on every rank, in an order that doesn't depend on the partitioning."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cuda import kmeans as kernels
from ccl_session.ml._kmeans.assign import has_kmeans_kernels
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._rows import Rows


def keys_up_to(rows: Rows, keys: Array, limit: float) -> tuple[Array, Array]:
    """Return, on the host, the rows whose keys don't exceed the limit, and those keys."""
    if has_kmeans_kernels(rows):
        return kernels.keys_up_to(rows.dtype, rows.xp.asarray(keys, np.float64), limit)
    chosen = rows.xp.flatnonzero(keys <= np.float64(limit))
    return to_host(chosen), to_host(keys[chosen])


def gather_rows(local: LocalMatrix, chosen: Array, *columns: Array) -> Array:
    """Gather the rows at every rank's local indices ``chosen``, in global order.

    Each of ``columns`` has a value for each of them, and is appended. All these are on the host.
    """
    table = np.column_stack([local.positions[chosen], local.rows.take(chosen), *columns])
    table = local.handle.world.allgatherv(table)
    return table[np.argsort(table[:, 0]), 1:]


def smallest_rows(local: LocalMatrix, keys: Array, count: int, *columns: Array) -> Array:
    """Like ``gather_rows``, for up to ``count`` rows with the smallest finite keys.

    The keys and the columns have a value for every local row, and are where the rows are.
    """
    xp, limit = local.rows.xp, float(np.finfo(np.float64).max)
    if len(keys) > count:
        # A GPU sorts faster than it partitions.
        ordered = np.partition(keys, count - 1) if xp is np else xp.sort(keys)
        limit = min(float(ordered[count - 1]), limit)
    chosen, found = keys_up_to(local.rows, keys, limit)
    least = np.argsort(found, kind="stable")[:count]
    further = (to_host(column[xp.asarray(chosen[least])]) for column in columns)
    table = gather_rows(local, chosen[least], *further, found[least])
    return table[np.argsort(table[:, -1], kind="stable")[:count], :-1]


def sample_median(local: LocalMatrix, sample: int = 255) -> Array:
    """Return the median of evenly spaced rows: a central point that outliers don't move."""
    if local.rows.is_sparse:
        return np.zeros(local.rows.width, local.rows.dtype)  # Any other would make the rows dense.
    wanted = np.unique(np.linspace(0, local.total - 1, sample).astype(np.int64))
    starts, stops = (np.searchsorted(local.positions, wanted, side) for side in ("left", "right"))
    return np.median(gather_rows(local, starts[starts < stops]), axis=0).astype(local.rows.dtype)
