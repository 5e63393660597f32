"""Binary searches in many short ranges of one array, such as the rows of a block."""

from __future__ import annotations

from ccl_session._common.arrays import Array, get_array_module


def search_ranges(values: Array, starts: Array, stops: Array, wanted: Array) -> Array:
    """Return the first position in each range whose value is at least ``wanted``, or its stop.

    The values ascend within each range, and are int32 or int64. The other arrays are int64, and
    ``wanted`` fits the type of the values.
    """
    xp, low, high = get_array_module(values), starts.copy(), stops.copy()
    while len(active := xp.flatnonzero(low < high)):
        middle = (low[active] + high[active]) // 2
        below = values[middle] < wanted[active]
        low[active[below]] = middle[below] + 1
        high[active[~below]] = middle[~below]
    return low
