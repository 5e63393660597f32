from libc.stdint cimport uint64_t

from ccl_session.backends.host.kernels cimport ReduceFunction

cdef extern from "<poll.h>" nogil:
    cdef struct pollfd:
        int fd
        short events, revents
    enum:
        POLLIN, POLLOUT
    int poll(pollfd* fds, unsigned long count, int milliseconds)


cdef enum:
    # The events for which a sleeping rank asks its peers to ring its doorbell.
    WAKE_FOR_DATA = 1
    WAKE_FOR_ROOM = 2


# One message, being sent or received.
cdef struct Transfer:
    Transfer* next
    uint64_t tag
    int peer
    char* data
    size_t nbytes
    size_t offset  # The number of bytes transferred so far.
    # Decremented on completion. NULL for an unexpected message: one that came before its receive.
    int* pending
    void* request  # For the link's private use.
    bint single_copy  # Whether the receiver may read this send directly from the sender's memory.
    # A receive with a reduction stores (message op operand) in out. Links that cannot reduce as the
    # bytes arrive stage the message in data.
    ReduceFunction* reduction
    char* out
    char* operand
    bint operand_is_left


cdef struct Queue:
    Transfer* head
    Transfer* tail


cdef inline void push(Queue* queue, Transfer* transfer) noexcept nogil:
    transfer.next = NULL
    if queue.head == NULL:
        queue.head = transfer
    else:
        queue.tail.next = transfer
    queue.tail = transfer


cdef inline void unlink(Queue* queue, Transfer* before, Transfer* transfer) noexcept nogil:
    if before == NULL:
        queue.head = transfer.next
    else:
        before.next = transfer.next
    if queue.tail == transfer:
        queue.tail = before


cdef inline void reduce_into(Transfer* to, size_t offset, char* data, size_t nbytes) noexcept nogil:
    if to.operand_is_left:
        to.reduction.loop(to.reduction.op, to.out + offset, to.operand + offset, data, nbytes)
    else:
        to.reduction.loop(to.reduction.op, to.out + offset, data, to.operand + offset, nbytes)


cdef class Link:
    cdef int sends, receives  # How many are posted and not yet complete.
    cdef bint is_listed  # Whether it is in the engine's list of busy links.
    cdef int error  # Nonzero after a failure.
    cdef int peer

    # These two post a transfer, and add 1 to sends or receives. When it completes, then or in
    # progress, the link applies a receive's reduction, takes 1 off that count, and decrements
    # transfer.pending[0]. On a failure, it sets error instead.
    cdef void send(self, Transfer* transfer) noexcept nogil
    cdef void receive(self, Transfer* transfer) noexcept nogil
    cdef Py_ssize_t probe(self, int peer, uint64_t tag) noexcept nogil
    cdef bint progress(self, bint drain) noexcept nogil
    cdef bint prepare_sleep(self, pollfd* watched, bint drain) noexcept nogil


cdef class OrderedLink(Link):
    cdef Queue outbox, posted, unexpected
    cdef Transfer* arriving
    cdef bint reduces_in_flight

    cdef bint write(self) noexcept nogil
    cdef void complete_send(self) noexcept nogil
    cdef bint begin_arrival(self, uint64_t tag, size_t nbytes) noexcept nogil
    cdef void consume(self, Transfer* transfer, char* data, size_t nbytes) noexcept nogil
    cdef void complete_receive(self, Transfer* transfer) noexcept nogil
