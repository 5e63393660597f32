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
    # What a sleeping rank wants its doorbell rung for.
    WAKE_FOR_DATA = 1
    WAKE_FOR_ROOM = 2


# One message, being sent or received.
cdef struct Transfer:
    Transfer* next
    uint64_t tag
    int peer
    char* data
    size_t nbytes
    size_t offset  # How much has moved.
    int* pending  # Decremented on completion. NULL for a message that came before its receive.
    void* request  # The link's own.
    bint single_copy  # The receiver of this send may read it from the sender's own memory.
    # A receive with a reduction combines the message with operand, into out. Links that cannot
    # do so on the way use data as their staging space.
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
    cdef int sends, receives  # Posted, and not complete.
    cdef bint is_listed  # Among the engine's busy links.
    cdef int error  # Not 0 after a failure.
    cdef int peer

    cdef void send(self, Transfer* transfer) noexcept nogil
    cdef void receive(self, Transfer* transfer) noexcept nogil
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
