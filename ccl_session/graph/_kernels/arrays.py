"""Sorting, searching and scatter operations that work on both NumPy and CuPy arrays."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, get_array_module

NO_VERTEX = 2**31 - 1  # Above every vertex number, so that a minimum ignores it.

_UFUNCS = {"sum": "add", "min": "minimum", "max": "maximum"}


def pack_keys(high: Array, low: Array) -> Array:
    """Combine two non-negative 32-bit integers into one int64 sort key."""
    return high.astype("int64") << 32 | low


def unpack_keys(keys: Array) -> tuple[Array, Array]:
    return (keys >> 32).astype("int32"), keys.astype("int32")


def repeat(values: Array, counts: Array) -> Array:
    """Like ``numpy.repeat``. CuPy's own version may need the counts on the host."""
    xp = get_array_module(values)
    if xp is np:
        return values.repeat(counts)
    runs = xp.searchsorted(xp.cumsum(counts), xp.arange(int(counts.sum())), side="right")
    return values[runs]


def concatenate_ranges(starts: Array, counts: Array) -> Array:
    """Concatenate ``arange(start, start + count)`` for each start and count."""
    xp = get_array_module(starts)
    positions = repeat(starts - (xp.cumsum(counts) - counts), counts)
    positions += xp.arange(len(positions))
    return positions


def run_starts(ordered: Array) -> Array:
    """Return a mask that is True where a value differs from the one before it."""
    starts = get_array_module(ordered).ones(len(ordered), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return starts


def sorted_unique(values: Array) -> Array:
    """Like ``numpy.unique``, which hashes integers and is many times slower than this sort."""
    ordered = get_array_module(values).sort(values)
    return ordered[run_starts(ordered)]


def isin_sorted(ordered: Array, wanted: Array) -> Array:
    """Return whether each of ``wanted`` is in the ascending array ``ordered``."""
    xp = get_array_module(ordered)
    if not len(ordered):
        return xp.zeros(len(wanted), bool)
    return ordered[xp.searchsorted(ordered[:-1], wanted)] == wanted


def scatter_reduce(table: Array, indices: Array, values: Array, op: str) -> None:
    """Reduce ``values`` into ``table`` by "sum", "min" or "max". Indices may repeat."""
    xp = get_array_module(table)
    ufunc = getattr(xp, _UFUNCS[op])
    if xp is np or op == "sum" or table.dtype != "float64":
        ufunc.at(table, indices, values)
        return
    # CuPy's minimum.at and maximum.at round float64 to float32. So compare the bits, which are
    # in order for positive numbers, and in reverse order for negative ones.
    negative = xp.signbit(values)
    opposite = xp.maximum if op == "min" else xp.minimum
    ufunc.at(table.view("int64"), indices[~negative], values[~negative].view("int64"))
    opposite.at(table.view("uint64"), indices[negative], values[negative].view("uint64"))


def scatter_sum(indices: Array, values: Array | None, size: int) -> Array:
    """Return the float64 sum of ``values`` at each index, or the count if there are no values."""
    xp = get_array_module(indices)
    sums = xp.zeros(size)
    xp.add.at(sums, indices, 1.0 if values is None else values)
    return sums


def reduce_by_key(keys: Array, values: Array, op: str) -> tuple[Array, Array]:
    """Return the distinct keys, ascending, and the "sum", "min" or "max" of each one's values."""
    xp = get_array_module(keys)
    order = xp.argsort(keys)
    keys, values = keys[order], values[order]
    first = run_starts(keys)
    reduced = values[first]
    later = xp.flatnonzero(~first)
    groups = later - xp.arange(1, len(later) + 1)
    scatter_reduce(reduced, groups, values[later], op)
    return keys[first], reduced


def indptr_of(lengths: Array) -> Array:
    """Return where each row of these lengths starts, and where the last one ends."""
    xp = get_array_module(lengths)
    return xp.concatenate([xp.zeros(1, "int64"), xp.cumsum(lengths)])
