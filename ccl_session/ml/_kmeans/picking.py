"""Brings a few chosen rows to every rank, in an order that doesn't depend on who holds them."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._share import Share


def gather_rows(share: Share, chosen: Array, *columns: Array) -> Array:
    """The rows at the local indices ``chosen`` of all ranks, in global order, on the host.

    Each of ``columns`` has a value for every local row, and is appended to the result.
    """
    rows = share.rows
    indices = rows.xp.asarray(chosen)
    parts = [rows.block(indices), *(column[indices] for column in columns)]
    table = np.column_stack([share.positions[to_host(chosen)], *map(to_host, parts)])
    table = share.handle.world.allgatherv(table)
    return table[np.argsort(table[:, 0]), 1:]


def smallest_rows(share: Share, keys: Array, count: int, *columns: Array) -> Array:
    """Like ``gather_rows``, for up to ``count`` rows of least key. Infinite keys are left out."""
    xp = share.rows.xp
    limit = xp.partition(keys, count - 1)[count - 1] if len(keys) > count else np.inf
    chosen = xp.flatnonzero((keys <= limit) & (keys < np.inf))
    chosen = to_host(chosen)[np.argsort(to_host(keys[chosen]), kind="stable")[:count]]
    table = gather_rows(share, chosen, *columns, keys)
    return table[np.argsort(table[:, -1], kind="stable")[:count], :-1]


def typical_row(share: Share, sample: int = 255) -> Array:
    """The medians of evenly spaced rows: a point amid the data that outliers don't move."""
    wanted = np.unique(np.linspace(0, share.total - 1, sample).astype(np.int64))
    starts, stops = (np.searchsorted(share.positions, wanted, side) for side in ("left", "right"))
    return np.median(gather_rows(share, starts[starts < stops]), axis=0).astype(share.rows.dtype)
