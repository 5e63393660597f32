"""The interface between the engine and a connection, and the matching of messages by tag.

The engine calls all the C methods with its lock held, and without the GIL.
"""

import os

from libc.errno cimport ENOMEM
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

cdef extern from "<errno.h>":
    enum:
        EBADMSG


cdef Transfer* take(Queue* queue, uint64_t tag) noexcept nogil:
    cdef Transfer* before = NULL
    cdef Transfer* transfer = queue.head
    while transfer != NULL and transfer.tag != tag:
        before, transfer = transfer, transfer.next
    if transfer != NULL:
        unlink(queue, before, transfer)
    return transfer


cdef void discard(Transfer* unexpected) noexcept nogil:
    free(unexpected.data)
    free(unexpected)


cdef class Link:
    cdef void send(self, Transfer* transfer) noexcept nogil:
        pass

    cdef void receive(self, Transfer* transfer) noexcept nogil:
        pass

    cdef Py_ssize_t probe(self, int peer, uint64_t tag) noexcept nogil:
        """Return the size of the message that a receive would match now, or -1 if none would."""
        return -1

    cdef bint progress(self, bint drain) noexcept nogil:
        """Transfer what is possible without blocking, and return whether anything moved.

        Without ``drain``, a link reads only while a receive is posted, so that later messages can
        go straight to their buffers.
        """
        return False

    cdef bint prepare_sleep(self, pollfd* watched, bint drain) noexcept nogil:
        """Set the descriptor to poll during a sleep, if any. Return False if there is work now."""
        return True

    def describe_failure(self):
        why = "a message has another size than its receive"
        return f"the connection to rank {self.peer} failed: " + (
            why if self.error == EBADMSG else os.strerror(self.error)
        )

    def close(self):
        pass


cdef class OrderedLink(Link):
    """Carries the messages of one peer, one after another."""

    cdef void send(self, Transfer* transfer) noexcept nogil:
        self.sends += 1
        push(&self.outbox, transfer)
        # Earlier sends belong to other runs, which only progress() may complete.
        if self.sends == 1:
            self.write()

    cdef bint write(self) noexcept nogil:
        """Write from the outbox without blocking, and return whether anything moved."""
        return False

    cdef void complete_send(self) noexcept nogil:
        self.outbox.head.pending[0] -= 1
        self.outbox.head = self.outbox.head.next
        self.sends -= 1

    cdef void receive(self, Transfer* transfer) noexcept nogil:
        cdef Transfer* unexpected = take(&self.unexpected, transfer.tag)
        self.receives += 1
        if unexpected == NULL:
            push(&self.posted, transfer)
            return
        if unexpected.nbytes != transfer.nbytes:
            self.error = EBADMSG
        else:
            self.consume(transfer, unexpected.data, unexpected.offset)
            if self.arriving == unexpected:
                self.arriving = transfer
            else:
                self.complete_receive(transfer)
        discard(unexpected)

    cdef Py_ssize_t probe(self, int peer, uint64_t tag) noexcept nogil:
        cdef Transfer* transfer = self.unexpected.head
        while transfer != NULL and transfer.tag != tag:
            transfer = transfer.next
        return -1 if transfer == NULL else <Py_ssize_t>transfer.nbytes

    cdef bint begin_arrival(self, uint64_t tag, size_t nbytes) noexcept nogil:
        """Match the next message to a receive, or buffer it. Return False on failure."""
        cdef Transfer* transfer = take(&self.posted, tag)
        if transfer == NULL:
            transfer = <Transfer*>calloc(1, sizeof(Transfer))
            if transfer != NULL:
                transfer.tag, transfer.nbytes = tag, nbytes
                transfer.data = <char*>malloc(nbytes + 1)
                push(&self.unexpected, transfer)
            if transfer == NULL or transfer.data == NULL:
                self.error = ENOMEM
        elif transfer.nbytes != nbytes:
            self.error = EBADMSG
        self.arriving = transfer
        return not self.error

    cdef void consume(self, Transfer* transfer, char* data, size_t nbytes) noexcept nogil:
        if transfer.reduction != NULL and self.reduces_in_flight:
            reduce_into(transfer, transfer.offset, data, nbytes)
        elif nbytes:
            memcpy(transfer.data + transfer.offset, data, nbytes)
        transfer.offset += nbytes

    cdef void complete_receive(self, Transfer* transfer) noexcept nogil:
        if self.arriving == transfer:
            self.arriving = NULL
        if transfer.pending != NULL:
            if transfer.reduction != NULL and not self.reduces_in_flight:
                reduce_into(transfer, 0, transfer.data, transfer.nbytes)
            transfer.pending[0] -= 1
            self.receives -= 1

    def close(self):
        cdef Transfer* unexpected
        while self.unexpected.head != NULL:
            unexpected = self.unexpected.head
            self.unexpected.head = unexpected.next
            discard(unexpected)


cdef class LoopbackLink(OrderedLink):
    cdef bint progress(self, bint drain) noexcept nogil:
        cdef Transfer* transfer = self.outbox.head
        if transfer == NULL:
            return False
        if self.begin_arrival(transfer.tag, transfer.nbytes):
            self.consume(self.arriving, transfer.data, transfer.nbytes)
            self.complete_receive(self.arriving)
            self.complete_send()
        return True
