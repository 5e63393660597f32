"""The shuffle that moves each edge to the rank whose block it belongs to."""

from __future__ import annotations

import numpy as np

from ccl_session import Communicator
from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._partition.grid import Grid, counts_per_span


def key_parts(grid: Grid, numbers: Array) -> tuple[Array, Array]:
    """Return each vertex's term in an edge's key, as the major end and as the minor end.

    An edge is stored in the grid column of its major end's owner and the grid row of its minor
    end's owner. Keys order edges by that rank and then in CSR order, so one sort does both.
    """
    xp, size, width = grid.xp, grid.world.size, grid.row.span
    cells, ranks = grid.col.span * width, np.arange(size)
    (column, first_major), (row, first_minor) = grid.col.locate(ranks), grid.row.locate(ranks)
    slots = (numbers // size).astype("int64")
    owners = numbers - slots * size
    as_major = xp.asarray(column * cells + first_major * width)[owners] + slots * width
    return as_major, xp.asarray(row * cells + first_minor)[owners] + slots


def shuffle_keys(
    comm: Communicator, keys: Array, weights: Array | None, combine: str | None, cells: int
) -> tuple[Array, Array | None]:
    """Send each key to rank ``key // cells``. Return this rank's ascending keys and their weights.

    ``combine`` says how to merge repeats, as for ``merge_keys``. The arguments are overwritten.
    """
    merge_keys = get_kernels(get_array_module(keys)).merge_keys
    keys, weights = merge_keys(keys, weights, combine)
    if comm.size == 1:
        return keys, weights
    counts = counts_per_span(keys, cells, comm.size)
    keys, _ = comm.alltoallv(keys, counts)
    if weights is not None:
        weights, _ = comm.alltoallv(weights, counts)
    keys, weights = merge_keys(keys, weights, combine)
    return keys, weights
