cimport cython
from libc.stdint cimport uint64_t

from ccl_session.backends.work cimport CallHeader


@cython.final
cdef class CallStats:
    cdef public long long calls, bytes
    cdef public double seconds


@cython.final
cdef class History:
    cdef readonly long long count
    cdef readonly uint64_t digest

    cpdef void add(self, uint64_t fingerprint) noexcept


@cython.final
cdef class Signature:
    cdef readonly str name, terms
    cdef readonly tuple end
    cdef readonly object parties
    cdef readonly uint64_t fingerprint
    cdef readonly CallStats stats
    cdef public Signature nonblocking
    cdef dict _job
    cdef History _history


@cython.final
cdef class Call(CallHeader):
    cdef readonly Signature signature
    cdef readonly long long number, nbytes
    cdef readonly object code
    cdef readonly int offset
    cdef readonly double started, waiting_since
    cdef readonly unsigned long thread
    cdef readonly Call partner


cdef class Recorder:
    cdef public unsigned long owner
    cdef public dict histories
    cdef Call _wait  # The call of the first waiting thread. Most calls thus avoid the list.
    cdef list _other_waits
    cdef list _ring
    cdef Py_ssize_t _next

    cdef Call begin(self, Signature signature, long long nbytes)
    cdef int enter(self, Call call, double since) except -1
    cdef double leave(self, Call call) except -1
