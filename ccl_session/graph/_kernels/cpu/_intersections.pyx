# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops of ``intersections``. Several threads may each take a range of rows."""

from libc.stdint cimport int32_t, int64_t, uint32_t

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr, prefetch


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
