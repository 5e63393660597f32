"""The shuffle that moves each edge to the rank whose block it belongs to."""

from __future__ import annotations

from ccl_session._common.arrays import Array
from ccl_session.graph._partition.arrays import reduce_by_key, run_starts
from ccl_session.graph._partition.block import CsrBlock
from ccl_session.graph._partition.grid import Grid, counts_per_span


def key_parts(grid: Grid, numbers: Array) -> tuple[Array, Array]:
    """Return each vertex's term in an edge's key, as the major end and as the minor end.

    An edge is stored in the grid column of its major end's owner and the grid row of its minor
    end's owner. Keys order edges by that rank and then in CSR order, so one sort does both.
    """
    cells = grid.col.span * grid.row.span
    column, major = (part.astype("int64") for part in grid.col.locate(numbers))
    row, minor = (part.astype("int64") for part in grid.row.locate(numbers))
    return column * cells + major * grid.row.span, row * cells + minor


def shuffle_keys(
    grid: Grid, keys: Array, weights: Array | None, combine: str | None
) -> tuple[Array, Array | None]:
    """Exchange the edges, and return this rank's ascending ``CsrBlock`` keys and weights.

    Repeated edges are merged, unless their weights differ and there is no ``combine``. The argument
    ``keys`` is overwritten.
    """
    keys, weights = _merge(keys, weights, combine)
    if grid.world.size == 1:
        return keys, weights
    cells = grid.col.span * grid.row.span
    counts = counts_per_span(keys, cells, grid.world.size)
    keys, _ = grid.world.alltoallv(keys, counts)
    if weights is not None:
        weights, _ = grid.world.alltoallv(weights, counts)
    keys -= grid.world.rank * cells
    return _merge(keys, weights, combine)


def shuffle(grid: Grid, majors: Array, minors: Array, weights: Array | None = None) -> CsrBlock:
    """Return this rank's block of the edges between vertex numbers. Repeats add their weights."""
    keys = key_parts(grid, majors)[0] + key_parts(grid, minors)[1]
    keys, weights = shuffle_keys(grid, keys, weights, "sum")
    return CsrBlock.from_keys(keys, weights, (grid.col.span, grid.row.span))


def _merge(keys: Array, weights: Array | None, combine: str | None) -> tuple[Array, Array | None]:
    if weights is None:
        keys.sort()
        return keys[run_starts(keys)], None
    if combine:
        return reduce_by_key(keys, weights, combine)
    order = keys.argsort()
    keys, weights = keys[order], weights[order]
    keep = run_starts(keys) | run_starts(weights)
    return keys[keep], weights[keep]
