from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef inline double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef char* address(object array) except? NULL


cdef class AbortSignal:
    cdef bint is_set  # Readable by loops that run without the GIL.
    cdef object _error
    cdef object _on_abort

    cpdef int check(self) except -1


cdef class CallHeader:
    cdef public uint64_t tag
    cdef public uint64_t send_tag
    cdef public double finished


cdef class Work:
    cpdef bint test(self) except -1
    cpdef object wait(self)


cdef class Schedule:
    cpdef object run(self, CallHeader call, object src, object dst)
    cpdef Work start(self, CallHeader call, object src, object dst)
