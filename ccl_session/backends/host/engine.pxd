cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t

from ccl_session.backends.host.kernels cimport ReduceFunction
from ccl_session.backends.host.link cimport Transfer, pollfd
from ccl_session.backends.work cimport AbortSignal

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass


# In the order of steps.StepKind.
cdef enum:
    SEND, SEND_SINGLE_COPY, RECEIVE, RECEIVE_REDUCE_LEFT, RECEIVE_REDUCE_RIGHT
    REDUCE, COPY, WAIT_RECEIVES, WAIT


cdef struct Location:
    int buffer
    size_t offset


cdef struct Step:
    int kind
    int peer
    int slot  # Which of the run's transfers it uses.
    size_t nbytes
    Location out, first, second


# One run of a schedule.
cdef struct Run:
    Run* next
    Step* step
    Step* end
    char* buffers[3]  # In the order of steps.BufferId.
    Transfer* transfers
    ReduceFunction* reduction
    uint64_t tag, send_tag
    int sends, receives  # How many are posted and not yet complete.
    double* finished  # Receives the time of completion, unless it is NULL.
    uint64_t is_complete


@cython.final
cdef class Engine:
    cdef readonly AbortSignal abort_signal
    cdef readonly unsigned long long bytes_sent
    cdef readonly int doorbell
    cdef public int spins
    cdef public object on_thread_start
    cdef object spare_work
    cdef set open_works
    cdef int _rank, _doorbell_reader
    cdef list _owned_links
    cdef PyObject** _by_peer
    cdef PyObject** _links
    cdef PyObject** _busy
    cdef int _link_count, _busy_count
    cdef pollfd* _watched
    cdef Run* _runs
    cdef Run* _last_run
    cdef pthread_mutex_t _mutex
    cdef pthread_cond_t _poll_ended
    cdef uint64_t _contenders, _waiters, _own_sleep_flag
    cdef uint64_t* _sleep_flag
    cdef bint _is_polling, _is_woken, _is_stopped
    cdef PyObject* _failed_link
    cdef object _error, _thread

    cdef int run(self, Run* run) except -1
    cdef int start(self, Run* run) except -1
    cdef int wait(self, Run* run) except -1
    cdef bint test(self, Run* run) except -1

    cdef int _raise_cause(self) except -1
    cdef void _lock(self) noexcept nogil
    cdef void _unlock(self) noexcept nogil
    cdef bint _can_continue(self) noexcept nogil
    cdef void _post(self, Run* run) noexcept nogil
    cdef bint _advance(self, Run* run) noexcept nogil
    cdef void _transfer(self, Run* run, Step* step) noexcept nogil
    cdef bint _progress(self, bint drain) noexcept nogil
    cdef void _advance_all(self) noexcept nogil
    cdef void _unlist_idle_links(self) noexcept nogil
    cdef void _drive(self, Run* run) noexcept nogil
    cdef void _let_others_lock(self) noexcept nogil
    cdef void _sleep(self, bint drain) noexcept nogil
    cdef void _wake_poller(self) noexcept nogil
