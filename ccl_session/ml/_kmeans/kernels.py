"""Launchers of the CUDA kernels of a k-means step. None of them synchronises with the host."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, ceil_div
from ccl_session.ml._rows import Rows

# The kernels' thread layout is written for these sizes.
ROW_TILE, CENTRE_TILE, DEPTH_TILE = 128, 64, 16
WARP = 32
# As many blocks of `sum_rows` as fit in the shared memory of a recent multiprocessor.
BLOCKS_PER_MULTIPROCESSOR = 12
# Offsets inside a tile are 32-bit.
MAX_WIDTH = 2**31 // ROW_TILE - 1


def supports(rows: Rows) -> bool:
    """Return whether the kernels can run on these rows. If not, callers use array operations."""
    return bool(
        cuda.kernels_available(rows.xp)
        and not rows.is_sparse
        and len(rows) > 0
        and rows.width <= MAX_WIDTH
        and rows.data.dtype == rows.dtype
        and rows.data.flags.c_contiguous
    )


@functools.cache
def _multiprocessors(xp: Any, device: int) -> int:
    return int(xp.cuda.Device(device).attributes["MultiProcessorCount"])


def _launch(rows: Rows, name: str, blocks: tuple[int, ...], threads: int, *args: Any) -> None:
    kernel = cuda.load_kernel(
        __package__,
        ("kernels.cu",),
        name,
        REAL=cuda.C_TYPES[rows.dtype.name],
        ROW_TILE=ROW_TILE,
        CENTRE_TILE=CENTRE_TILE,
        DEPTH_TILE=DEPTH_TILE,
    )
    kernel(blocks, (threads,), args)


def assign(rows: Rows, centres: Array, labels: Array) -> None:
    xp, tiles = rows.xp, ceil_div(len(centres), CENTRE_TILE)
    width, depth = np.int32(rows.width), np.int32(ceil_div(rows.width, DEPTH_TILE) * DEPTH_TILE)
    factors = xp.empty((int(depth) + 1, tiles * CENTRE_TILE), rows.dtype)
    points, count = xp.ascontiguousarray(centres, np.float64), np.int32(len(centres))
    _launch(rows, "make_factors", (tiles,), CENTRE_TILE, points, factors, count, width, depth)
    arrays = rows.data, rows.origin, factors, labels
    sizes = np.int64(len(rows)), width, depth, np.int32(factors.shape[1])
    _launch(rows, "assign", (ceil_div(len(rows), ROW_TILE),), ROW_TILE, *arrays, *sizes)


def sum_by_label(rows: Rows, labels: Array, weights: Array | None, count: int) -> Array:
    xp = rows.xp
    across, deep = ceil_div(rows.width, WARP), ceil_div(count, CENTRE_TILE)
    resident = _multiprocessors(xp, rows.data.device.id) * BLOCKS_PER_MULTIPROCESSOR
    down = max(1, min(resident // (across * deep), ceil_div(len(rows), WARP)))
    stripes = xp.empty((down, count, rows.width + 1))
    sizes = np.int64(len(rows)), np.int32(rows.width), np.int32(count)
    launch = (across, down, deep), WARP, rows.data, rows.origin, labels, stripes, *sizes
    if weights is None:
        _launch(rows, "sum_rows", *launch)
    else:
        _launch(rows, "sum_weighted_rows", *launch, xp.ascontiguousarray(weights))
    return stripes.sum(axis=0)
