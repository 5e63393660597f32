# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The frontiers of ``plain``, with queues, so that a round costs only as much as it visits."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint8_t, uint64_t
from libc.stdlib cimport free, realloc

from ccl_session.graph._kernels.cpu.csr cimport Csr, as_csr, prefetch

import numpy as np

cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t bits)

cdef enum:
    PIECE = 32  # The edges that a pull compares with a single vertex at a time.


@cython.final
cdef class IndexSet:
    """A set of indices below a bound, which is emptied in time proportional to its size."""

    cdef uint8_t[::1] present
    cdef int64_t[::1] members
    cdef int64_t count

    def __init__(self, bound):
        self.present = np.zeros(bound, "uint8")
        self.members = np.empty(bound + 1, "int64")

    cdef inline void add(self, int64_t index) noexcept nogil:
        self.members[self.count] = index
        self.count += 1 - self.present[index]
        self.present[index] = 1

    cdef take(self):
        result = np.empty(self.count, "int64")
        cdef int64_t[::1] taken = result
        cdef int64_t i
        for i in range(self.count):
            taken[i] = self.members[i]
            self.present[taken[i]] = 0
        self.count = 0
        return result


cdef struct Entry:
    double distance
    int64_t minor


@cython.final
cdef class Relaxation:
    """Dijkstra's algorithm. Entries of the heap whose vertex has come nearer since are skipped."""

    cdef readonly object distance, parent
    cdef object block
    cdef Csr csr
    cdef int64_t first_major, first_minor, slots
    cdef const int32_t[::1] numbers
    cdef double[::1] distances
    cdef int32_t[::1] parents
    cdef IndexSet visited, updated
    cdef Entry* heap
    cdef int64_t size, capacity

    def __init__(self, block, owned, numbers):
        self.block, self.csr, self.numbers = block, as_csr(block), numbers
        self.first_major, self.first_minor, self.slots = owned
        self.distances = self.distance = np.full(block.width, INFINITY)
        self.parents = self.parent = np.full(block.width, INT32_MAX, "int32")
        self.visited, self.updated = IndexSet(self.slots), IndexSet(block.width)

    def __dealloc__(self):
        free(self.heap)

    def offer(self, const int64_t[:] slots, const double[:] distances, const int32_t[:] parents):
        cdef Py_ssize_t i
        with nogil:
            for i in range(slots.shape[0]):
                self.lower(slots[i] + self.first_minor, distances[i], parents[i])

    def nearest(self):
        while self.size and self.heap[0].distance > self.distances[self.heap[0].minor]:
            self.pop()
        return self.heap[0].distance if self.size else INFINITY

    def advance(self, double limit):
        cdef int64_t visits = 0, slot
        cdef Entry top
        with nogil:
            while self.size and self.heap[0].distance <= limit:
                top = self.pop()
                if top.distance == self.distances[top.minor]:
                    slot = top.minor - self.first_minor
                    self.visited.add(slot)
                    self.follow(slot + self.first_major, top.distance)
                    visits += 1
        return visits

    def take_visited(self):
        slots = self.visited.take()
        return slots, self.distance[self.first_minor :][slots]

    def expand(self, const int64_t[:] majors, const double[:] distances):
        cdef Py_ssize_t i
        with nogil:
            for i in range(majors.shape[0]):
                self.follow(majors[i], distances[i])

    def take_updates(self):
        minors = self.updated.take()
        minors.sort()
        return minors, self.distance[minors], self.parent[minors]

    cdef inline int follow(self, int64_t row, double distance) except -1 nogil:
        cdef int64_t edge
        cdef double step
        for edge in range(self.csr.indptr[row], self.csr.indptr[row + 1]):
            step = self.csr.weights[edge] if self.csr.weights else 1
            self.lower(self.csr.indices[edge], distance + step, self.numbers[row])
        return 0

    cdef inline int lower(self, int64_t minor, double distance, int32_t parent) except -1 nogil:
        cdef int64_t edge
        if distance < self.distances[minor]:
            self.distances[minor], self.parents[minor] = distance, parent
            if <uint64_t>(minor - self.first_minor) < <uint64_t>self.slots:
                self.push(distance, minor)
                edge = self.csr.indptr[minor - self.first_minor + self.first_major]
                prefetch(self.csr.indices + edge)
                if self.csr.weights:
                    prefetch(self.csr.weights + edge)
            else:
                self.updated.add(minor)
        return 0

    cdef inline int push(self, double distance, int64_t minor) except -1 nogil:
        cdef int64_t place = self.size
        cdef Entry* grown
        if self.size == self.capacity:
            grown = <Entry*>realloc(self.heap, (2 * self.size + 1024) * sizeof(Entry))
            if not grown:
                with gil:
                    raise MemoryError("there is no memory for the queue of a shortest-path search")
            self.heap, self.capacity = grown, 2 * self.size + 1024
        self.size += 1
        while place and self.heap[(place - 1) >> 1].distance > distance:
            self.heap[place] = self.heap[(place - 1) >> 1]
            place = (place - 1) >> 1
        self.heap[place].distance, self.heap[place].minor = distance, minor
        return 0

    cdef inline Entry pop(self) noexcept nogil:
        cdef Entry* heap = self.heap
        cdef Entry top = heap[0], last = heap[self.size - 1]
        cdef int64_t place = 0, child = 1
        self.size -= 1
        while child < self.size:
            # The entry just beyond the heap is still ``last``, so it may be read.
            child += heap[child + 1].distance < heap[child].distance
            if heap[child].distance >= last.distance:
                break
            heap[place] = heap[child]
            place, child = child, 2 * child + 1
        heap[place] = last
        return top


@cython.final
cdef class Peeling:
    """A vertex joins the queue when its degree falls to the limit, or the limit rises to it."""

    cdef readonly object core
    cdef object block, degree
    cdef Csr csr
    cdef int64_t first_major, first_minor, slots
    cdef int32_t[::1] cores, degrees, remaining, queue, changed
    cdef int64_t remaining_count, changed_count, reported, head, tail
    cdef int32_t limit

    def __init__(self, block, owned, degrees):
        self.block, self.csr, self.limit = block, as_csr(block), -1
        self.first_major, self.first_minor, self.slots = owned
        self.cores = self.core = np.full(self.slots, -1, "int32")
        self.degrees = self.degree = np.zeros(block.width, "int32")
        self.degree[self.first_minor : self.first_minor + self.slots] = degrees
        self.remaining, self.remaining_count = np.arange(self.slots, dtype="int32"), self.slots
        self.queue = np.empty(self.slots + 1, "int32")
        self.changed = np.empty(block.width + 1, "int32")

    def offer(self, const int64_t[:] slots, const int32_t[:] changes):
        cdef Py_ssize_t i
        cdef int32_t* degree
        with nogil:
            for i in range(slots.shape[0]):
                degree = &self.degrees[slots[i] + self.first_minor]
                self.queue[self.tail] = slots[i]
                self.tail += degree[0] > self.limit >= degree[0] + changes[i]
                degree[0] += changes[i]

    def nearest(self):
        cdef int64_t i, count = 0
        cdef int32_t slot, least = INT32_MAX
        with nogil:
            for i in range(self.remaining_count):
                slot = self.remaining[i]
                if self.cores[slot] < 0:
                    self.remaining[count] = slot
                    count += 1
                    least = min(least, self.degrees[slot + self.first_minor])
        self.remaining_count = count
        return least

    def advance(self, int32_t limit):
        cdef int64_t i, before = self.head
        cdef int32_t slot
        with nogil:
            if limit > self.limit:
                for i in range(self.remaining_count):
                    slot = self.remaining[i]
                    self.queue[self.tail] = slot
                    self.tail += self.limit < self.degrees[slot + self.first_minor] <= limit
                self.limit = limit
            while self.head < self.tail:
                if self.head + 4 < self.tail:
                    self.fetch_row(self.queue[self.head + 4] + self.first_major)
                slot = self.queue[self.head]
                self.head += 1
                self.cores[slot] = limit
                self.follow(slot + self.first_major)
        return self.head - before

    def take_visited(self):
        slots = np.array(self.queue[self.reported : self.head], "int64")
        self.reported = self.head
        return (slots,)

    def expand(self, const int64_t[:] majors):
        cdef Py_ssize_t i
        with nogil:
            for i in range(majors.shape[0]):
                if i + 4 < majors.shape[0]:
                    self.fetch_row(majors[i + 4])
                self.follow(majors[i])

    def take_updates(self):
        minors = np.sort(self.changed[: self.changed_count]).astype("int64")
        changes = self.degree[minors]
        self.degree[minors] = self.changed_count = 0
        return minors, changes

    cdef inline void fetch_row(self, int64_t row) noexcept nogil:
        prefetch(self.csr.indices + self.csr.indptr[row])

    cdef inline void follow(self, int64_t row) noexcept nogil:
        cdef int64_t edge, tail = self.tail, changed = self.changed_count
        cdef int32_t minor, degree, limit = self.limit
        for edge in range(self.csr.indptr[row], self.csr.indptr[row + 1]):
            minor = self.csr.indices[edge]
            degree = self.degrees[minor] - 1
            self.degrees[minor] = degree
            if <uint64_t>(minor - self.first_minor) < <uint64_t>self.slots:
                self.queue[tail] = minor - self.first_minor
                tail += degree == limit
            else:
                self.changed[changed] = minor
                changed += degree == -1
        self.tail, self.changed_count = tail, changed


cdef inline int64_t first_in_frontier(
    const int32_t* indices, int64_t edge, int64_t end, const uint8_t* in_frontier
) noexcept nogil:
    """Return the first of these edges that leads into the frontier, or ``end``."""
    cdef const int32_t* at
    while edge + 4 <= end:
        at = indices + edge
        if in_frontier[at[0]] | in_frontier[at[1]] | in_frontier[at[2]] | in_frontier[at[3]]:
            break
        edge += 4
    while edge < end and not in_frontier[indices[edge]]:
        edge += 1
    return edge


def pull(
    block, const uint8_t[::1] wanted, const uint8_t[::1] in_frontier, int64_t start, int64_t stop
):
    cdef Csr csr = as_csr(block)
    result = np.empty((2, stop - start), "int32")
    cdef int32_t[:, ::1] found = result
    cdef int64_t row, edge, end, count = 0, scanned = 0
    with nogil:
        for row in range(start, stop):
            if not wanted[row]:
                continue
            prefetch(csr.indices + csr.indptr[min(row + 16, stop)])
            end = csr.indptr[row + 1]
            edge = first_in_frontier(csr.indices, csr.indptr[row], end, &in_frontier[0])
            if edge < end:
                found[0, count], found[1, count] = row, csr.indices[edge]
                count += 1
            scanned += edge + (edge < end) - csr.indptr[row]
    return result[0, :count], result[1, :count], scanned


def pull_words(
    block, const uint64_t[::1] wanted, const int32_t[::1] numbers, uint64_t[::1] found,
    int32_t[::1] parent, const uint8_t[::1] in_frontier, int64_t start, int64_t stop,
):
    cdef Csr csr = as_csr(block)
    cdef int64_t word, row, edge, end, scanned = 0
    cdef uint64_t rows, bits
    with nogil:
        for word in range(start, stop):
            rows, bits = wanted[word], 0
            while rows:
                row = 64 * word + lowest_bit(rows)
                rows &= rows - 1
                prefetch(csr.indices + csr.indptr[min(row + 16, csr.height)])
                end = csr.indptr[row + 1]
                edge = first_in_frontier(csr.indices, csr.indptr[row], end, &in_frontier[0])
                if edge < end:
                    parent[row] = numbers[csr.indices[edge]]
                    bits |= <uint64_t>1 << (row & 63)
                scanned += edge + (edge < end) - csr.indptr[row]
            found[word] = bits
    return scanned


def pull_from_one(
    block, const uint64_t[::1] wanted, const int32_t[::1] numbers, uint64_t[::1] found,
    int32_t[::1] parent, int32_t minor,
):
    cdef Csr csr = as_csr(block)
    cdef int64_t first, piece, edge, row = 0, edges = csr.indptr[csr.height]
    cdef int32_t is_here
    with nogil:
        for piece in range((edges + PIECE - 1) // PIECE):
            first, is_here = piece * PIECE, 0
            prefetch(csr.indices + min(first + 16 * PIECE, edges))
            if first + PIECE <= edges:
                for edge in range(PIECE):  # The compiler vectorises this loop.
                    is_here |= -(csr.indices[first + edge] == minor)
                if not is_here:
                    continue
            for edge in range(first, min(first + PIECE, edges)):
                if csr.indices[edge] == minor:
                    while csr.indptr[row + 1] <= edge:
                        row += 1
                    if wanted[row >> 6] >> (row & 63) & 1:
                        found[row >> 6] |= <uint64_t>1 << (row & 63)
                        parent[row] = numbers[minor]
    return edges


def reach(
    const uint64_t[::1] found, int64_t first, int64_t level, int64_t[::1] levels,
    uint8_t[::1] frontier, uint8_t[::1] unreached,
):
    cdef int64_t word, slot, count = 0, slots = levels.shape[0]
    cdef uint64_t rows
    with nogil:
        for word in range(first // 64, (first + slots + 63) // 64):
            rows = found[word]
            while rows:
                slot = 64 * word + lowest_bit(rows) - first
                rows &= rows - 1
                if 0 <= slot < slots:
                    levels[slot], frontier[slot], unreached[slot] = level, 1, 0
                    count += 1
    return count
