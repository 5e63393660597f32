# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Binary searches in many short ranges of one array."""

from libc.stdint cimport int32_t, int64_t

import numpy as np

ctypedef fused value_t:
    int32_t
    int64_t


def search_ranges(
    const value_t[::1] values, const int64_t[:] starts, const int64_t[:] stops,
    const int64_t[:] wanted,
):
    result = np.empty(starts.shape[0], "int64")
    cdef int64_t[::1] found = result
    cdef int64_t i, low, count, half
    with nogil:
        for i in range(starts.shape[0]):
            low, count = starts[i], stops[i] - starts[i]
            # Nothing branches on the values, so the cache misses of several searches overlap.
            while count > 1:
                half = count >> 1
                low += half * (values[low + half - 1] < wanted[i])
                count -= half
            found[i] = low + (values[low] < wanted[i]) if count else low
    return result
