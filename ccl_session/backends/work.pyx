"""The compiled base classes through which a call reaches a backend. See work.pyi."""

import copy

cimport numpy as cnp

from ccl_session.errors import CommsError

cnp.import_array()


def clock():
    return now()


cdef char* address(object array) except? NULL:
    """The first byte of a NumPy or CuPy array, or NULL for None."""
    if cnp.PyArray_Check(array):
        return <char*>cnp.PyArray_DATA(<cnp.ndarray>array)
    return NULL if array is None else <char*><size_t>array.data.ptr


cdef class Alarm:
    def __init__(self, on_ring):
        self._on_ring = on_ring

    @property
    def error(self):
        return self._error

    def ring(self, error):
        if self._error is None:
            try:
                self._on_ring(error)
            finally:
                self._error, self.is_rung = error, True

    def silence(self):
        self._error, self.is_rung = None, False

    cpdef int check(self) except -1:
        if self.is_rung:
            raise copy.copy(self._error) if isinstance(self._error, CommsError) else self._error
        return 0


cdef class Ticket:
    pass


cdef class Work:
    cpdef bint test(self) except -1:
        raise NotImplementedError

    cpdef object wait(self):
        raise NotImplementedError


cdef class Schedule:
    cpdef object run(self, Ticket call, object src, object dst):
        raise NotImplementedError

    cpdef Work start(self, Ticket call, object src, object dst):
        raise NotImplementedError
