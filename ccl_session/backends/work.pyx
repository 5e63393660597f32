"""The compiled base classes through which a call reaches a backend. See work.pyi."""

import copy

cimport numpy as cnp

from ccl_session.errors import CommsError

cnp.import_array()


def clock():
    return now()


cdef char* address(object array) except? NULL:
    """Return the address of a NumPy or CuPy array's data, or NULL for None."""
    if cnp.PyArray_Check(array):
        return <char*>cnp.PyArray_DATA(<cnp.ndarray>array)
    return NULL if array is None else <char*><size_t>array.data.ptr


cdef class AbortSignal:
    def __init__(self, on_abort):
        self._on_abort = on_abort

    @property
    def error(self):
        return self._error

    def set(self, error):
        if self._error is None:
            try:
                self._on_abort(error)
            finally:
                self._error, self.is_set = error, True

    def clear(self):
        self._error, self.is_set = None, False

    cpdef int check(self) except -1:
        if self.is_set:
            raise copy.copy(self._error) if isinstance(self._error, CommsError) else self._error
        return 0


cdef class CallHeader:
    pass


cdef class Work:
    cpdef bint test(self) except -1:
        raise NotImplementedError

    cpdef object wait(self):
        raise NotImplementedError


cdef class Schedule:
    cpdef object run(self, CallHeader call, object src, object dst):
        raise NotImplementedError

    cpdef Work start(self, CallHeader call, object src, object dst):
        raise NotImplementedError
