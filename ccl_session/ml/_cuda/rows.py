"""Launches the kernels of ``rows.cu``. Origins, weights and vectors are contiguous float64."""

from __future__ import annotations

from typing import Any

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, ceil_div, get_array_module
from ccl_session.ml._cuda.launch import source

_THREADS = 256
_VALUES_PER_THREAD = 8


def _stripes(length: int, width: int) -> tuple[int, int]:
    """Return the number of stripes for such a matrix, and that of all their blocks."""
    slices, down = ceil_div(width, _THREADS), max(_THREADS // width, 1)
    count = min(ceil_div(length, down * _VALUES_PER_THREAD), max(cuda.MAX_BLOCKS // slices, 1))
    return count, count * slices


def read(data: Array, origin: Array | None, scales: Array | None, out: Array) -> None:
    """Write the centred rows, each times its scale, to ``out``, which may be part of a matrix."""
    arguments = data, *data.shape, origin, scales, out, out.strides[0] // out.itemsize
    if len(data):
        source(data.dtype, "rows.cu").launch(
            "read_rows", _stripes(*data.shape)[1], _THREADS, *arguments
        )


def take(data: Array, origin: Array | None, chosen: Array) -> Array:
    """Return the centred rows with these int64 indices."""
    out = get_array_module(data).empty((len(chosen), data.shape[1]))
    arguments = data, *out.shape, origin, chosen, out
    if len(chosen):
        source(data.dtype, "rows.cu").launch(
            "take_rows", _stripes(*out.shape)[1], _THREADS, *arguments
        )
    return out


def column_sums(data: Array, origin: Array | None, weights: Array | None) -> Array:
    """Return the weighted sums of the centred columns, and below them those of their squares."""
    count, blocks = _stripes(*data.shape)
    stripes = get_array_module(data).empty((count, 2 * data.shape[1]))
    arguments = data, *data.shape, origin, weights, stripes
    source(data.dtype, "rows.cu").launch("column_sums", blocks, _THREADS, *arguments)
    return add_stripes(data.dtype, stripes).reshape(2, -1)


def add_stripes(dtype: Any, stripes: Array) -> Array:
    """Sum over axis 0, with the kernel that was compiled for rows of ``dtype``."""
    sums = get_array_module(stripes).empty(stripes.shape[1])
    arguments = stripes, *stripes.shape, sums
    source(dtype, "rows.cu").launch("add_stripes", ceil_div(len(sums), 32), _THREADS, *arguments)
    return sums


def row_products(data: Array, origin: Array | None, vector: Array) -> Array:
    out = get_array_module(data).empty(len(data))
    arguments = data, *data.shape, origin, vector, out
    source(data.dtype, "rows.cu").for_each("row_products", data.size, *arguments)
    return out
