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


def edge_support(
    lists, others, int64_t others_first, const uint32_t[:, ::1] gains, uint32_t[::1] support,
    uint32_t[::1] others_support, int32_t[::1] cells, int32_t[::1] common, int64_t start,
    int64_t stop,
):
    """``cells`` is all zero before and after. Meanwhile it holds 1 + each neighbour's place.

    ``common`` has room for the longest row of ``others``.
    """
    cdef Csr own = as_csr(lists), other = as_csr(others)
    cdef int64_t row, first, end, u, vu, vw, uw, first_uw, place, found, a, b, c
    cdef uint32_t total, gain = gains[0, 0]
    with nogil:
        for row in range(start, stop):
            first, end = own.indptr[row], own.indptr[row + 1]
            if end - first < 2:
                continue
            for vu in range(first, end):
                cells[own.indices[vu]] = vu - first + 1
            for vu in range(first, end):
                u = own.indices[vu] - others_first
                if not 0 <= u < other.height:
                    continue
                # A branch on each neighbour would often be mispredicted, so list the hits first.
                found, first_uw = 0, other.indptr[u]
                for place in range(other.indptr[u + 1] - first_uw):
                    common[found] = place
                    found += cells[other.indices[first_uw + place]] != 0
                total = 0
                for place in range(found):
                    uw = first_uw + common[place]
                    vw = first + cells[other.indices[uw]] - 1
                    if own.weights == NULL:
                        total += gain
                        support[vw] += gain
                        others_support[uw] += gain
                    else:
                        a, b = own.weights[vu] > 1, own.weights[vw] > 1
                        c = other.weights[uw] > 1
                        total += gains[a, b + c]
                        support[vw] += gains[b, a + c]
                        others_support[uw] += gains[c, a + b]
                support[vu] += total
            for vu in range(first, end):
                cells[own.indices[vu]] = 0


def sum_common(
    lists, const int64_t[::1] keys, others, const int32_t[::1] other_rows,
    const int64_t[::1] values, int32_t[::1] marks, int64_t[::1] sums,
):
    """Each key packs a row of ``lists`` and the pair's place. A row is marked once for a run of it.

    ``marks`` holds, for each column, -1 or a row of ``lists`` that has it.
    """
    cdef Csr own = as_csr(lists), other = as_csr(others)
    cdef int64_t i, pair, edge, total, second, count = keys.shape[0]
    cdef int32_t row, column, marked = -1
    cdef bint has_values = values is not None
    with nogil:
        for i in range(count):
            # Pairs come in no order of their second rows, each of which is three cache misses away.
            if i + 12 < count:
                prefetch(&other_rows[<uint32_t>keys[i + 12]])
                prefetch(other.indptr + other_rows[<uint32_t>keys[i + 8]])
                prefetch(other.indices + other.indptr[other_rows[<uint32_t>keys[i + 4]]])
            row, pair = keys[i] >> 32, <uint32_t>keys[i]
            if row != marked:
                marked = row
                for edge in range(own.indptr[row], own.indptr[row + 1]):
                    marks[own.indices[edge]] = row
            total, second = 0, other_rows[pair]
            if has_values:
                for edge in range(other.indptr[second], other.indptr[second + 1]):
                    column = other.indices[edge]
                    total += values[column] * (marks[column] == row)
            else:
                for edge in range(other.indptr[second], other.indptr[second + 1]):
                    total += marks[other.indices[edge]] == row
            sums[pair] = total


def two_hops(
    lists, others, const int64_t[::1] values, int64_t[::1] cells, int32_t[::1] rows,
    int32_t[::1] columns, int64_t[::1] sums, int64_t start, int64_t stop,
):
    """Return how many entries were written. The outputs need room for one more.

    ``cells`` is all zero before and after. Meanwhile it holds the sums of one row.
    """
    cdef Csr own = as_csr(lists), other = as_csr(others)
    cdef int64_t row, edge, middle, place, first, value = 1, count = 0
    cdef int32_t column
    cdef bint has_values = values is not None
    with nogil:
        for row in range(start, stop):
            first = count
            for edge in range(own.indptr[row], own.indptr[row + 1]):
                if edge + 8 < own.indptr[stop]:
                    prefetch(other.indptr + own.indices[edge + 8])
                    prefetch(other.indices + other.indptr[own.indices[edge + 4]])
                middle = own.indices[edge]
                if has_values:
                    value = values[middle]
                for place in range(other.indptr[middle], other.indptr[middle + 1]):
                    column = other.indices[place]
                    columns[count] = column
                    count += cells[column] == 0
                    cells[column] += value
            for place in range(first, count):
                rows[place], sums[place] = row, cells[columns[place]]
                cells[columns[place]] = 0
    return count
