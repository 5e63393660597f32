"""A list of steps in the form that the engine runs, and the memory of each run."""

cimport cython
from libc.stdlib cimport calloc, free, malloc

from ccl_session.backends.host.engine cimport (
    RECEIVE_REDUCE_RIGHT, WAIT, Engine, Location, Run, Step,
)
from ccl_session.backends.host.kernels cimport HostKernel
from ccl_session.backends.host.link cimport Transfer
from ccl_session.backends.work cimport Schedule, CallHeader, Work, address

cdef enum:
    LINE = 64


cdef int set_location(Location* location, span) except -1:
    if span is not None:
        location.buffer, location.offset = span[0], span[1]
    return 0


@cython.final
cdef class HostSchedule(Schedule):
    cdef Engine engine
    cdef HostKernel kernel
    cdef Step* steps
    cdef size_t count, transfers_bytes, scratch_bytes

    def __init__(self, Engine engine, steps, size_t scratch_bytes, HostKernel kernel):
        cdef Step* step
        cdef int slot = 0, slots = 0
        self.engine, self.kernel, self.scratch_bytes = engine, kernel, scratch_bytes
        self.steps = <Step*>calloc(len(steps) + 1, sizeof(Step))
        if self.steps == NULL:
            raise MemoryError
        for kind, peer, nbytes, out, first, second in steps:
            step = self.steps + self.count
            step.kind, step.peer, step.slot, step.nbytes = kind, peer, slot, nbytes
            set_location(&step.out, out)
            set_location(&step.first, first)
            set_location(&step.second, second)
            slot = 0 if step.kind == WAIT else slot + (step.kind <= RECEIVE_REDUCE_RIGHT)
            slots = max(slots, slot)
            self.count += 1
        self.transfers_bytes = slots * sizeof(Transfer)

    def __dealloc__(self):
        free(self.steps)

    cpdef object run(self, CallHeader call, object src, object dst):
        cdef Engine engine = self.engine
        cdef HostWork work = <HostWork>engine.spare_work
        engine.spare_work = None
        if work is None:
            work = HostWork.__new__(HostWork)
        work.prepare(self, call, src, dst)
        try:
            engine.run(&work.run)
        except BaseException:
            engine.open_works.add(work)
            raise
        work.release()
        engine.spare_work = work

    cpdef Work start(self, CallHeader call, object src, object dst):
        cdef HostWork work = HostWork.__new__(HostWork)
        work.prepare(self, call, src, dst)
        work.run.finished = &call.finished
        self.engine.open_works.add(work)
        self.engine.start(&work.run)
        return work


@cython.final
cdef class HostWork(Work):
    """One run and the memory that it points to. The engine keeps it until a wait succeeds."""

    cdef Run run
    cdef HostSchedule schedule
    cdef object call, src, dst
    cdef char* memory
    cdef size_t capacity

    def __dealloc__(self):
        free(self.memory)

    cdef int prepare(self, HostSchedule schedule, CallHeader call, src, dst) except -1:
        cdef Run* run = &self.run
        cdef size_t needed = schedule.transfers_bytes + LINE + schedule.scratch_bytes
        if needed > self.capacity:
            free(self.memory)
            self.memory, self.capacity = <char*>malloc(needed), 0
            if self.memory == NULL:
                raise MemoryError
            self.capacity = needed
        self.schedule, self.call, self.src, self.dst = schedule, call, src, dst
        run.step, run.end = schedule.steps, schedule.steps + schedule.count
        run.transfers = <Transfer*>self.memory
        run.buffers[0], run.buffers[1] = address(src), address(dst)
        run.buffers[2] = <char*>((<size_t>self.memory + schedule.transfers_bytes | LINE - 1) + 1)
        run.reduction = NULL if schedule.kernel is None else &schedule.kernel.reduction
        run.tag, run.send_tag, run.is_complete = call.tag, call.send_tag, False
        return 0

    cdef void release(self) noexcept:
        self.schedule = self.call = self.src = self.dst = None

    cpdef bint test(self) except -1:
        return self.schedule.engine.test(&self.run)

    cpdef object wait(self):
        self.schedule.engine.wait(&self.run)
        self.schedule.engine.open_works.discard(self)
