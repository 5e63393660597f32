"""Array idioms, in forms that NumPy and CuPy both have."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, get_array_module

NO_VERTEX = 2**31 - 1  # Above every vertex number, so that a minimum passes over it.

# Indices are sorted when they fill less than this part of a table: scanning one in each round
# would make a search along a path quadratic.
_TABLE_FROM = 1 / 16
_UFUNCS = {"sum": "add", "min": "minimum", "max": "maximum"}


def pair(high: Array, low: Array) -> Array:
    """One sortable key from two non-negative 32-bit integers."""
    return high.astype("int64") << 32 | low


def unpair(keys: Array) -> tuple[Array, Array]:
    return (keys >> 32).astype("int32"), keys.astype("int32")


def repeat(values: Array, counts: Array) -> Array:
    """CuPy's ``repeat`` may want its counts on the host."""
    xp = get_array_module(values)
    if xp is np:
        return values.repeat(counts)
    runs = xp.searchsorted(xp.cumsum(counts), xp.arange(int(counts.sum())), side="right")
    return values[runs]


def ranges(starts: Array, counts: Array) -> Array:
    """The ranges from ``starts[i]``, each ``counts[i]`` long, end to end."""
    xp = get_array_module(starts)
    positions = repeat(starts - (xp.cumsum(counts) - counts), counts)
    positions += xp.arange(len(positions))
    return positions


def run_starts(ordered: Array) -> Array:
    """True where a value differs from the one before it."""
    starts = get_array_module(ordered).ones(len(ordered), bool)
    starts[1:] = ordered[1:] != ordered[:-1]
    return starts


def distinct(values: Array) -> Array:
    """NumPy's ``unique`` hashes integers, which is many times slower than sorting them."""
    ordered = get_array_module(values).sort(values)
    return ordered[run_starts(ordered)]


def find(ordered: Array, wanted: Array) -> Array:
    """Whether each of ``wanted`` is in the ascending ``ordered``."""
    xp = get_array_module(ordered)
    if not len(ordered):
        return xp.zeros(len(wanted), bool)
    return ordered[xp.searchsorted(ordered[:-1], wanted)] == wanted


def combine_at(table: Array, indices: Array, values: Array, op: str) -> None:
    """Combines ``values`` into ``table`` by "sum", "min" or "max". Indices may repeat."""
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


def totals(indices: Array, values: Array | None, size: int) -> Array:
    """The float64 sum of ``values`` at each index, or the count without values."""
    xp = get_array_module(indices)
    sums = xp.zeros(size)
    xp.add.at(sums, indices, 1.0 if values is None else values)
    return sums


def reduce_by_key(keys: Array, values: Array, op: str) -> tuple[Array, Array]:
    """The distinct keys, ascending, each with the "sum", "min" or "max" of its values."""
    xp = get_array_module(keys)
    order = xp.argsort(keys)
    keys, values = keys[order], values[order]
    first = run_starts(keys)
    reduced = values[first]
    later = xp.flatnonzero(~first)
    groups = later - xp.arange(1, len(later) + 1)
    combine_at(reduced, groups, values[later], op)
    return keys[first], reduced


def least_by_index(indices: Array, numbers: Array, size: int) -> tuple[Array, Array]:
    """The distinct indices below ``size``, ascending, each with its least vertex number."""
    xp = get_array_module(indices)
    if len(indices) < _TABLE_FROM * size:
        return reduce_by_key(indices, numbers, "min")
    least = xp.full(size, NO_VERTEX, "int32")
    xp.minimum.at(least, indices, numbers)
    present = xp.flatnonzero(least != NO_VERTEX)
    return present, least[present]


def count_by_index(indices: Array, size: int) -> tuple[Array, Array]:
    """The distinct indices below ``size``, ascending, each with its count as a float."""
    xp = get_array_module(indices)
    if len(indices) < _TABLE_FROM * size:
        return reduce_by_key(indices, xp.ones(len(indices)), "sum")
    counts = totals(indices, None, size)
    present = xp.flatnonzero(counts)
    return present, counts[present]
