# A CsrBlock as C pointers. They are valid as long as the block is.

from libc.stdint cimport int32_t, int64_t

cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void* address)

cdef struct Csr:
    const int64_t* indptr
    const int32_t* indices
    const double* weights  # NULL if there are none.
    int64_t height
    int64_t width


cdef inline Csr as_csr(block) except *:
    cdef const int64_t[::1] indptr = block.indptr
    cdef const int32_t[::1] indices = block.indices
    cdef const double[::1] weights = block.weights
    cdef Csr csr
    csr.indptr = &indptr[0]
    csr.indices = &indices[0] if indices.shape[0] else NULL
    csr.weights = &weights[0] if weights is not None and weights.shape[0] else NULL
    csr.height = indptr.shape[0] - 1
    csr.width = block.width
    return csr
