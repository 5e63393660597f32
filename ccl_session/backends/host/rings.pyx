"""Messages through shared memory: one ring buffer for each ordered pair of ranks. See rings.pyi.

A ring is in its receiver's segment. It has one writer and one reader, so it needs no lock. A
message is sent in fragments. Each fragment takes a cell, which is one cache line. If it does not
fit in the cell, it also takes the next bytes of the ring's data. The writer sets a cell's sequence
number last.

Where the system allows, a large message is sent with a single copy instead of two: its cell holds
its address, and the reader copies it from the writer's memory (Linux's cross-memory attach). No
rank writes to another's private memory.
"""

import os

cimport cython
from libc.errno cimport errno
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport write

from ccl_session.backends.host.atomics cimport exchange, full_fence, load_acquire, store_release
from ccl_session.backends.host.link cimport WAKE_FOR_DATA, WAKE_FOR_ROOM, OrderedLink, Transfer

cdef extern from * nogil:
    """
    #include <errno.h>
    #include <sys/uio.h>
    static ssize_t read_process(int pid, void* local, void* remote, size_t nbytes) {
    #ifdef __linux__
        struct iovec to = {local, nbytes}, from = {remote, nbytes};
        return process_vm_readv(pid, &to, 1, &from, 1, 0);
    #else
        errno = ENOSYS;
        return -1;
    #endif
    }
    """
    ssize_t read_process(int pid, void* local, void* remote, size_t nbytes)

cdef enum:
    LINE = 64
    # Processors fetch cache lines in pairs, so fields that different ranks write are this far
    # apart.
    PADDING = 128
    CELLS = 256
    INLINE_BYTES = 32
    FRAGMENT_BYTES = 16384
    # The length that marks a single-copy message, and how much of one is read at a time.
    BY_ADDRESS = 1 << 30
    SINGLE_COPY_CHUNK_BYTES = 32 << 20

# A segment begins with the owner's token, and then its sleep flag.
HEADER_BYTES = 2 * PADDING


cdef struct Cell:
    uint64_t sequence
    uint64_t tag
    uint64_t nbytes  # The size of the whole message.
    uint64_t length  # The size of this fragment.
    char payload[INLINE_BYTES]


cdef struct Ring:
    # The reader's position, in cells and in data.
    uint64_t cells_read
    uint64_t bytes_read
    uint64_t single_copy_works
    char padding[PADDING - 24]
    Cell cells[CELLS]
    # The data follows.


def ring_bytes(size_t capacity):
    return sizeof(Ring) + capacity


cdef inline size_t padded(size_t nbytes) noexcept nogil:
    return (nbytes + LINE - 1) & ~<size_t>(LINE - 1)


@cython.final
cdef class Segment:
    cdef char* base
    cdef size_t nbytes

    def __init__(self, int fd, size_t nbytes):
        cdef void* base = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
        if base == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        self.base, self.nbytes = <char*>base, nbytes

    def __dealloc__(self):
        self.close()

    @property
    def address(self):
        return <size_t>self.base

    @property
    def sleep_flag(self):
        return <size_t>(self.base + PADDING)

    def prefault(self, size_t offset, size_t nbytes):
        cdef size_t page
        for page in range(offset, offset + nbytes, 4096):
            load_acquire(<uint64_t*>(self.base + page))

    cpdef close(self):
        if self.base != NULL:
            munmap(self.base, self.nbytes)
            self.base = NULL


@cython.final
cdef class RingLink(OrderedLink):
    cdef Segment _theirs
    cdef Ring* _inbound
    cdef Ring* _outbound
    cdef uint64_t* _sleep_flag
    cdef size_t _capacity
    cdef int _doorbell, _pid
    # Set from publishing the address of the outbox's first message until the reader passes its
    # cell.
    cdef bint _awaits_reader
    cdef uint64_t _cells_read, _bytes_read, _cells_written, _bytes_written
    # How far writing may go, according to the reader's position when it was last loaded.
    cdef uint64_t _cells_limit, _bytes_limit

    def __init__(
        self, int peer, Segment own, size_t inbound, Segment theirs, size_t outbound,
        size_t capacity, int doorbell,
    ):
        self.peer, self.reduces_in_flight = peer, True
        self._theirs, self._capacity, self._doorbell = theirs, capacity, doorbell
        self._inbound, self._outbound = <Ring*>(own.base + inbound), <Ring*>(theirs.base + outbound)
        self._sleep_flag = <uint64_t*>(theirs.base + PADDING)
        own.prefault(inbound, ring_bytes(capacity))
        theirs.prefault(outbound, ring_bytes(capacity))

    def probe_single_copy(self, int pid, size_t address, bytes expected):
        cdef bytearray found = bytearray(len(expected))
        read_process(pid, <char*>found, <void*>address, len(found))
        self._pid, self._inbound.single_copy_works = pid, found == expected

    cdef bint progress(self, bint drain) noexcept nogil:
        cdef bint moved = self.outbox.head != NULL and self.write()
        # While sending, read too: the peer may also lack room, and post receives only after its
        # sends.
        return self._read(drain or (self.sends and not self._awaits_reader)) or moved

    cdef bint write(self) noexcept nogil:
        cdef Transfer* transfer
        cdef Cell* cell
        cdef char* data = <char*>(self._outbound + 1)
        cdef size_t length, position
        cdef uint64_t first = self._cells_written
        cdef bint was_awaiting_reader = self._awaits_reader
        if was_awaiting_reader:
            if load_acquire(&self._outbound.cells_read) != self._cells_written:
                return False
            self._awaits_reader = False
            if self._outbound.single_copy_works:
                self.complete_send()
        while self.outbox.head != NULL:
            transfer = self.outbox.head
            if transfer.single_copy and self._outbound.single_copy_works:
                self._publish_address(transfer)
                break
            position = self._bytes_written & (self._capacity - 1)
            length = transfer.nbytes - transfer.offset
            if length > INLINE_BYTES:
                length = min(length, <size_t>FRAGMENT_BYTES, self._capacity - position)
            if not self._has_room(length):
                break
            cell = &self._outbound.cells[self._cells_written % CELLS]
            if length > INLINE_BYTES:
                memcpy(data + position, transfer.data + transfer.offset, length)
                self._bytes_written += padded(length)
            elif length:
                memcpy(cell.payload, transfer.data + transfer.offset, length)
            self._publish(cell, transfer, length)
            transfer.offset += length
            if transfer.offset == transfer.nbytes:
                self.complete_send()
            elif self._cells_written == first + 1:
                self._wake_peer(WAKE_FOR_DATA)  # The peer can read while the rest is written.
        if self._cells_written == first:
            return was_awaiting_reader
        self._wake_peer(WAKE_FOR_DATA)
        return True

    cdef inline void _publish_address(self, Transfer* transfer) noexcept nogil:
        cdef Cell* cell = &self._outbound.cells[self._cells_written % CELLS]
        if self._has_room(0):
            memcpy(cell.payload, &transfer.data, sizeof(char*))
            self._publish(cell, transfer, BY_ADDRESS)
            self._awaits_reader = True

    cdef inline void _publish(self, Cell* cell, Transfer* transfer, size_t length) noexcept nogil:
        cell.tag, cell.nbytes, cell.length = transfer.tag, transfer.nbytes, length
        self._cells_written += 1
        store_release(&cell.sequence, self._cells_written)

    cdef inline bint _has_room(self, size_t length) noexcept nogil:
        cdef uint64_t end = self._bytes_written + (padded(length) if length > INLINE_BYTES else 0)
        if self._cells_written == self._cells_limit or end > self._bytes_limit:
            self._cells_limit = load_acquire(&self._outbound.cells_read) + CELLS
            self._bytes_limit = load_acquire(&self._outbound.bytes_read) + self._capacity
        return self._cells_written < self._cells_limit and end <= self._bytes_limit

    cdef bint _read(self, bint drain) noexcept nogil:
        cdef Cell* cell
        cdef char* data
        cdef uint64_t first = self._cells_read
        # Read at most one ring's worth, so that a fast writer cannot starve this rank's own sends.
        cdef uint64_t last_byte = self._bytes_read + self._capacity
        while (self.receives or drain) and self._bytes_read < last_byte:
            cell = &self._inbound.cells[self._cells_read % CELLS]
            if load_acquire(&cell.sequence) != self._cells_read + 1:
                break
            if self.arriving == NULL and not self.begin_arrival(cell.tag, cell.nbytes):
                break
            if cell.length == BY_ADDRESS:
                if not self._read_from_peer(cell, self.arriving):
                    self._wake_peer(WAKE_FOR_ROOM if self._cells_read != first else 0)
                    return True
            elif cell.length > INLINE_BYTES:
                data = <char*>(self._inbound + 1) + (self._bytes_read & (self._capacity - 1))
                self._bytes_read += padded(cell.length)
                self.consume(self.arriving, data, cell.length)
            else:
                self.consume(self.arriving, cell.payload, cell.length)
            self._cells_read += 1
            store_release(&self._inbound.bytes_read, self._bytes_read)
            store_release(&self._inbound.cells_read, self._cells_read)
            if self.arriving.offset == self.arriving.nbytes:
                self.complete_receive(self.arriving)
        if self._cells_read == first:
            return False
        self._wake_peer(WAKE_FOR_ROOM)
        return True

    cdef bint _read_from_peer(self, Cell* cell, Transfer* transfer) noexcept nogil:
        """Copy more of a single-copy message, and return whether its cell can be released."""
        cdef char* remote
        cdef size_t done = transfer.offset
        cdef size_t length = min(transfer.nbytes - done, <size_t>SINGLE_COPY_CHUNK_BYTES)
        memcpy(&remote, cell.payload, sizeof(char*))
        cdef ssize_t copied = read_process(self._pid, transfer.data + done, remote + done, length)
        if copied <= 0:
            # Some memory, such as a device's, cannot be read this way. The writer then uses the
            # ring.
            transfer.offset, self._inbound.single_copy_works = 0, False
            return True
        transfer.offset += copied
        return transfer.offset == transfer.nbytes

    cdef inline void _wake_peer(self, uint64_t reason) noexcept nogil:
        # The peer sets its flag and then checks the rings. With the fence, either it sees this
        # rank's update, or this rank sees the flag.
        full_fence()
        if load_acquire(self._sleep_flag) & reason and exchange(self._sleep_flag, 0):
            if write(self._doorbell, b"", 1) < 0:
                pass  # If the pipe is full, the peer wakes anyway.

    def close(self):
        OrderedLink.close(self)
        self._theirs.close()
        os.close(self._doorbell)
