# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Union-find over a block's edges."""

from libc.stdint cimport int32_t, int64_t

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr

import numpy as np


cdef inline int32_t find(int32_t* parent, int32_t node) noexcept nogil:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


def find_roots(block, const int32_t[::1] row_nodes, const int32_t[::1] numbers):
    cdef Csr csr = as_csr(block)
    result = np.arange(numbers.shape[0], dtype="int32")
    cdef int32_t[::1] parent = result
    cdef int64_t row, edge
    cdef int32_t root, other
    with nogil:
        for row in range(csr.height):
            root = find(&parent[0], row_nodes[row])
            for edge in range(csr.indptr[row], csr.indptr[row + 1]):
                if parent[csr.indices[edge]] == root:
                    continue
                other = find(&parent[0], csr.indices[edge])
                if numbers[other] < numbers[root]:
                    root, other = other, root
                parent[other] = root
                parent[csr.indices[edge]] = root
        for row in range(numbers.shape[0]):
            parent[row] = find(&parent[0], row)
    return result
