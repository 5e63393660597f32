"""Messages through UCX's C interface, on a worker and endpoints that UCXX has made. See ucp.pyi.

The functions used here take only one small structure, so no header of UCX is needed to build this.
"""

from ctypes import c_void_p, cast

cimport cython
from libc.stdint cimport int8_t, intptr_t, uint64_t
from libc.stdlib cimport calloc, free

from ccl_session.backends.host.link cimport (
    POLLIN, Link, Queue, Transfer, pollfd, push, reduce_into, unlink,
)

cdef enum:
    IN_PROGRESS = 1
    LOWEST_ERROR = -100
    BYTES = 8  # ucp_dt_make_contig(1)

cdef uint64_t ALL_BITS = 0xFFFFFFFFFFFFFFFF
cdef uint64_t SALT = 0x9E3779B97F4A7C15

# ucp_tag_recv_info_t
cdef struct TagInfo:
    uint64_t sender_tag
    size_t length

ctypedef void (*Callback)() noexcept nogil
ctypedef void* (*TagSend)(void*, void*, size_t, uint64_t, uint64_t, Callback) noexcept nogil
ctypedef void* (*TagRecv)(
    void*, void*, size_t, uint64_t, uint64_t, uint64_t, Callback
) noexcept nogil
ctypedef void* (*TagProbe)(void*, uint64_t, uint64_t, int, TagInfo*) noexcept nogil
ctypedef int8_t (*Status)(void*) noexcept nogil
ctypedef int8_t (*GetEfd)(void*, int*) noexcept nogil
ctypedef unsigned (*Progress)(void*) noexcept nogil
ctypedef void (*Free)(void*) noexcept nogil
ctypedef void (*Cancel)(void*, void*) noexcept nogil
ctypedef const char* (*Describe)(int8_t) noexcept nogil


cdef void ignore() noexcept nogil:
    pass


cdef void* symbol(library, name) except NULL:
    return <void*><size_t>cast(library[name], c_void_p).value


@cython.final
cdef class UcpLink(Link):
    cdef void* _worker
    cdef void** _endpoints
    cdef uint64_t _rank
    cdef int _events
    cdef Queue _sending, _receiving
    cdef TagSend _tag_send
    cdef TagRecv _tag_recv
    cdef TagProbe _tag_probe
    cdef Status _check_status, _arm
    cdef Progress _progress
    cdef Free _free
    cdef Cancel _cancel
    cdef Describe _describe

    def __init__(self, library, size_t worker, int rank, int size):
        self._worker, self._rank = <void*>worker, rank
        self._endpoints = <void**>calloc(size, sizeof(void*))
        if self._endpoints == NULL:
            raise MemoryError
        self._tag_send = <TagSend>symbol(library, "ucp_tag_send_nb")
        self._tag_recv = <TagRecv>symbol(library, "ucp_tag_recv_nb")
        self._tag_probe = <TagProbe>symbol(library, "ucp_tag_probe_nb")
        self._check_status = <Status>symbol(library, "ucp_request_check_status")
        self._free = <Free>symbol(library, "ucp_request_free")
        self._cancel = <Cancel>symbol(library, "ucp_request_cancel")
        self._progress = <Progress>symbol(library, "ucp_worker_progress")
        self._arm = <Status>symbol(library, "ucp_worker_arm")
        self._describe = <Describe>symbol(library, "ucs_status_string")
        self.error = (<GetEfd>symbol(library, "ucp_worker_get_efd"))(self._worker, &self._events)

    def __dealloc__(self):
        free(self._endpoints)

    def add_endpoint(self, int peer, size_t endpoint):
        self._endpoints[peer] = <void*>endpoint

    # UCX matches on the tag alone, so the sender's rank is mixed into the tag.

    cdef void send(self, Transfer* transfer) noexcept nogil:
        transfer.request = self._tag_send(
            self._endpoints[transfer.peer], transfer.data, transfer.nbytes, BYTES,
            transfer.tag ^ self._rank * SALT, ignore,
        )
        self._track(transfer, &self._sending, &self.sends)

    cdef void receive(self, Transfer* transfer) noexcept nogil:
        transfer.request = self._tag_recv(
            self._worker, transfer.data, transfer.nbytes, BYTES,
            transfer.tag ^ <uint64_t>transfer.peer * SALT, ALL_BITS, ignore,
        )
        self._track(transfer, &self._receiving, &self.receives)

    cdef Py_ssize_t probe(self, int peer, uint64_t tag) noexcept nogil:
        cdef TagInfo info
        if self._tag_probe(self._worker, tag ^ <uint64_t>peer * SALT, ALL_BITS, 0, &info) == NULL:
            return -1
        return info.length

    cdef void _track(self, Transfer* transfer, Queue* queue, int* count) noexcept nogil:
        """Queue the request, or complete the transfer if UCX returned a final status instead."""
        if LOWEST_ERROR <= <intptr_t>transfer.request <= 0:
            self._complete(transfer, <int8_t><intptr_t>transfer.request)
        else:
            count[0] += 1
            push(queue, transfer)

    cdef void _complete(self, Transfer* transfer, int8_t status) noexcept nogil:
        if status:
            self.error, self.peer = status, transfer.peer
            return
        if transfer.reduction != NULL:
            reduce_into(transfer, 0, transfer.data, transfer.nbytes)
        transfer.pending[0] -= 1

    cdef bint progress(self, bint drain) noexcept nogil:
        cdef bint moved = self._progress(self._worker) != 0
        moved |= self._reap(&self._sending, &self.sends)
        return self._reap(&self._receiving, &self.receives) or moved

    cdef bint _reap(self, Queue* queue, int* count) noexcept nogil:
        cdef Transfer* before = NULL
        cdef Transfer* transfer = queue.head
        cdef int8_t status
        cdef int at_first = count[0]
        while transfer != NULL:
            status = self._check_status(transfer.request)
            if status == IN_PROGRESS:
                before = transfer
            else:
                self._free(transfer.request)
                unlink(queue, before, transfer)
                count[0] -= 1
                self._complete(transfer, status)
            transfer = transfer.next
        return count[0] != at_first

    cdef bint prepare_sleep(self, pollfd* watched, bint drain) noexcept nogil:
        watched.fd, watched.events = self._events, POLLIN
        return self._arm(self._worker) == 0

    def describe_failure(self):
        return f"UCX failed with rank {self.peer}: {self._describe(self.error).decode()}"

    def close(self):
        self._release(&self._sending)
        self._release(&self._receiving)

    cdef void _release(self, Queue* queue) noexcept:
        while queue.head != NULL:
            self._cancel(self._worker, queue.head.request)
            self._free(queue.head.request)
            queue.head = queue.head.next
