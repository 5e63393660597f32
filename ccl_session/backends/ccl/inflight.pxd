from ccl_session.backends.ccl.events cimport Event, EventPool
from ccl_session.backends.ccl.native_comm cimport NativeComm
from ccl_session.backends.work cimport CallHeader


cdef class QueuedCall:
    cdef CallHeader call
    cdef NativeComm comm  # None if the call involves no other rank.
    cdef object stream, held
    cdef double since
    cdef Event event  # None once the call is complete.


cdef class InFlightCalls:
    cdef list calls
    cdef EventPool _events
    cdef double _last_completion

    cdef QueuedCall add(self, CallHeader call, NativeComm comm, object stream, object held)
    cdef int queue_behind_last(self, object stream) except -1
    cpdef int reap(self) except -1
