cdef class NativeComm:
    cdef void* _handle
    cdef readonly int size
    cdef readonly bint blocking
    cdef public bint is_ready
