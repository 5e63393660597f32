"""Launches calls in order, on the right streams. See schedules.pyi."""

from functools import partial
from threading import Lock

cimport cython
from libc.stdint cimport uint64_t

from ccl_session.backends.ccl.events cimport Event
from ccl_session.backends.ccl.inflight cimport QueuedCall
from ccl_session.backends.ccl.launcher cimport Batch, Launcher
from ccl_session.backends.ccl.order cimport LaunchOrder
from ccl_session.backends.work cimport Schedule, CallHeader, Work, now

from ccl_session.backends.ccl.memory import CrossStreamAllocator
from ccl_session.backends.composite import SerialQueue

cdef enum:
    PER_THREAD_STREAM = 2  # In CUDA and HIP. It means a different stream in each thread.

#: The communication streams of closed fabrics, each with the allocator that guards its memory.
cdef dict _spare_by_device = {}


@cython.final
cdef class Streams:
    cdef readonly Launcher launcher
    cdef readonly object allocator
    cdef object cuda, device, current, communication, helper, pooled_memory

    def __init__(self, Launcher launcher, cupy):
        self.launcher, self.cuda, self.device = launcher, cupy.cuda, cupy.cuda.Device()
        self.current = cupy.cuda.get_current_stream
        try:
            self.communication, self.allocator = _spare_by_device[self.device.id].pop()
        except (KeyError, IndexError):
            self.communication = cupy.cuda.Stream(non_blocking=True)
            self.allocator = CrossStreamAllocator(cupy)
        self.helper = SerialQueue()
        self.pooled_memory = cupy.cuda.memory.PooledMemory

    def release(self, cupy):
        if self.communication.ptr:
            spare = _spare_by_device.setdefault(self.device.id, [])
            spare.append((self.communication, self.allocator))
            self.communication, self.allocator = cupy.cuda.Stream.null, CrossStreamAllocator(cupy)

    cpdef int synchronize(self) except -1:
        self.current().synchronize()
        return self.launcher.abort_signal.check()  # An abort ends the wait without an error.


cdef class GpuSchedule(Schedule):
    cdef Streams streams
    cdef Launcher launcher
    cdef bint blocks_host

    cdef object launch(self, CallHeader call, object src, object dst):
        """Queue the call for the current stream, and return its result."""
        raise NotImplementedError

    cdef int launch_started(self, GpuWork work) except -1:
        """Queue the call on the communication stream, and fill in the work."""
        raise NotImplementedError

    cdef int prepare(self, GpuWork work, object stream) except -1:
        """Record, in the caller's thread, the events that the work must wait for."""
        work.prerequisites = [self.launcher.events.record(stream.ptr)]
        return 0

    cdef bint may_block(self) except -1:
        return True

    cpdef object run(self, CallHeader call, object src, object dst):
        cdef LaunchOrder order = self.launcher.order
        if order.is_held_here():  # This is one round of a composite call.
            result = self.launch(call, src, dst)
        else:
            order.acquire()
            try:
                result = self.launch(call, src, dst)
            finally:
                order.release()
        if self.blocks_host:
            self.streams.synchronize()
        return result

    cpdef Work start(self, CallHeader call, object src, object dst):
        cdef LaunchOrder order = self.launcher.order
        cdef uint64_t ticket = order.take_ticket()
        cdef GpuWork work
        try:
            work = GpuWork.__new__(GpuWork)
            work.schedule, work.call, work.src, work.dst = self, call, src, dst
            self.prepare(work, self.streams.current())
            if not order.is_due(ticket) or self.may_block():
                work.launching = Lock()
                work.launching.acquire()
        except BaseException:
            order.when_due(ticket, (<object>order).release)
            raise
        if work.launching is None:
            work.launch()
        else:
            order.when_due(ticket, partial(self.streams.helper.submit, work.launch_in_helper))
        return work


@cython.final
cdef class GpuWork(Work):
    cdef GpuSchedule schedule
    cdef CallHeader call
    cdef object src, dst, result, error
    cdef object launching  # A lock, held until the helper thread is done with this work.
    cdef list prerequisites  # Events.
    cdef list reclaimed, consumers  # See CrossStreamAllocator.
    cdef QueuedCall queued

    cdef int launch(self) except -1:
        cdef LaunchOrder order = self.schedule.launcher.order
        cdef Event event
        order.claim()
        try:
            self.schedule.launcher.abort_signal.check()
            for event in self.prerequisites:
                event.make_wait(self.schedule.streams.communication.ptr)
            self.prerequisites = self.reclaimed = None
            self.schedule.launch_started(self)
            self.call.finished = now()
            self.src = self.dst = None
        finally:
            order.release()
        return 0

    def launch_in_helper(self):
        try:
            self.schedule.streams.device.use()
            self.launch()
        except BaseException as error:
            self.error = error
            self.schedule.launcher.abort_signal.set(error)  # Other ranks are waiting for this call.
        finally:
            launching, self.launching = self.launching, None
            launching.release()

    cdef int check(self) except -1:
        self.schedule.launcher.abort_signal.check()  # An aborted call completes, with wrong data.
        if self.error is not None:
            raise self.error
        return 0

    cpdef bint test(self) except -1:
        cdef bint is_complete = False
        if self.launching is None and self.error is None:
            self.schedule.launcher.in_flight.reap()
            is_complete = self.queued.event is None
        self.check()
        return is_complete

    cpdef object wait(self):
        cdef Streams streams = self.schedule.streams
        cdef Event event
        launching = self.launching
        if launching is not None:
            with launching:
                pass
        self.check()
        stream, event = streams.current(), self.queued.event
        if event is not None:
            event.make_wait(stream.ptr)
        if self.consumers is not None:
            # Other threads cannot refer to a per-thread stream, but the null stream waits for it.
            is_per_thread = <size_t>stream.ptr == PER_THREAD_STREAM
            self.consumers.append(streams.cuda.Stream.null if is_per_thread else stream)
        if self.schedule.blocks_host:
            streams.synchronize()
        return self.result


@cython.final
cdef class NativeSchedule(GpuSchedule):
    cdef Batch batch
    cdef size_t copy_from, copy_to, copy_bytes

    def __init__(self, Streams streams, Batch batch, copy=(0, 0, 0)):
        self.streams, self.launcher, self.batch = streams, streams.launcher, batch
        self.copy_from, self.copy_to, self.copy_bytes = copy

    cdef object launch(self, CallHeader call, object src, object dst):
        stream = self.streams.current()
        if <size_t>stream.ptr != PER_THREAD_STREAM:
            self.launch_on(stream, call, src, dst)
            return None
        # A non-blocking communicator launches from a thread of its own, in which the per-thread
        # stream is a different one. So use the communication stream.
        own = self.streams.communication
        self.launcher.events.order(stream.ptr, own.ptr)
        self.launch_on(own, call, src, dst, True)
        self.launcher.events.order(own.ptr, stream.ptr)

    cdef int launch_started(self, GpuWork work) except -1:
        stream = self.streams.communication
        work.queued = self.launch_on(stream, work.call, work.src, work.dst, True)
        return 0

    cdef bint may_block(self) except -1:
        cdef Batch batch = self.batch
        return (batch.has_peers and not batch.comm.blocking) or not self.launcher.has_room(batch)

    cdef QueuedCall launch_on(self, stream, CallHeader call, src, dst, bint hold=False):
        # The library does not use a buffer that this rank lacks, but may check its pointer.
        source = (dst if src is None else src)
        target = (src if dst is None else dst)
        cdef char* from_ = NULL
        cdef char* to = NULL
        if source is not None:
            from_ = self.address(source, &hold)
            to = from_ if target is source else self.address(target, &hold)
        if self.copy_bytes:
            runtime = self.streams.cuda.runtime
            runtime.memcpyAsync(
                <size_t>to + self.copy_to,
                <size_t>from_ + self.copy_from,
                self.copy_bytes,
                runtime.memcpyDefault,
                stream.ptr,
            )
        held = (src, dst) if hold else None
        return self.launcher.launch(call, self.batch, from_, to, stream, held)

    cdef char* address(self, array, bint* hold) except? NULL:
        """Return the array's address, and set ``hold`` if it must be kept until the call is done.

        Memory from CuPy's pool need not be kept, because the pool reuses it in stream order.
        Keeping it too would tie up the results of all calls by which the host is ahead of the GPU.
        """
        memory = array.data
        if type(memory.mem) is not self.streams.pooled_memory:
            hold[0] = True
        return <char*><size_t>memory.ptr


@cython.final
cdef class BarrierSchedule(GpuSchedule):
    cdef NativeSchedule allreduce
    cdef object token

    def __init__(self, NativeSchedule allreduce, token):
        self.streams, self.launcher = allreduce.streams, allreduce.launcher
        self.allreduce, self.token, self.blocks_host = allreduce, token, True

    cdef object launch(self, CallHeader call, object src, object dst):
        return self.allreduce.launch(call, self.token, self.token)

    cdef int launch_started(self, GpuWork work) except -1:
        work.src = work.dst = self.token
        return self.allreduce.launch_started(work)

    cdef bint may_block(self) except -1:
        return self.allreduce.may_block()


@cython.final
cdef class GpuCompositeSchedule(GpuSchedule):
    cdef object rounds

    def __init__(self, Streams streams, rounds):
        self.streams, self.launcher, self.rounds = streams, streams.launcher, rounds

    cdef object launch(self, CallHeader call, object src, object dst):
        return self.rounds(call, src, dst)

    cdef int prepare(self, GpuWork work, object stream) except -1:
        work.reclaimed, consumers = self.streams.allocator.reclaim()
        pointers = {stream.ptr, *[consumer.ptr for consumer in consumers]}
        work.prerequisites = [self.launcher.events.record(pointer) for pointer in pointers]
        work.consumers = []
        return 0

    cdef int launch_started(self, GpuWork work) except -1:
        stream, held = self.streams.communication, (self.rounds, work.src, work.dst)
        with stream, self.streams.allocator.for_consumers(work.consumers):
            work.result = self.rounds(work.call, work.src, work.dst)
        self.launcher.in_flight.queue_behind_last(stream)
        work.queued = self.launcher.in_flight.add(work.call, None, stream, held)
        return 0
