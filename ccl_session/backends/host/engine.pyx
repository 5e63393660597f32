"""The progress loop that advances all of a rank's schedules. See engine.pyi.

A thread never waits for the engine's lock while it holds the GIL, so the holder of the lock may
safely take the GIL.
"""

import copy
import os
import threading

cimport cython
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.time cimport nanosleep, timespec
from posix.unistd cimport read, write

from ccl_session.backends.host.atomics cimport (
    atomic_add, cpu_relax, full_fence, load_acquire, store_release,
)
from ccl_session.backends.host.link cimport POLLIN, WAKE_FOR_DATA, WAKE_FOR_ROOM, Link, poll
from ccl_session.backends.work cimport now

from ccl_session.backends.protocol import LinkBrokenError

cdef extern from "<pthread.h>" nogil:
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_broadcast(pthread_cond_t*)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

# Sleeping and waking take longer than most replies, so a waiting thread polls this long first.
cdef double POLL_SECONDS = 0.0005
# The background thread polls more briefly, because it competes with the job for a core.
cdef double BACKGROUND_POLL_SECONDS = 0.00005
# After being idle this long, a rank also reads messages for which no receive is posted. Their
# sender may be blocked on them, and be the rank that this one is waiting for.
cdef double DRAIN_SECONDS = 0.005

cdef enum:
    # The longest sleep between checks of the abort signal.
    MAX_SLEEP_MILLISECONDS = 10
    # The background thread looks for work this often, so that starting a call wakes no thread.
    TICK_NANOSECONDS = 250_000
    IDLE_TICKS = 200
    # A link may yield only one message in each pass, and a busy peer must not hold a drain up.
    DRAIN_PASSES = 64


cdef inline char* locate(Run* run, Location location) noexcept nogil:
    return run.buffers[location.buffer] + location.offset


@cython.final
cdef class Engine:
    def __cinit__(self, int rank, int size, AbortSignal abort_signal):
        self._rank, self.abort_signal = rank, abort_signal
        self.open_works, self._owned_links = set(), []
        self._sleep_flag = &self._own_sleep_flag
        self._by_peer = <PyObject**>calloc(3 * size, sizeof(PyObject*))
        self._watched = <pollfd*>calloc(size + 1, sizeof(pollfd))
        if self._by_peer == NULL or self._watched == NULL:
            raise MemoryError
        self._links, self._busy = self._by_peer + size, self._by_peer + 2 * size
        pthread_mutex_init(&self._mutex, NULL)
        pthread_cond_init(&self._poll_ended, NULL)
        self._doorbell_reader, self.doorbell = os.pipe()
        os.set_blocking(self._doorbell_reader, False)
        os.set_blocking(self.doorbell, False)

    def __dealloc__(self):
        free(self._by_peer)
        free(self._watched)

    def __enter__(self):
        with nogil:
            self._lock()

    def __exit__(self, *exc_info):
        self._wake_poller()
        self._unlock()

    def set_links(self, links):
        cdef int peer
        with self:
            for peer, link in links.items():
                self._by_peer[peer] = <PyObject*><Link?>link
                if link not in self._owned_links:
                    self._owned_links.append(link)
            # A link that was replaced stays open, but is no longer polled.
            in_use = {<size_t>self._by_peer[peer] for peer in range(self._links - self._by_peer)}
            self._link_count = 0
            for pointer in in_use - {0}:
                self._links[self._link_count] = <PyObject*><size_t>pointer
                self._link_count += 1
            self._unlist_idle_links()

    def share_sleep_flag(self, size_t address):
        with self:
            self._sleep_flag = <uint64_t*>address

    def drain(self):
        cdef int passes = 0
        with nogil:
            self._lock()
            while passes < DRAIN_PASSES and self._can_continue() and self._progress(True):
                passes += 1
            self._unlock()
        if not self._can_continue():
            self._raise_cause()

    def probe(self, int peer, uint64_t tag):
        cdef Py_ssize_t nbytes = -1
        with nogil:
            self._lock()
            if not self._is_stopped and self._by_peer[peer] != NULL:
                nbytes = (<Link>self._by_peer[peer]).probe(peer, tag)
            self._unlock()
        return None if nbytes < 0 else nbytes

    def fail(self, error):
        with self:
            if not self._is_stopped:
                self._error, self._is_stopped = error, True

    def close(self):
        with self:
            links, self._owned_links = self._owned_links, None
            self._is_stopped = True
            self._wake_poller()
            with nogil:
                while self._is_polling:
                    pthread_cond_wait(&self._poll_ended, &self._mutex)
            if links is not None:
                if self._error is None and self._failed_link != NULL:
                    self._error = LinkBrokenError((<Link>self._failed_link).describe_failure())
                self._failed_link, self._runs = NULL, NULL
                for link in links:
                    link.close()
                os.close(self._doorbell_reader)
                os.close(self.doorbell)
        thread = self._thread
        if thread is not None and thread.is_alive():
            thread.join()

    def release_buffers(self):
        self.open_works.clear()
        self.spare_work = None

    cdef int run(self, Run* run) except -1:
        with nogil:
            self._lock()
            self._post(run)
            if not run.is_complete:
                self._drive(run)
            self._unlock()
        return 0 if run.is_complete else self._raise_cause()

    cdef int start(self, Run* run) except -1:
        with nogil:
            self._lock()
            self._post(run)
            self._unlock()
        if self._is_stopped:
            self._raise_cause()
        if self._thread is None and not load_acquire(&run.is_complete):
            self._thread = threading.Thread(
                target=self._serve, name="ccl-session-progress", daemon=True
            )
            self._thread.start()
        return 0

    cdef int wait(self, Run* run) except -1:
        if not load_acquire(&run.is_complete):
            with nogil:
                self._lock()
                self._drive(run)
                self._unlock()
        return 0 if run.is_complete else self._raise_cause()

    cdef bint test(self, Run* run) except -1:
        if not load_acquire(&run.is_complete):
            with nogil:
                # If the lock is taken, another thread is driving.
                if pthread_mutex_trylock(&self._mutex) == 0:
                    while not run.is_complete and self._can_continue() and self._progress(False):
                        pass
                    self._unlock()
        if load_acquire(&run.is_complete):
            return True
        return self._raise_cause() if self._is_stopped else False

    def _serve(self):
        """Drive the runs that nobody waits for, and end once there have been none for a while."""
        cdef int idle_ticks
        cdef timespec tick = timespec(0, 0)
        if self.on_thread_start is not None:
            self.on_thread_start()
        while True:
            idle_ticks = 0
            with nogil:
                while idle_ticks < IDLE_TICKS and self._can_continue():
                    tick.tv_nsec = TICK_NANOSECONDS * (16 if self._is_polling else 1)
                    nanosleep(&tick, NULL)
                    idle_ticks = idle_ticks + 1 if self._runs == NULL else 0
                    if self._runs != NULL and not load_acquire(&self._waiters):
                        self._lock()
                        self._drive(NULL)
                        self._unlock()
            # Decide under the GIL, so that start() either sees no thread or its run is seen here.
            if self._runs == NULL or not self._can_continue():
                self._thread = None
                return

    cdef int _raise_cause(self) except -1:
        self.abort_signal.check()
        if self._error is not None:
            raise copy.copy(self._error)
        if self._failed_link != NULL:
            raise LinkBrokenError((<Link>self._failed_link).describe_failure())
        raise LinkBrokenError("the connections have been closed, or a call on them was cut short")

    cdef void _lock(self) noexcept nogil:
        if pthread_mutex_trylock(&self._mutex):
            atomic_add(&self._contenders, 1)
            pthread_mutex_lock(&self._mutex)
            atomic_add(&self._contenders, -1)

    cdef void _unlock(self) noexcept nogil:
        pthread_mutex_unlock(&self._mutex)

    cdef bint _can_continue(self) noexcept nogil:
        return not (self._is_stopped or self.abort_signal.is_set)

    cdef void _post(self, Run* run) noexcept nogil:
        if self._is_stopped:
            return
        if not self._advance(run):
            run.next = NULL
            if self._runs == NULL:
                self._runs = run
            else:
                self._last_run.next = run
            self._last_run = run
        self._wake_poller()

    cdef bint _advance(self, Run* run) noexcept nogil:
        """Take steps until one has to wait. Return whether the run is complete."""
        cdef Step* step
        while run.step != run.end:
            step = run.step
            if self._is_stopped:
                return False
            if step.kind >= WAIT_RECEIVES:
                if run.receives or (step.kind == WAIT and run.sends):
                    return False
            elif step.kind == COPY:
                if locate(run, step.out) != locate(run, step.first):
                    memcpy(locate(run, step.out), locate(run, step.first), step.nbytes)
            elif step.kind == REDUCE:
                run.reduction.loop(
                    run.reduction.op, locate(run, step.out), locate(run, step.first),
                    locate(run, step.second), step.nbytes,
                )
            else:
                self._transfer(run, step)
            run.step += 1
        if run.finished != NULL:
            run.finished[0] = now()
        store_release(&run.is_complete, True)
        return True

    cdef void _transfer(self, Run* run, Step* step) noexcept nogil:
        cdef PyObject* link = self._by_peer[step.peer]
        cdef Transfer* transfer = run.transfers + step.slot
        transfer.peer, transfer.nbytes, transfer.offset = step.peer, step.nbytes, 0
        transfer.data, transfer.reduction = locate(run, step.first), NULL
        if step.kind <= SEND_SINGLE_COPY:
            transfer.single_copy = step.kind == SEND_SINGLE_COPY
            transfer.tag, transfer.pending = run.send_tag, &run.sends
            run.sends += 1
            if step.peer != self._rank:
                self.bytes_sent += step.nbytes
            (<Link>link).send(transfer)
        else:
            if step.kind != RECEIVE:
                transfer.reduction = run.reduction
                transfer.out, transfer.operand = locate(run, step.out), locate(run, step.second)
                transfer.operand_is_left = step.kind == RECEIVE_REDUCE_RIGHT
            transfer.tag, transfer.pending = run.tag, &run.receives
            run.receives += 1
            (<Link>link).receive(transfer)
        if (<Link>link).error:
            self._failed_link, self._is_stopped = link, True
        elif not (<Link>link).is_listed and ((<Link>link).sends or (<Link>link).receives):
            (<Link>link).is_listed = True
            self._busy[self._busy_count] = link
            self._busy_count += 1

    cdef bint _progress(self, bint drain) noexcept nogil:
        cdef PyObject** links = self._links if drain else self._busy
        cdef bint moved = False
        cdef int i
        for i in range(self._link_count if drain else self._busy_count):
            moved |= (<Link>links[i]).progress(drain)
            if (<Link>links[i]).error:
                self._failed_link, self._is_stopped = links[i], True
                return True
        if moved:
            self._advance_all()
            self._unlist_idle_links()
            self._wake_poller()
        return moved

    cdef void _advance_all(self) noexcept nogil:
        cdef Run** place = &self._runs
        cdef Run* following
        self._last_run = NULL
        while place[0] != NULL:
            following = place[0].next  # Once a run is complete, its owner may free it.
            if self._advance(place[0]):
                place[0] = following
            else:
                self._last_run = place[0]
                place = &place[0].next

    cdef void _unlist_idle_links(self) noexcept nogil:
        cdef int i, kept = 0
        for i in range(self._busy_count):
            if (<Link>self._busy[i]).sends or (<Link>self._busy[i]).receives:
                self._busy[kept] = self._busy[i]
                kept += 1
            else:
                (<Link>self._busy[i]).is_listed = False
        self._busy_count = kept

    cdef void _drive(self, Run* run) noexcept nogil:
        """Make progress until the run is complete. If it is NULL, until another thread waits."""
        cdef double idle, idle_since = 0
        cdef int spins = 0
        cdef bint drain = False
        if run != NULL:
            self._waiters += 1
        while self._can_continue():
            if load_acquire(&self._contenders):
                self._let_others_lock()
            if self._is_stopped or (run != NULL and run.is_complete):
                break
            if run == NULL and (self._runs == NULL or self._waiters):
                break
            if self._progress(drain):
                idle_since, spins = 0, 0
            elif spins < self.spins:
                spins += 1
                cpu_relax()
            elif idle_since == 0:
                idle_since = now()
            else:
                idle = now() - idle_since
                drain = drain or idle > DRAIN_SECONDS
                if idle < (POLL_SECONDS if run != NULL else BACKGROUND_POLL_SECONDS):
                    sched_yield()  # The rank being waited for may need this very core.
                else:
                    self._sleep(drain)
        if run != NULL:
            self._waiters -= 1
            # Stop if the run is abandoned: links still point into it, and peers have only part of
            # its messages.
            self._is_stopped |= not run.is_complete

    cdef void _let_others_lock(self) noexcept nogil:
        self._unlock()
        while load_acquire(&self._contenders):
            sched_yield()
        self._lock()

    cdef void _sleep(self, bint drain) noexcept nogil:
        """Block until progress may be possible. One thread polls, and any others wait for it."""
        cdef PyObject** links = self._links if drain else self._busy
        cdef uint64_t reasons = WAKE_FOR_DATA
        cdef int i, count = 1
        cdef bint is_idle
        cdef char rings[64]
        if self._is_polling:
            pthread_cond_wait(&self._poll_ended, &self._mutex)
            return
        for i in range(self._busy_count):
            if (<Link>self._busy[i]).sends:
                reasons |= WAKE_FOR_ROOM
        store_release(self._sleep_flag, reasons)
        full_fence()
        is_idle = not self._progress(drain)
        self._watched[0] = pollfd(self._doorbell_reader, POLLIN, 0)
        for i in range(self._link_count if drain else self._busy_count):
            self._watched[count] = pollfd(-1, 0, 0)
            is_idle = is_idle and (<Link>links[i]).prepare_sleep(self._watched + count, drain)
            count += self._watched[count].fd >= 0
        if is_idle:
            self._is_polling, self._is_woken = True, False
            self._unlock()
            poll(self._watched, count, MAX_SLEEP_MILLISECONDS)
            self._lock()
            self._is_polling = False
            if self._watched[0].revents and read(self._doorbell_reader, rings, sizeof(rings)) < 0:
                pass  # Nothing is lost if the pipe was empty.
            pthread_cond_broadcast(&self._poll_ended)
        store_release(self._sleep_flag, 0)

    cdef void _wake_poller(self) noexcept nogil:
        """Wake the thread in poll(), as what it waits for may have happened or changed."""
        if self._is_polling and not self._is_woken:
            self._is_woken = True
            if write(self.doorbell, b"", 1) < 0:
                pass  # If the pipe is full, the poller wakes anyway.
