"""Calls into NCCL or RCCL through function pointers. See launcher.pyi."""

from ctypes import c_void_p, cast

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc

from ccl_session.backends.work cimport now

from ccl_session.backends.pacing import pause

#: The library blocks its caller at about 1,000 queued calls, and each one slows an abort.
MAX_IN_FLIGHT = 16

cdef Py_ssize_t max_in_flight = MAX_IN_FLIGHT

cdef enum:
    IN_PROGRESS = 7
    HOST_SCALAR = 1

#: In the order of ``Function``.
_NAMES = (
    "ncclAllReduce", "ncclReduceScatter", "ncclReduce", "ncclBroadcast", "ncclAllGather",
    "ncclSend", "ncclRecv", "ncclGroupStart", "ncclGroupEnd", "ncclCommGetAsyncError",
    "ncclRedOpCreatePreMulSum", "ncclRedOpDestroy",
)

ctypedef int (*AllGather)(void*, void*, size_t, int, void*, void*) noexcept nogil
ctypedef int (*Collective)(void*, void*, size_t, int, int, void*, void*) noexcept nogil
ctypedef int (*Reduce)(void*, void*, size_t, int, int, int, void*, void*) noexcept nogil
ctypedef int (*PointToPoint)(void*, size_t, int, int, void*, void*) noexcept nogil
ctypedef int (*GroupCall)() noexcept nogil
ctypedef int (*GetAsyncError)(void*, int*) noexcept nogil
ctypedef int (*CreatePreMulSum)(int*, char*, int, int, void*) noexcept nogil
ctypedef int (*DestroyOp)(int, void*) noexcept nogil


@cython.final
cdef class Batch:
    def __init__(self, NativeComm comm, operations, bytes scalar=None):
        operations = [operation for operation in operations if operation.elements]
        self.comm, self.scalar, self.length = comm, scalar, len(operations)
        self.has_peers = comm.size > 1 and self.length
        self.name = operations[0].function if operations else ""
        self.operations = <PackedOp*>PyMem_Malloc(self.length * sizeof(PackedOp))
        if self.operations == NULL:
            raise MemoryError
        for i, (name, src_offset, dst_offset, count, type_code, op, peer) in enumerate(operations):
            self.operations[i] = PackedOp(
                _NAMES.index(name), src_offset, dst_offset, count, type_code, op, peer
            )

    def __dealloc__(self):
        PyMem_Free(self.operations)


cdef inline bint failed(int status) noexcept nogil:
    return status != 0 and status != IN_PROGRESS


cdef int call_one(
    void* function, PackedOp* o, char* src, char* dst, int op, void* comm, void* stream
) noexcept nogil:
    src, dst = src + o.src_offset, dst + o.dst_offset
    if o.function == ALL_REDUCE or o.function == REDUCE_SCATTER:
        return (<Collective>function)(src, dst, o.count, o.type, op, comm, stream)
    if o.function == REDUCE:
        return (<Reduce>function)(src, dst, o.count, o.type, op, o.peer, comm, stream)
    if o.function == BROADCAST:
        return (<Collective>function)(src, dst, o.count, o.type, o.peer, comm, stream)
    if o.function == ALL_GATHER:
        return (<AllGather>function)(src, dst, o.count, o.type, comm, stream)
    cdef char* buffer = src if o.function == SEND else dst
    return (<PointToPoint>function)(buffer, o.count, o.type, o.peer, comm, stream)


@cython.final
cdef class Launcher:
    def __init__(self, library, cupy, AbortSignal abort_signal):
        self._library, self.abort_signal = library, abort_signal
        self._one_comm_at_a_time = not library.aborts_concurrently
        self.order, self.events = LaunchOrder(), EventPool(cupy)
        self.in_flight = InFlightCalls(self.events)
        for i, name in enumerate(_NAMES):
            self._functions[i] = <void*><size_t>cast(getattr(library.api, name), c_void_p).value

    cpdef int enter(self, NativeComm comm) except -1:
        # The GIL is held between the check and the store, so an abort cannot miss this thread.
        self.abort_signal.check()
        self.entered = comm
        return 0

    cpdef void leave(self) noexcept:
        self.entered = None

    cdef bint has_room(self, Batch batch) except -1:
        cdef QueuedCall queued
        cdef bint must_be_alone = self._one_comm_at_a_time and batch.has_peers
        if len(self.in_flight.calls) < max_in_flight and not must_be_alone:
            return True
        self.in_flight.reap()
        if must_be_alone:
            for queued in self.in_flight.calls:
                if queued.comm is not None and queued.comm is not batch.comm:
                    return False
        return len(self.in_flight.calls) < max_in_flight

    cdef QueuedCall launch(self, CallHeader call, Batch batch, char* src, char* dst, stream, held):
        """Queue a batch. Return its in-flight entry, or None if it has no peers and no ``held``."""
        cdef double started
        cdef QueuedCall queued = None
        cdef bint is_listed = batch.has_peers or held is not None
        if held is not None:
            self.in_flight.reap()  # Earlier calls may be holding much memory.
        if is_listed:
            if not self.has_room(batch):
                started = now()
                while not self.has_room(batch):
                    self.abort_signal.check()
                    pause(now() - started)
            self.in_flight.queue_behind_last(stream)
        self.abort_signal.check()
        self.has_untracked_work = True
        if batch.length:
            self._enqueue(batch, src, dst, <void*><size_t>stream.ptr)
        if is_listed:  # Recording the event can block behind another thread's copy.
            queued = self.in_flight.add(call, batch.comm if batch.has_peers else None, stream, held)
        self.has_untracked_work = False
        return queued

    cdef int _enqueue(self, Batch batch, char* src, char* dst, void* stream) except -1:
        cdef NativeComm comm = batch.comm
        cdef int status, op = batch.operations[0].op
        if batch.scalar is not None:
            self.enter(comm)
            status = (<CreatePreMulSum>self._functions[<int>CREATE_PREMUL_SUM])(
                &op, batch.scalar, batch.operations[0].type, HOST_SCALAR, comm._handle
            )
            self.leave()
            self._library.check(status, "ncclRedOpCreatePreMulSum")
        self.enter(comm)
        with nogil:
            status = self._call(batch, src, dst, op, stream)
        self.leave()
        if status or (batch.has_peers and not comm.blocking):
            self.abort_signal.check()  # An abort may have caused the status.
            self._library.check(status, batch.name)
            self.wait_until_ready(comm, batch.name)
        if batch.scalar is not None:  # After a failure the op is freed with its communicator.
            self.enter(comm)
            status = (<DestroyOp>self._functions[<int>DESTROY_OP])(op, comm._handle)
            self.leave()
            self._library.check(status, "ncclRedOpDestroy")
        return 0

    cdef int _call(self, Batch batch, char* src, char* dst, int op, void* stream) noexcept nogil:
        cdef void* comm = batch.comm._handle
        cdef PackedOp* o = batch.operations
        cdef int i, end, status
        if batch.length == 1:
            return call_one(self._functions[<int>o.function], o, src, dst, op, comm, stream)
        status = (<GroupCall>self._functions[<int>GROUP_START])()
        if failed(status):
            return status
        for i in range(batch.length):
            o = batch.operations + i
            status = call_one(self._functions[<int>o.function], o, src, dst, op, comm, stream)
            if failed(status):
                break
        # An open NCCL group is thread-local state, so it must be closed after an error too.
        end = (<GroupCall>self._functions[<int>GROUP_END])()
        return status if failed(status) else end

    cpdef int wait_until_ready(self, NativeComm comm, str what) except -1:
        cdef GetAsyncError get_state = <GetAsyncError>self._functions[<int>GET_ASYNC_ERROR]
        cdef double started = now()
        cdef int status, state = 0
        while True:
            self.enter(comm)
            with nogil:
                status = get_state(comm._handle, &state)
            self.leave()
            status = status or state
            if status != IN_PROGRESS:
                if status:
                    self._library.check(status, what)
                return 0
            pause(now() - started)

    def check_state(self, NativeComm comm):
        cdef GetAsyncError get_state = <GetAsyncError>self._functions[<int>GET_ASYNC_ERROR]
        cdef int status, state = 0
        # Holding the GIL keeps other threads from entering the library. The query returns at once,
        # because the library has no work to join.
        if not (self.has_untracked_work or self.abort_signal.is_set) and comm._handle != NULL:
            status = get_state(comm._handle, &state)
            self._library.check(status or state, "a queued call")
