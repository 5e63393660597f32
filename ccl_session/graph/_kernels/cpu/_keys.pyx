# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Loops that turn edges into sort keys, and sorted keys into a CSR block."""

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr

import numpy as np

cdef enum:
    REVERSE = 1
    DESCENDING = 2
    IF_DESCENDING = 3
    DIGIT_BITS = 11

cdef enum Combine:
    EQUAL
    SUM
    MIN
    MAX

_COMBINES = {None: EQUAL, "sum": SUM, "min": MIN, "max": MAX}


cdef inline uint64_t mix(uint64_t x) noexcept nogil:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


def hash_edges(const uint64_t[:] sources, const uint64_t[:] targets, const double[:] weights):
    cdef uint64_t total = 0, value, bits
    cdef bint weighted = weights is not None
    cdef Py_ssize_t i
    with nogil:
        for i in range(sources.shape[0]):
            value = mix(mix(~sources[i]) + targets[i])
            if weighted:
                memcpy(&bits, &weights[i], 8)
                value = mix(value + bits)
            total += value
    return total


def tally(const int64_t[:] codes, double[::1] counts):
    cdef Py_ssize_t i
    with nogil:
        for i in range(codes.shape[0]):
            counts[codes[i]] += 1


def pair_keys(
    const int64_t[:] majors,
    const int64_t[:] minors,
    const int64_t[::1] as_major,
    const int64_t[::1] as_minor,
    int64_t[::1] out,
):
    cdef Py_ssize_t i
    with nogil:
        for i in range(out.shape[0]):
            out[i] = as_major[majors[i]] + as_minor[minors[i]]


def block_keys(
    block, const int64_t[::1] rows, const int64_t[::1] columns, int64_t width, int direction,
    bint loops,
):
    cdef Csr csr = as_csr(block)
    key_array = np.empty(len(block.indices), "int64")
    weight_array = None if block.weights is None else np.empty(len(block.indices))
    cdef int64_t[::1] keys = key_array
    cdef double[::1] weights = weight_array
    cdef int64_t row, edge, name, a, b, count = 0
    cdef bint keep
    with nogil:
        for row in range(csr.height):
            name = rows[row]
            for edge in range(csr.indptr[row], csr.indptr[row + 1]):
                a, b = name, columns[csr.indices[edge]]
                keep = a > b if direction == IF_DESCENDING else loops | (a != b)
                if direction == REVERSE:
                    a, b = b, a
                elif direction == DESCENDING:
                    a, b = max(a, b), min(a, b)
                keys[count] = <uint32_t>a * width + <uint32_t>b
                if csr.weights:
                    weights[count] = csr.weights[edge]
                count += keep
    return key_array[:count], None if weight_array is None else weight_array[:count]


def sort_pairs(key_array, weight_array):
    """Sort weights by their keys with a stable radix sort, which beats ``argsort`` severalfold."""
    cdef int bits = int(key_array.max(initial=0)).bit_length()
    cdef int passes = (bits + DIGIT_BITS - 1) // DIGIT_BITS
    cdef int step = (bits + passes - 1) // passes if passes else 0
    cdef int64_t mask = (1 << step) - 1, total, place
    cdef int64_t[::1] keys, new_keys
    cdef double[::1] weights, new_weights
    cdef int64_t[::1] places = np.empty(mask + 1, "int64")
    cdef Py_ssize_t i
    cdef int shift, digit
    spare_keys, spare_weights = np.empty_like(key_array), np.empty_like(weight_array)
    for digit in range(passes):
        keys, weights, new_keys, new_weights = key_array, weight_array, spare_keys, spare_weights
        shift = digit * step
        with nogil:
            places[:] = 0
            for i in range(keys.shape[0]):
                places[keys[i] >> shift & mask] += 1
            total = 0
            for i in range(mask + 1):
                places[i], total = total, total + places[i]
            for i in range(keys.shape[0]):
                place = places[keys[i] >> shift & mask]
                places[keys[i] >> shift & mask] = place + 1
                new_keys[place], new_weights[place] = keys[i], weights[i]
        key_array, spare_keys = spare_keys, key_array
        weight_array, spare_weights = spare_weights, weight_array
    return key_array, weight_array


def merge_sorted(int64_t[::1] keys, double[::1] weights, combine):
    """Merge repeated keys in place, and return how many are left."""
    cdef Combine how = _COMBINES[combine]
    cdef Py_ssize_t i, last = 0
    cdef int64_t key, before
    if not keys.shape[0]:
        return 0
    if weights is None:
        with nogil:
            before = keys[0]
            for i in range(1, keys.shape[0]):
                key = keys[i]
                last += key != before
                keys[last] = before = key
        return last + 1
    with nogil:
        for i in range(1, keys.shape[0]):
            if keys[i] != keys[last] or (how == EQUAL and weights[i] != weights[last]):
                last += 1
                keys[last], weights[last] = keys[i], weights[i]
            elif how == SUM:
                weights[last] += weights[i]
            elif how == MIN:
                weights[last] = min(weights[last], weights[i])
            elif how == MAX:
                weights[last] = max(weights[last], weights[i])
    return last + 1


def split_keys(
    const int64_t[::1] keys, int64_t width, int64_t first, int64_t[::1] indptr,
    int32_t[::1] indices,
):
    cdef Py_ssize_t row, i = 0
    with nogil:
        indptr[0] = 0
        for row in range(1, indptr.shape[0]):
            while i < keys.shape[0] and keys[i] - first < width:
                indices[i] = keys[i] - first
                i += 1
            indptr[row] = i
            first += width
