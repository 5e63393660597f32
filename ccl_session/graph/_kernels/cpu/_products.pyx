# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of ``products``. Several threads may each multiply a range of rows."""

from cython cimport floating
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr

import numpy as np

cdef extern from * nogil:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
    #define cloned_void __attribute__((target_clones("avx2", "default"))) void
    #else
    #define cloned_void void
    #endif
    """
    # The return type of a function that is also compiled for AVX2, to be chosen at run time.
    ctypedef void cloned_void
    # Pointers that never overlap, so that a loop over them needs no test for that.
    ctypedef double* unaliased "double* __restrict__"


def multiply(block, const floating[::1] x, floating[::1] y, int64_t start, int64_t stop):
    cdef Csr csr = as_csr(block)
    cdef int64_t row, edge, end
    cdef double even, odd
    with nogil:
        for row in range(start, stop):
            edge, end = csr.indptr[row], csr.indptr[row + 1]
            # With two sums, an addition need not wait for the one before it.
            even = odd = 0
            if csr.weights:
                while edge + 1 < end:
                    even += csr.weights[edge] * x[csr.indices[edge]]
                    odd += csr.weights[edge + 1] * x[csr.indices[edge + 1]]
                    edge += 2
                if edge < end:
                    even += csr.weights[edge] * x[csr.indices[edge]]
            else:
                while edge + 1 < end:
                    even += x[csr.indices[edge]]
                    odd += x[csr.indices[edge + 1]]
                    edge += 2
                if edge < end:
                    even += x[csr.indices[edge]]
            y[row] = even + odd


def column_sums(block):
    cdef Csr csr = as_csr(block)
    result = np.zeros(csr.width)
    cdef double[::1] sums = result
    cdef int64_t edge
    with nogil:
        for edge in range(csr.indptr[csr.height]):
            sums[csr.indices[edge]] += csr.weights[edge] if csr.weights else 1
    return result


cdef cloned_void push_rows(Csr csr, unaliased x, unaliased y, int64_t lanes) noexcept nogil:
    cdef int64_t row, edge, lane, target, source
    cdef double weight, total
    for row in range(csr.height):
        source, lane = row * lanes, 0
        while lane < lanes and x[source + lane] == INFINITY:
            lane += 1
        if lane == lanes:
            continue
        for edge in range(csr.indptr[row], csr.indptr[row + 1]):
            weight, target = csr.weights[edge], csr.indices[edge] * lanes
            for lane in range(lanes):
                total = x[source + lane] + weight
                y[target + lane] = total if total < y[target + lane] else y[target + lane]


def min_plus(block, const double[:, ::1] x):
    cdef Csr csr = as_csr(block)
    result = np.full((csr.width, x.shape[1]), INFINITY)
    cdef double[:, ::1] y = result
    with nogil:
        push_rows(csr, <double*>&x[0, 0], &y[0, 0], x.shape[1])
    return result
