"""The variable that holds an ``ncclComm_t``. See native_comm.pyi."""

from ctypes import c_void_p

cimport cython


@cython.final
cdef class NativeComm:
    def __init__(self, int size, bint blocking):
        self.size, self.blocking = size, blocking

    @property
    def handle(self):
        return <size_t>self._handle or None

    @property
    def variable(self):
        return c_void_p.from_address(<size_t>&self._handle)

    def take_handle(self):
        handle, self._handle = <size_t>self._handle, NULL
        return handle or None
