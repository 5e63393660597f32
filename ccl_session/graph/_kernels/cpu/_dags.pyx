# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The acyclic graphs of ``plain``, without a temporary for each edge or a pass for each level."""

cimport cython
from libc.math cimport INFINITY, exp2, log2
from libc.stdint cimport int64_t

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr

import numpy as np


def tight_edges(block, const double[:, ::1] starts, const double[:, ::1] ends):
    cdef Csr csr = as_csr(block)
    cdef int64_t lanes = starts.shape[1], row, lane, edge, count = 0
    cdef int64_t most = csr.indptr[csr.height] * lanes
    result = np.zeros(csr.height * lanes + 1, "int64"), np.empty(most, "int64")
    cdef int64_t[::1] indptr = result[0], places = result[1]
    cdef double start
    with nogil:
        for row in range(csr.height):
            for lane in range(lanes):
                start = starts[row, lane]
                if start < INFINITY:
                    for edge in range(csr.indptr[row], csr.indptr[row + 1]):
                        places[count] = edge
                        count += ends[csr.indices[edge], lane] == (
                            start + (csr.weights[edge] if csr.weights else 1)
                        )
                indptr[row * lanes + lane + 1] = count
    return result[0], result[1][:count]


cdef inline double log_sum(double a, double b) noexcept nogil:
    cdef double low = min(a, b), high = max(a, b)
    return high if low == -INFINITY else high + log2(1 + exp2(low - high))


@cython.final
cdef class PathSums:
    """A vertex joins the queue when the last of its edges has added to it."""

    cdef readonly object sums
    cdef object block
    cdef Csr csr
    cdef int64_t first_major, first_minor, slots
    cdef const double[::1] terms
    cdef double[::1] logs, waiting, totals
    cdef int64_t[::1] queue, changed
    cdef int64_t changed_count, reported, head, tail

    def __init__(self, block, owned, degrees, terms):
        self.block, self.csr, self.terms = block, as_csr(block), terms
        self.first_major, self.first_minor, self.slots = owned
        own = slice(self.first_minor, self.first_minor + self.slots)
        self.logs, self.waiting = np.full(block.width, -INFINITY), np.zeros(block.width)
        self.sums, np.asarray(self.waiting)[own] = np.asarray(self.logs)[own], degrees
        self.queue, self.totals = np.empty(self.slots, "int64"), np.empty(self.slots)
        self.changed = np.empty(block.width, "int64")
        ready = np.flatnonzero(degrees == 0)
        self.tail, np.asarray(self.queue)[: len(ready)] = len(ready), ready

    def offer(self, const int64_t[:] slots, const double[:] sums, const double[:] edges):
        cdef Py_ssize_t i
        with nogil:
            for i in range(slots.shape[0]):
                self.add(slots[i] + self.first_minor, sums[i], edges[i])

    def advance(self, limit):
        cdef int64_t slot, before = self.head
        cdef double total
        with nogil:
            while self.head < self.tail:
                slot = self.queue[self.head]
                total = log_sum(self.terms[slot], self.logs[slot + self.first_minor])
                self.follow(slot + self.first_major, total)
                self.totals[self.head] = total
                self.head += 1
        return self.head - before

    def take_visited(self):
        visited, self.reported = slice(self.reported, self.head), self.head
        return np.asarray(self.queue)[visited], np.asarray(self.totals)[visited]

    def expand(self, const int64_t[:] majors, const double[:] totals):
        cdef Py_ssize_t i
        with nogil:
            for i in range(majors.shape[0]):
                self.follow(majors[i], totals[i])

    def take_updates(self):
        minors = np.sort(self.changed[: self.changed_count])
        logs, waiting = np.asarray(self.logs), np.asarray(self.waiting)
        updates = minors, logs[minors], -waiting[minors]
        logs[minors], waiting[minors], self.changed_count = -INFINITY, 0, 0
        return updates

    cdef inline void follow(self, int64_t row, double total) noexcept nogil:
        cdef int64_t edge
        for edge in range(self.csr.indptr[row], self.csr.indptr[row + 1]):
            self.add(self.csr.indices[edge], total, 1)

    cdef inline void add(self, int64_t minor, double total, double edges) noexcept nogil:
        self.logs[minor] = log_sum(self.logs[minor], total)
        if self.waiting[minor] == 0:  # Only another rank's vertex waits for nothing.
            self.changed[self.changed_count] = minor
            self.changed_count += 1
        self.waiting[minor] -= edges
        if self.waiting[minor] == 0:
            self.queue[self.tail] = minor - self.first_minor
            self.tail += 1
