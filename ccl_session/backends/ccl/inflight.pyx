"""The calls that are queued on the GPU and not yet known to be complete. See inflight.pyi."""

from gc import get_count, get_threshold

cimport cython

from ccl_session.backends.work cimport now

from ccl_session.backends.garbage import collector_pause


@cython.final
@cython.no_gc
cdef class QueuedCall:
    pass


@cython.final
cdef class InFlightCalls:
    def __init__(self, EventPool events):
        self.calls, self._events = [], events

    def __len__(self):
        return len(self.calls)

    cdef QueuedCall add(self, CallHeader call, NativeComm comm, object stream, object held):
        """Add the call just launched on the stream, and keep ``held`` alive until it completes."""
        cdef QueuedCall queued = QueuedCall.__new__(QueuedCall)
        queued.call, queued.comm, queued.stream, queued.held = call, comm, stream, held
        queued.event = self._events.record(stream.ptr)
        queued.since = now()
        self.calls.append(queued)
        if len(self.calls) == 1:
            collector_pause.update(self)
        if get_count()[0] > get_threshold()[0]:
            collector_pause.collect_if_due()
        return queued

    cdef int queue_behind_last(self, object stream) except -1:
        """Make the stream wait for the last call.

        Kernels of different communicators can deadlock if they run concurrently.
        """
        cdef QueuedCall last
        cdef Event event
        if self.calls:
            last = self.calls[-1]
            if last.stream is not stream:
                event = last.event
                event.make_wait(stream.ptr)
        return 0

    cpdef int reap(self) except -1:
        cdef QueuedCall first
        cdef Event event
        while self.calls:
            first = self.calls[0]
            event = first.event
            if not event.is_complete():
                break
            if first.event is not None:  # Otherwise another thread has reaped it meanwhile.
                del self.calls[0]
                self._last_completion = now()
                first.event = None
                first.stream = first.held = None
                if not self.calls:
                    collector_pause.update(self)
        return 0

    def clear(self):
        self.calls = []
        collector_pause.update(self)

    @property
    def oldest_comm(self):
        cdef QueuedCall queued
        for queued in self.calls:
            if queued.comm is not None:
                return queued.comm

    def snapshot(self):
        cdef QueuedCall queued
        cdef list calls = [queued for queued in self.calls[:] if queued.call is not None]
        if not calls:
            return [], 0.0
        queued = calls[0]
        since = max(queued.since, self._last_completion)
        return [queued.call for queued in calls], since
