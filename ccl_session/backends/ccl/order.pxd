from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint64_t


cdef class LaunchOrder:
    cdef uint64_t _issued, _serving
    cdef unsigned long _owner
    cdef dict _waiting

    cdef uint64_t take_ticket(self) noexcept
    cdef bint is_due(self, uint64_t ticket) noexcept
    cdef int when_due(self, uint64_t ticket, object callback) except -1
    cdef void claim(self) noexcept
    cpdef int acquire(self) except -1
    cpdef int release(self) except -1

    cdef inline bint is_held_here(self) noexcept:
        return self._owner == <unsigned long>PyThread_get_thread_ident()
