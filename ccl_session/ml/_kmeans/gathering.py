"""Gathering of a few rows on every rank, in an order that doesn't depend on the partitioning."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._local import LocalMatrix


def gather_rows(local: LocalMatrix, chosen: Array, *columns: Array) -> Array:
    """Gather the rows at every rank's local indices ``chosen``, in global order, on the host.

    Each of ``columns`` has a value for every local row, and is appended to the result.
    """
    rows = local.rows
    indices = rows.xp.asarray(chosen)
    parts = [
        rows.block(to_host(chosen) if rows.is_sparse else indices),
        *(column[indices] for column in columns),
    ]
    table = np.column_stack([local.positions[to_host(chosen)], *map(to_host, parts)])
    table = local.handle.world.allgatherv(table)
    return table[np.argsort(table[:, 0]), 1:]


def smallest_rows(local: LocalMatrix, keys: Array, count: int, *columns: Array) -> Array:
    """Like ``gather_rows``, for up to ``count`` rows with the smallest finite keys."""
    xp = local.rows.xp
    limit = xp.partition(keys, count - 1)[count - 1] if len(keys) > count else np.inf
    chosen = xp.flatnonzero((keys <= limit) & (keys < np.inf))
    chosen = to_host(chosen)[np.argsort(to_host(keys[chosen]), kind="stable")[:count]]
    table = gather_rows(local, chosen, *columns, keys)
    return table[np.argsort(table[:, -1], kind="stable")[:count], :-1]


def sample_median(local: LocalMatrix, sample: int = 255) -> Array:
    """Return the median of evenly spaced rows: a central point that outliers don't move."""
    if local.rows.is_sparse:
        return np.zeros(local.rows.width, local.rows.dtype)  # Any other would make the rows dense.
    wanted = np.unique(np.linspace(0, local.total - 1, sample).astype(np.int64))
    starts, stops = (np.searchsorted(local.positions, wanted, side) for side in ("left", "right"))
    return np.median(gather_rows(local, starts[starts < stops]), axis=0).astype(local.rows.dtype)
