"""Launches the CUDA kernels of a k-means step. None of them makes the host wait."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

import numpy as np

from ccl_session.ml._rows import Array, Rows

# The kernels' thread layout is written for these sizes.
ROW_TILE, CENTRE_TILE, DEPTH_TILE = 128, 64, 16
WARP = 32
# As many blocks of `sum_by_label` as fit in the shared memory of a recent multiprocessor.
BLOCKS_PER_MULTIPROCESSOR = 13
# Offsets inside a tile are 32-bit.
MAX_WIDTH = 2**31 // ROW_TILE - 1


def applies(rows: Rows) -> bool:
    """The kernels assume warps of 32 threads, so ROCm takes the plain path."""
    return bool(
        rows.xp is not np
        and not rows.xp.cuda.runtime.is_hip
        and len(rows) > 0
        and rows.width <= MAX_WIDTH
        and rows.data.dtype == rows.dtype
        and rows.data.flags.c_contiguous
    )


@functools.cache
def _module(xp: Any, dtype: np.dtype[Any]) -> Any:
    macros = {
        "REAL": "float" if dtype == np.float32 else "double",
        "ROW_TILE": ROW_TILE,
        "CENTRE_TILE": CENTRE_TILE,
        "DEPTH_TILE": DEPTH_TILE,
    }
    source = resources.files(__package__).joinpath("kernels.cu").read_text()
    options = tuple(f"-D{name}={value}" for name, value in macros.items())
    return xp.RawModule(code=source, options=options)


@functools.cache
def _multiprocessors(xp: Any, device: int) -> int:
    return int(xp.cuda.Device(device).attributes["MultiProcessorCount"])


def _tiles(length: int, tile: int) -> int:
    return -(-length // tile)


def assign(rows: Rows, factors: Array, norms: Array, labels: Array) -> None:
    xp, count = rows.xp, len(norms)
    depth = _tiles(rows.width, DEPTH_TILE) * DEPTH_TILE
    scorer = xp.zeros((depth + 1, _tiles(count, CENTRE_TILE) * CENTRE_TILE), rows.dtype)
    scorer[: rows.width, :count] = factors
    scorer[-1, :count] = norms
    scorer[-1, count:] = np.inf
    sizes = np.int64(len(rows)), np.int32(rows.width), np.int32(depth), np.int32(scorer.shape[1])
    _module(xp, rows.dtype).get_function("assign")(
        (_tiles(len(rows), ROW_TILE),),
        (ROW_TILE,),
        (rows.data, rows.origin, scorer, labels, *sizes),
    )


def sum_by_label(rows: Rows, labels: Array, weights: Array | None, count: int) -> Array:
    xp = rows.xp
    across, deep = _tiles(rows.width, WARP), _tiles(count, CENTRE_TILE)
    resident = _multiprocessors(xp, rows.data.device.id) * BLOCKS_PER_MULTIPROCESSOR
    down = max(1, min(resident // (across * deep), _tiles(len(rows), WARP)))
    stripes = xp.empty((down, count, rows.width + 1))
    factors = xp.empty(1) if weights is None else xp.ascontiguousarray(weights)
    sizes = np.int64(len(rows)), np.int32(rows.width), np.int32(count)
    _module(xp, rows.dtype).get_function("sum_by_label")(
        (across, down, deep),
        (WARP,),
        (rows.data, rows.origin, labels, factors, stripes, *sizes, np.int32(weights is not None)),
    )
    return stripes.sum(axis=0)
