"""The order in which one rank's calls are launched. See order.pyi.

The GIL guards the counters: nothing between reading and writing them runs Python code.
"""

from threading import Lock

cimport cython


@cython.final
cdef class LaunchOrder:
    def __init__(self):
        self._waiting = {}

    @property
    def is_busy(self):
        return self._serving != self._issued

    cdef uint64_t take_ticket(self) noexcept:
        """Take the next ticket. This allocates nothing, so no finalizer can switch threads."""
        self._issued += 1
        return self._issued - 1

    cdef bint is_due(self, uint64_t ticket) noexcept:
        return self._serving == ticket

    cdef int when_due(self, uint64_t ticket, object callback) except -1:
        """Call back, in any thread, once all earlier tickets have been released."""
        if self._serving == ticket:
            callback()
        else:
            self._waiting[ticket] = callback
        return 0

    cdef void claim(self) noexcept:
        """Make the calling thread the holder of the ticket that is due."""
        self._owner = PyThread_get_thread_ident()

    cpdef int acquire(self) except -1:
        cdef uint64_t ticket = self.take_ticket()
        if self._serving != ticket:
            due = Lock()
            due.acquire()
            self.when_due(ticket, due.release)
            try:
                due.acquire()
            # Interrupted by a signal. Later tickets must not wait for this one.
            except BaseException:
                self.when_due(ticket, (<object>self).release)
                raise
        self.claim()
        return 0

    cpdef int release(self) except -1:
        self._owner = 0
        self._serving += 1
        if self._waiting:
            callback = self._waiting.pop(self._serving, None)
            if callback is not None:
                callback()
        return 0
