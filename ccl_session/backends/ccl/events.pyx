"""GPU events that are reused and never destroyed. See events.pyi. Streams are given as pointers."""

cimport cython

from ccl_session.errors import CommsError

cdef enum:
    NOT_READY = 600  # In CUDA and HIP.

cdef dict _spare_by_device = {}


@cython.final
@cython.no_gc
cdef class Event:
    """A recorded event. It returns to its pool only when nothing refers to it any more."""

    def __dealloc__(self):
        if self._pointer is not None:
            self._pool._spare.append(self._pointer)

    cdef bint is_complete(self) except -1:
        cdef int status = self._pool._query(self._pointer)
        if status and status != NOT_READY:
            raise CommsError(f"the GPU failed with runtime error {status} while a call was queued")
        return not status

    cdef int make_wait(self, object stream) except -1:
        self._pool._wait(stream, self._pointer)
        return 0


@cython.final
@cython.no_gc
cdef class EventPool:
    def __init__(self, cupy):
        self._runtime = runtime = cupy.cuda.runtime
        self._record, self._query = runtime.eventRecord, runtime.eventQuery
        self._wait = runtime.streamWaitEvent
        self._spare = _spare_by_device.setdefault(cupy.cuda.Device().id, [])

    cdef Event record(self, object stream):
        cdef Event event = Event.__new__(Event)
        event._pool = self
        if self._spare:
            event._pointer = self._spare.pop()
        else:
            event._pointer = self._runtime.eventCreateWithFlags(self._runtime.eventDisableTiming)
        self._record(event._pointer, stream)
        return event

    cpdef int order(self, object first, object then) except -1:
        return 0 if first == then else self.record(first).make_wait(then)
