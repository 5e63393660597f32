"""Launches the kernels that compare every row with every point, tile by tile."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ccl_session._common.arrays import Array, ceil_div, get_array_module, to_host
from ccl_session._common.cuda import Source
from ccl_session.ml._cuda.launch import source

# As in tiles.cu.
_ROW_TILE, _POINT_TILE, _DEPTH_TILE = 128, 64, 16
_POINTS_PER_BLOCK = 16 * _POINT_TILE


def _factors(
    kernels: Source, dtype: Any, points: Array, scale: float = 1.0, offsets: Array | None = None
) -> Array:
    xp, (count, width) = get_array_module(points), points.shape
    shape = ceil_div(width, _DEPTH_TILE) * _DEPTH_TILE + 2, ceil_div(count, _POINT_TILE)
    factors = xp.empty((shape[0], shape[1] * _POINT_TILE), dtype)
    arguments = xp.ascontiguousarray(points, np.float64), count, width, scale, offsets, factors
    kernels.launch("make_factors", shape[1], _POINT_TILE, *arguments)
    return factors


def nearest_point(data: Array, origin: Array, points: Array) -> Array:
    """Return each row's nearest point. ``origin`` has the rows' type, and points are centred."""
    kernels = source(data.dtype, "nearest_point.cu")
    labels = get_array_module(data).empty(len(data), np.int32)
    arguments = data, *data.shape, origin, _factors(kernels, data.dtype, points), len(points)
    kernels.launch("nearest_point", ceil_div(len(data), _ROW_TILE), _ROW_TILE, *arguments, labels)
    return labels


def close_pairs(
    blocks: Iterable[Array], dtype: Any, points: Array, limits: Array, capacity: int
) -> Array | None:
    """Find every pair of a point and a row whose squared distance is within the point's limit.

    The rows come in consecutive blocks of this type. Return the points' indices above the rows', in
    any order and with pairs that are just too far, or None if there are more than ``capacity``.
    """
    xp, (count, width) = get_array_module(points), points.shape
    pairs, found, first_row = xp.empty((2, capacity), np.int64), xp.zeros(1, np.int64), 0
    kernels, real = source(np.dtype(dtype), "close_pairs.cu"), np.finfo(dtype)
    error, largest_norm = 4 * (width + 8) * float(real.eps), float(real.max) / 64
    sample = to_host(points[:: ceil_div(count, 63)])
    origin = xp.asarray(np.median(sample, axis=0).clip(real.min, real.max), dtype)
    # Small products underflow, and those of a huge point may overflow.
    centred, offsets = points - origin, limits * (1 + error) + float(real.tiny) / error
    offsets[~((centred * centred).sum(axis=1) + offsets < largest_norm)] = np.inf
    factors = _factors(kernels, dtype, centred, 1 - error, offsets)
    for data in blocks:
        kernels.launch(
            "close_pairs",
            ceil_div(len(data), _ROW_TILE) * ceil_div(count, _POINTS_PER_BLOCK),
            _ROW_TILE,
            *(data, *data.shape, first_row, origin, factors, count, _POINTS_PER_BLOCK),
            *(1 - error, largest_norm, pairs, capacity, found),
        )
        first_row += len(data)
    length = int(to_host(found)[0])
    return pairs[:, :length] if length <= capacity else None
