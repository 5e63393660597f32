from ccl_session.backends.ccl.events cimport EventPool
from ccl_session.backends.ccl.inflight cimport InFlightCalls, QueuedCall
from ccl_session.backends.ccl.native_comm cimport NativeComm
from ccl_session.backends.ccl.order cimport LaunchOrder
from ccl_session.backends.work cimport AbortSignal, CallHeader


cdef enum Function:
    ALL_REDUCE, REDUCE_SCATTER, REDUCE, BROADCAST, ALL_GATHER, SEND, RECV
    GROUP_START, GROUP_END, GET_ASYNC_ERROR, CREATE_PREMUL_SUM, DESTROY_OP, FUNCTIONS


cdef struct PackedOp:
    Function function
    size_t src_offset, dst_offset, count
    int type, op, peer


cdef class Batch:
    cdef NativeComm comm
    cdef PackedOp* operations
    cdef int length
    cdef bint has_peers
    cdef bytes scalar
    cdef str name


cdef class Launcher:
    cdef readonly AbortSignal abort_signal
    cdef readonly LaunchOrder order
    cdef readonly EventPool events
    cdef readonly InFlightCalls in_flight
    cdef readonly NativeComm entered
    cdef public bint has_untracked_work
    cdef object _library
    cdef bint _one_comm_at_a_time
    cdef void* _functions[<int>FUNCTIONS]

    cpdef int enter(self, NativeComm comm) except -1
    cpdef void leave(self) noexcept
    cdef bint has_room(self, Batch batch) except -1
    cdef QueuedCall launch(self, CallHeader call, Batch batch, char* src, char* dst, stream, held)
    cdef int _enqueue(self, Batch batch, char* src, char* dst, void* stream) except -1
    cdef int _call(self, Batch batch, char* src, char* dst, int op, void* stream) noexcept nogil
    cpdef int wait_until_ready(self, NativeComm comm, str what) except -1
