"""Launches the kernel of ``gram.cu``."""

from __future__ import annotations

import numpy as np

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, ceil_div, get_array_module, to_host
from ccl_session.ml._cuda.launch import source
from ccl_session.ml._cuda.rows import add_stripes

#: With more columns, converting the rows for BLAS costs little beside their product.
MAX_WIDTH = 128
_SIDE, _WARP, _SHORTEST_STRIPE = 32, 32, 256


def gram(data: Array, origin: Array | None, weights: Array | None) -> Array:
    """Return the weighted Gram matrix of the centred rows, on the host."""
    (length, width), slices = data.shape, ceil_div(data.shape[1], _SIDE)
    across, down = np.tril_indices(slices)
    height = max(ceil_div(length * len(down), 8 * cuda.MAX_BLOCKS), _SHORTEST_STRIPE)
    stripes = get_array_module(data).empty((ceil_div(length, height), len(down) * _SIDE**2))
    arguments = data, length, width, origin, weights, len(down), height, stripes
    source(data.dtype, "gram.cu").launch("gram_tiles", len(stripes) * len(down), _WARP, *arguments)
    tiles = np.zeros((slices, _SIDE, slices, _SIDE))
    tiles[down, :, across] = to_host(add_stripes(data.dtype, stripes)).reshape(-1, _SIDE, _SIDE)
    upper = tiles.reshape(slices * _SIDE, -1)[:width, :width]
    return np.triu(upper) + np.triu(upper, 1).T
