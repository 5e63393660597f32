"""Launches the kernels of ``kmeans.cu``, each of which does what its caller's array form does."""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session._common import cuda
from ccl_session._common.arrays import Array, ceil_div, get_array_module, to_host
from ccl_session.ml._cuda.launch import source
from ccl_session.ml._cuda.rows import add_stripes

_WARP, _CENTRE_TILE = 32, 64
# As many blocks of `sum_by_label` as fit in the shared memory of a recent multiprocessor.
_BLOCKS_PER_MULTIPROCESSOR = 12
_SHORTEST_STRIPE, _LONGEST_STRIPE = 256, 2**30


def sum_by_label(
    data: Array,
    origin: Array,
    weights: Array | None,
    labels: Array,
    count: int,
    previous: Array | None = None,
    before: Array | None = None,
) -> Array:
    xp, (length, width) = get_array_module(data), data.shape
    blocks = ceil_div(width, _WARP) * ceil_div(count, _CENTRE_TILE)
    resident = max(cuda.device_limits(xp)[0] * _BLOCKS_PER_MULTIPROCESSOR // blocks, 1)
    height = min(max(ceil_div(length, resident), _SHORTEST_STRIPE), _LONGEST_STRIPE)
    stripes = xp.empty((ceil_div(length, height), count * (width + 1) + 1))
    arguments = data, length, width, origin, weights, labels, previous, before, count, height
    kernels = source(data.dtype, "kmeans.cu")
    kernels.launch("sum_by_label", len(stripes) * blocks, _WARP, *arguments, stripes)
    return add_stripes(data.dtype, stripes)


def move_centres(dtype: Any, sums: Array, centres: Array) -> tuple[Array, Array]:
    """Return the new centres, and on the host what the kernel calls their status."""
    xp = get_array_module(sums)
    moved, status = xp.empty(centres.shape), xp.empty(len(centres) + 1)
    arguments = sums, xp.ascontiguousarray(centres), *centres.shape, moved, status
    source(dtype, "kmeans.cu").for_each("move_centres", centres.size, *arguments)
    return moved, to_host(status)


def squared_distances(data: Array, origin: Array | None, centres: Array, labels: Array) -> Array:
    distances = get_array_module(data).empty(len(data), data.dtype)
    arguments = data, *data.shape, origin, centres, labels, distances
    source(data.dtype, "kmeans.cu").for_each("squared_distances", data.size, *arguments)
    return distances


def keep_nearer(
    distances: Array, labels: Array, others: Array, other_labels: Array, first_label: int
) -> None:
    arguments = distances, labels, len(labels), others, other_labels, first_label
    source(distances.dtype, "kmeans.cu").for_each("keep_nearer", len(labels), *arguments)


def sampling_keys(
    dtype: Any,
    positions: Array,
    key: np.uint64,
    weights: Array | None,
    distances: Array | None,
    unit: float,
) -> Array:
    keys = get_array_module(positions).empty(len(positions))
    arguments = positions, len(keys), key, weights, distances, unit, keys
    source(dtype, "kmeans.cu").for_each("sampling_keys", len(keys), *arguments)
    return keys


def keys_up_to(dtype: Any, keys: Array, limit: float) -> tuple[Array, Array]:
    xp = get_array_module(keys)
    indices, found, count = (
        xp.empty(len(keys), np.int64),
        xp.empty_like(keys),
        xp.zeros(1, np.int64),
    )
    arguments = keys, len(keys), limit, indices, found, count
    source(dtype, "kmeans.cu").for_each("keys_up_to", len(keys), *arguments)
    length = int(to_host(count)[0])
    indices, found = to_host(indices[:length]), to_host(found[:length])
    return np.sort(indices), found[np.argsort(indices)]


def mark_used(dtype: Any, labels: Array, is_used: Array) -> None:
    source(dtype, "kmeans.cu").for_each("mark_used", len(labels), labels, len(labels), is_used)
