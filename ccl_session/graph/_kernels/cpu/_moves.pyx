# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The loops that sum each vertex's edges by community, and move the vertex to the best one."""

from libc.math cimport floor
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr, prefetch

import numpy as np


cdef inline void move(
    int32_t* labels, const double* strengths, double* totals, int64_t vertex, int64_t label
) noexcept nogil:
    cdef int side
    for side in range(2):
        totals[2 * <int64_t>labels[vertex] + side] -= strengths[2 * vertex + side]
        totals[2 * label + side] += strengths[2 * vertex + side]
    labels[vertex] = label


def best_moves(
    block, state, const int32_t[::1] bounds, const int32_t[::1] rows, double[::1] sums,
    bint at_once,
):
    """``sums`` is all zero before and after. With ``at_once``, each move is made when found."""
    cdef Csr csr = as_csr(block)
    cdef int32_t[::1] labels = state.labels
    cdef const double[:, ::1] strengths = state.strengths
    cdef double[:, ::1] totals = state.totals
    cdef uint8_t[::1] disturbed = state.disturbed
    cdef double penalty = state.penalty, scale = state.scale
    cdef int64_t first = state.first
    cdef bint bounded = bounds is not None
    cdef int32_t[::1] seen = np.empty(block.longest_row + 1, "int32")
    result = np.empty((rows.shape[0], 2), "int32")
    cdef int32_t[:, ::1] moves = result
    cdef int64_t i, j, edge, start, end, vertex, distinct, count = 0
    cdef int32_t label, own, best
    cdef double out, into, weight, staying, score, best_score, gain, gains = 0
    with nogil:
        for i in range(rows.shape[0]):
            if i + 8 < rows.shape[0]:
                prefetch(csr.indptr + rows[i + 8])
                prefetch(&strengths[rows[i + 8] + first, 0])
                edge = csr.indptr[rows[i + 3]]
                prefetch(csr.indices + edge)
                prefetch(csr.indices + edge + 16)
                if csr.weights:
                    prefetch(csr.weights + edge)
                    prefetch(csr.weights + edge + 8)
            start, end, vertex = csr.indptr[rows[i]], csr.indptr[rows[i] + 1], rows[i] + first
            own = best = labels[vertex]
            out, into = strengths[vertex, 0], strengths[vertex, 1]
            if bounded and at_once and totals[own, 0] + totals[own, 1] != out + into:
                continue
            # The labels are read in a loop of their own, in which the cache misses overlap.
            for edge in range(start, end):
                seen[edge - start] = labels[csr.indices[edge]]
            distinct = 0
            for edge in range(start, end):
                label = seen[edge - start]
                seen[distinct] = label
                distinct += sums[label] == 0
                sums[label] += csr.weights[edge] if csr.weights else 1
            staying = best_score = sums[own] - penalty * (
                out * (totals[own, 1] - into) + into * (totals[own, 0] - out)
            )
            for j in range(distinct):
                label = seen[j]
                weight = sums[label]
                sums[label] = 0
                if weight < best_score or label == own:
                    continue
                if bounded and bounds[label] != bounds[own]:
                    continue
                score = weight - penalty * (out * totals[label, 1] + into * totals[label, 0])
                if score > best_score or (score == best_score and label < best):
                    best, best_score = label, score
            gain = (best_score - staying) * scale
            if not gain >= 1:
                continue
            gains += floor(gain)
            moves[count, 0], moves[count, 1] = vertex, best
            count += 1
            if not bounded:
                for edge in range(start, end):
                    if labels[csr.indices[edge]] != best:
                        disturbed[csr.indices[edge]] = 1
            if at_once:
                move(&labels[0], &strengths[0, 0], &totals[0, 0], vertex, best)
    return result[:count], gains


def apply_moves(state, const int32_t[:, :] moves):
    cdef int32_t[::1] labels = state.labels
    cdef const double[:, ::1] strengths = state.strengths
    cdef double[:, ::1] totals = state.totals
    cdef Py_ssize_t i
    with nogil:
        for i in range(moves.shape[0]):
            move(&labels[0], &strengths[0, 0], &totals[0, 0], moves[i, 0], moves[i, 1])


def commonest_labels(
    block, const int32_t[::1] labels, int64_t first_row, int64_t stop_row, int32_t[::1] found
):
    cdef Csr csr = as_csr(block)
    cdef uint32_t[::1] counts = np.zeros(block.width, "uint32")
    cdef uint32_t[::1] seen = np.empty(block.longest_row + 1, "uint32")
    cdef int64_t row, i, start, length
    cdef uint32_t label
    cdef uint64_t best  # The count, above the complement of the label.
    with nogil:
        for row in range(first_row, stop_row):
            start, length, best = csr.indptr[row], csr.indptr[row + 1] - csr.indptr[row], 0
            for i in range(length):
                seen[i] = labels[csr.indices[start + i]]
            for i in range(length):
                label = seen[i]
                counts[label] += 1
                best = max(best, <uint64_t>counts[label] << 32 | <uint32_t>~label)
            for i in range(length):
                counts[seen[i]] = 0
            if length:
                found[row] = <uint32_t>~best


def merge_rows(
    block, const int64_t[::1] rows, const int32_t[::1] columns, int64_t first, int64_t width,
    int64_t[::1] indptr, int32_t[::1] indices, double[::1] weights,
):
    """Sum the rows of one name after another, which takes a fraction of the time of a sort."""
    cdef Csr csr = as_csr(block)
    # Linked lists of the rows that have each name.
    cdef int32_t[::1] heads = np.full(indptr.shape[0] - 1, -1, "int32")
    cdef int32_t[::1] following = np.empty(csr.height, "int32")
    cdef int64_t[::1] places = np.full(width, -1, "int64")  # Where each column was last written.
    cdef int64_t i, row, edge, place, start, count = 0
    cdef int32_t column
    with nogil:
        for row in range(csr.height):
            following[row], heads[rows[row] - first] = heads[rows[row] - first], row
        for i in range(heads.shape[0]):
            indptr[i] = start = count
            row = heads[i]
            while row >= 0:
                for edge in range(csr.indptr[row], csr.indptr[row + 1]):
                    column = columns[csr.indices[edge]]
                    if column == i + first:
                        continue
                    # Without a branch, as it is hard to predict whether the column is new.
                    indices[count], weights[count] = column, 0
                    place = places[column]
                    place = count if place < start else place
                    places[column] = place
                    weights[place] += csr.weights[edge] if csr.weights else 1
                    count += place == count
                row = following[row]
        indptr[heads.shape[0]] = count
