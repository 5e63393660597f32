# out = left op right, over nbytes. out may be either operand.
ctypedef void (*Loop)(int op, void* out, void* left, void* right, size_t nbytes) noexcept nogil


cdef struct ReduceFunction:
    Loop loop
    int op


cdef class HostKernel:
    cdef ReduceFunction reduction
    cdef readonly Py_ssize_t itemsize
