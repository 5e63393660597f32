# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The choice of each row's nearest centre on a CPU, which NumPy makes one short row at a time."""

from cython cimport floating
from libc.stdint cimport int32_t

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
    #define cloned_void __attribute__((target_clones("avx2", "default"))) void
    #else
    #define cloned_void void
    #endif
    """
    # The return type of a function that is also compiled for AVX2, to be chosen at run time.
    ctypedef void cloned_void

cdef enum:
    STRIP = 256


cdef cloned_void lower(
    const floating *products, floating norm, int32_t centre, floating *least, int32_t *labels,
    Py_ssize_t count,
) noexcept nogil:
    cdef Py_ssize_t row
    cdef floating score, old
    cdef int32_t mask
    for row in range(count):
        score, old = products[row] + norm, least[row]
        # The loop has no branch, so that the compiler vectorises it.
        mask = -<int32_t>(score < old)
        labels[row] = (centre & mask) | (labels[row] & ~mask)
        least[row] = score if score < old else old


def least_scores(const floating[:, ::1] products, const floating[::1] norms, int32_t[::1] labels):
    """Set ``labels[i]`` to the first ``c`` for which ``products[c, i] + norms[c]`` is least."""
    if products.shape[0] != norms.shape[0] or products.shape[1] != labels.shape[0]:
        raise ValueError("products must have a row for each norm and a column for each label")
    cdef floating least[STRIP]
    cdef Py_ssize_t start = 0, count, row
    cdef int32_t centre
    with nogil:
        while start < labels.shape[0]:
            count = min(<Py_ssize_t>STRIP, labels.shape[0] - start)
            for row in range(count):
                least[row], labels[start + row] = products[0, start + row] + norms[0], 0
            for centre in range(1, norms.shape[0]):
                lower(&products[centre, start], norms[centre], centre, least, &labels[start], count)
            start += count
