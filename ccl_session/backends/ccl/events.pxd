cdef class Event:
    cdef EventPool _pool
    cdef object _pointer

    cdef bint is_complete(self) except -1
    cdef int make_wait(self, object stream) except -1


cdef class EventPool:
    cdef list _spare
    cdef object _runtime, _record, _query, _wait

    cdef Event record(self, object stream)
    cpdef int order(self, object first, object then) except -1
