# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Loops over a block's rows. Those that take ``start`` and ``stop`` may run in several threads."""

from cython cimport floating
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr, prefetch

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


def pull(
    block, const uint8_t[::1] wanted, const uint8_t[::1] in_frontier, int64_t start, int64_t stop
):
    cdef Csr csr = as_csr(block)
    result = np.empty((2, stop - start), "int32")
    cdef int32_t[:, ::1] found = result
    cdef int64_t row, edge, end, count = 0, scanned = 0
    cdef const int32_t* at
    with nogil:
        for row in range(start, stop):
            if not wanted[row]:
                continue
            prefetch(csr.indices + csr.indptr[min(row + 16, stop)])
            edge, end = csr.indptr[row], csr.indptr[row + 1]
            while edge + 4 <= end:
                at = csr.indices + edge
                if (
                    in_frontier[at[0]] | in_frontier[at[1]]
                    | in_frontier[at[2]] | in_frontier[at[3]]
                ):
                    break
                edge += 4
            while edge < end:
                edge += 1
                if in_frontier[csr.indices[edge - 1]]:
                    found[0, count], found[1, count] = row, csr.indices[edge - 1]
                    count += 1
                    break
            scanned += edge - csr.indptr[row]
    return result[0, :count], result[1, :count], scanned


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


def intersect(
    lists, int64_t first, others, int64_t others_first, int64_t[::1] counts, uint32_t[::1] cells,
    int64_t start, int64_t stop,
):
    """``cells`` is all zero before and after. Meanwhile it holds 1 + each neighbour's hits."""
    cdef Csr own = as_csr(lists), other = as_csr(others)
    cdef int64_t row, edge, place, u, total, end
    cdef uint32_t cell, common
    cdef uint32_t* hits = &cells[0]
    with nogil:
        for row in range(start, stop):
            end = own.indptr[row + 1]
            if end - own.indptr[row] < 2:
                continue
            for edge in range(own.indptr[row], end):
                hits[own.indices[edge]] = 1
                u = own.indices[edge] - others_first
                if 0 <= u < other.height:
                    prefetch(other.indices + other.indptr[u])
            total = 0
            for edge in range(own.indptr[row], end):
                u = own.indices[edge] - others_first
                if not 0 <= u < other.height:
                    continue
                common = 0
                for place in range(other.indptr[u], other.indptr[u + 1]):
                    cell = hits[other.indices[place]]
                    hits[other.indices[place]] = cell + (cell != 0)
                    common += cell != 0
                hits[own.indices[edge]] += common
                total += common
            counts[first + row] += total
            for edge in range(own.indptr[row], end):
                counts[own.indices[edge]] += hits[own.indices[edge]] - 1
                hits[own.indices[edge]] = 0
