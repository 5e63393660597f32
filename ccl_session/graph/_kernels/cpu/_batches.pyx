# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The batched searches of ``plain``, in which a step costs only as much as its frontier's edges."""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr, prefetch

import numpy as np

cdef extern from * nogil:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
    #define cloned_void __attribute__((target_clones("popcnt", "default"))) void
    #else
    #define cloned_void void
    #endif
    """
    # The return type of a function that counts bits in one instruction if the processor can.
    ctypedef void cloned_void
    int count_bits "__builtin_popcountll"(uint64_t mask)
    int lowest_bit "__builtin_ctzll"(uint64_t mask)

cdef enum:
    ROWS_AHEAD = 8
    CHUNK = 256

cdef struct Column:
    uint64_t mask
    const double* values


def bit_starts(const uint64_t[::1] masks):
    result = np.empty(masks.shape[0] + 1, "int64")
    cdef int64_t[::1] starts = result
    with nogil:
        accumulate_bits(&masks[0], masks.shape[0], &starts[0])
    return result


cdef cloned_void accumulate_bits(const uint64_t* masks, int64_t n, int64_t* starts) noexcept nogil:
    cdef int64_t i, total = 0
    for i in range(n):
        starts[i] = total
        total += count_bits(masks[i])
    starts[n] = total


def count_by_source(const int64_t[::1] cells, const uint64_t[::1] masks, double[::1] counts):
    cdef int64_t i, first, words = counts.shape[0] // 64
    cdef uint64_t mask
    with nogil:
        for i in range(cells.shape[0]):
            first, mask = cells[i] % words * 64, masks[i]
            while mask:
                counts[first + lowest_bit(mask)] += 1
                mask &= mask - 1


def add_runs(
    double[::1] totals, const int64_t[::1] places, const int64_t[::1] starts,
    const double[::1] values,
):
    cdef int64_t i, j
    cdef double total
    with nogil:
        for i in range(places.shape[0]):
            total = 0
            for j in range(starts[i], starts[i + 1]):
                total += values[j]
            totals[places[i]] += total


cdef inline int64_t row_of(int64_t cell, int64_t words) noexcept nogil:
    return cell if words == 1 else cell // words


@cython.final
cdef class BitSearch:
    cdef readonly object seen
    cdef object block
    cdef Csr csr
    cdef int64_t words
    cdef uint64_t[::1] seen_bits, fresh
    cdef int64_t[::1] reached

    def __init__(self, block, words):
        self.block, self.csr, self.words = block, as_csr(block), words
        self.seen_bits = self.seen = np.zeros(block.width * words, "uint64")
        self.fresh = np.zeros(block.width * words, "uint64")
        self.reached = np.empty(block.width * words + 1, "int64")

    def expand(self, const int64_t[::1] cells, const uint64_t[::1] masks):
        cdef int64_t i, count
        with nogil:
            count = self.follow(&cells[0], &masks[0], cells.shape[0])
        minors, bits = np.sort(self.reached[:count]), np.empty(count, "uint64")
        cdef int64_t[::1] found = minors
        cdef uint64_t[::1] taken = bits
        with nogil:
            for i in range(count):
                taken[i] = self.fresh[found[i]]
                self.fresh[found[i]] = 0
        return minors, bits

    cdef int64_t follow(self, const int64_t* cells, const uint64_t* masks, int64_t n) noexcept nogil:
        cdef Csr csr = self.csr
        cdef int64_t i, row, word, edge, cell, count = 0, words = self.words
        cdef uint64_t mask, new
        cdef uint64_t* seen = &self.seen_bits[0]
        cdef uint64_t* fresh = &self.fresh[0]
        cdef int64_t* reached = &self.reached[0]
        for i in range(n):
            prefetch(csr.indices + csr.indptr[row_of(cells[min(i + ROWS_AHEAD, n - 1)], words)])
            row = row_of(cells[i], words)
            word, mask = cells[i] - row * words, masks[i]
            for edge in range(csr.indptr[row], csr.indptr[row + 1]):
                cell = csr.indices[edge] * words + word
                new = mask & ~seen[cell]
                if new:
                    reached[count] = cell
                    count += fresh[cell] == 0
                    seen[cell] |= new
                    fresh[cell] |= new
        return count


@cython.final
cdef class LevelProduct:
    cdef object block
    cdef Csr csr
    cdef int64_t words
    cdef uint64_t[:, ::1] table  # A Column for each minor cell.

    def __init__(self, block, words):
        self.block, self.csr, self.words = block, as_csr(block), words
        self.table = np.zeros((block.width * words, 2), "uint64")

    def multiply(
        self, rows, columns, const double[::1] values, double[::1] factors=None,
        double[::1] flows=None,
    ):
        cdef const int64_t[::1] cells = rows[0], starts = rows[2]
        cdef const int64_t[::1] minors = columns[0], minor_starts = columns[2]
        cdef const uint64_t[::1] masks = rows[1], minor_masks = columns[1]
        result = np.empty(starts[cells.shape[0]])
        cdef double[::1] sums = result
        cdef Column* table = <Column*>&self.table[0, 0]
        cdef int64_t i
        with nogil:
            for i in range(minors.shape[0]):
                table[minors[i]] = Column(minor_masks[i], &values[minor_starts[i]])
            multiply_rows(
                self.csr, self.words, table, &cells[0], &masks[0], cells.shape[0], &sums[0],
                NULL if factors is None else &factors[0], NULL if flows is None else &flows[0],
            )
            for i in range(minors.shape[0]):
                table[minors[i]].mask = 0
        return result


cdef cloned_void multiply_rows(
    Csr csr, int64_t words, const Column* table, const int64_t* cells, const uint64_t* masks,
    int64_t n, double* sums, const double* factors, double* flows,
) noexcept nogil:
    cdef double[64] by_bit, factor_by_bit
    cdef int64_t[CHUNK] joined
    cdef int64_t i, j, row, first, end, edge, count
    cdef uint64_t mask, left
    cdef const Column* in_word
    cdef Column column
    cdef double term, flow
    cdef int bit
    for bit in range(64):
        by_bit[bit] = factor_by_bit[bit] = 0
    for i in range(n):
        prefetch(csr.indices + csr.indptr[row_of(cells[min(i + ROWS_AHEAD, n - 1)], words)])
        row, mask = row_of(cells[i], words), masks[i]
        in_word, first, end = table + cells[i] - row * words, csr.indptr[row], csr.indptr[row + 1]
        left = mask if factors else 0
        while left:
            factor_by_bit[lowest_bit(left)] = factors[0]
            factors, left = factors + 1, left & (left - 1)
        while first < end:
            # Listing the edges first needs no branch, so that their cache misses overlap.
            count = 0
            for edge in range(first, min(first + CHUNK, end)):
                joined[count] = edge
                count += (mask & in_word[csr.indices[edge] * words].mask) != 0
            first += CHUNK
            for j in range(count):
                prefetch(in_word[csr.indices[joined[min(j + 4, count - 1)]] * words].values)
                column = in_word[csr.indices[joined[j]] * words]
                left, flow = mask & column.mask, 0
                while left:
                    term = column.values[count_bits(column.mask & ~left & (left - 1))]
                    bit = lowest_bit(left)
                    by_bit[bit] += term
                    if flows:
                        flow += factor_by_bit[bit] * term
                    left &= left - 1
                if flows:
                    flows[joined[j]] += flow
        while mask:
            bit = lowest_bit(mask)
            sums[0], by_bit[bit] = by_bit[bit], 0
            sums, mask = sums + 1, mask & (mask - 1)
