# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of ``products``. Several threads may each multiply a range of rows."""

from cython cimport floating
from libc.stdint cimport int64_t

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr

import numpy as np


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
