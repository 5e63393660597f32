"""The life of one rank's native communicators: creating them, launching on them, aborting them.

Communicators are non-blocking, so no thread stays inside the library for long. That is what makes
it legal to abort them from another thread.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from ccl_session.backends.ccl.binding import IN_PROGRESS, NO_COLOR, Config, Library, UniqueId
from ccl_session.backends.ccl.flights import Flights
from ccl_session.backends.pacing import SPIN_SECONDS, yield_core
from ccl_session.backends.protocol import Action, Alarm, Array, Ticket

#: A function of the library, and its arguments up to the communicator and the stream.
Launch = tuple[Any, tuple[int, ...]]


class Driver:
    def __init__(self, library: Library, cupy: Any, alarm: Alarm) -> None:
        self.library = library
        self.alarm = alarm
        self.flights = Flights(cupy)
        self.current_stream = cupy.cuda.get_current_stream
        self.device = cupy.cuda.Device()
        #: One thread at a time may be in the library.
        self.lock = threading.Lock()
        #: Whether the library may have work of which ``flights`` knows nothing.
        self.unsettled = False
        self._comms: list[tuple[c_void_p, int]] = []
        self._aborter: threading.Thread | None = None
        self._revokers: list[threading.Thread] = []
        self._stopping = threading.Lock()

    def create(self, size: int, rank: int, unique_id: bytes, blocking: bool = False) -> c_void_p:
        comm, config = c_void_p(), Config.make(blocking)
        self.unsettled = True
        with self.lock:
            self.alarm.check()
            self._comms.append((comm, size))
            status = self.library.api.ncclCommInitRankConfig(
                byref(comm), size, UniqueId.from_buffer_copy(unique_id), rank, byref(config)
            )
        self.settle(comm, "ncclCommInitRankConfig", status)
        return comm

    def split(self, parent: c_void_p, color: int, key: int, size: int) -> c_void_p:
        comm, config = c_void_p(), Config.make()
        self.unsettled = True
        with self.lock:
            self.alarm.check()
            # A thread of the library writes the handle later, so it must stay alive.
            self._comms.append((comm, size))
            status = self.library.api.ncclCommSplit(parent, color, key, byref(comm), byref(config))
        self.settle(parent, "ncclCommSplit", status, lambda: color == NO_COLOR or bool(comm))
        if comm:
            self.settle(comm, "ncclCommSplit")
        return comm

    def launch(
        self, call: Ticket | None, comm: c_void_p, size: int, launches: Sequence[Launch]
    ) -> None:
        """Queues the launches as one, on the current stream. The backend's own have no call."""
        if not launches:
            return
        library, stream = self.library, self.current_stream()
        name = launches[0][0].__name__
        self.flights.queue_behind_last(stream)
        self.unsettled = True
        with self.lock:
            self.alarm.check()
            if len(launches) == 1:
                function, args = launches[0]
                library.check(function(*args, comm, stream.ptr), name)
            else:
                with library.group():
                    for function, args in launches:
                        library.check(function(*args, comm, stream.ptr), function.__name__)
        self._wait_until_queued(comm, name)
        if size > 1:
            self.flights.add(call, stream)  # It can block behind another thread's copy.
        self.unsettled = False

    def prepare_lone_allreduce(self, comm: c_void_p, count: int, type_: int, op: int) -> Action:
        """With one rank there is no peer to wait for, and nothing to keep track of."""
        # Without argtypes, ctypes converts nothing, which is a third of a call's cost.
        allreduce, pointer = self.library.api["ncclAllReduce"], c_void_p.from_param
        size, current_stream, lock = c_size_t.from_param(count), self.current_stream, self.lock

        def action(call: Ticket, src: Array, dst: Array) -> None:
            source = pointer(src.data.ptr)
            target = source if dst is src else pointer(dst.data.ptr)
            stream = pointer(current_stream().ptr)
            with lock:
                status = allreduce(source, target, size, type_, op, comm, stream)
            if status:
                self.settle(comm, "ncclAllReduce", status)

        return action

    def look_for_errors(self) -> None:
        """A failed operation never completes; only its communicator's state tells."""
        if self.lock.acquire(blocking=False):
            try:
                if not (self.is_stopped or self.unsettled):
                    for comm, _ in self._comms:
                        if comm:
                            self.library.check(self.library.state(comm), "a queued call")
            finally:
                self.lock.release()

    @property
    def is_stopped(self) -> bool:
        return bool(self._aborter or self._revokers)

    def revoke(self) -> None:
        """Stops all work but keeps the handles, which foreign code may still be using."""
        with self._stopping:
            if not self.is_stopped:
                revoke = self.library.api.ncclCommRevoke
                self._revokers = [self._aside(revoke, comm, 0) for comm, _ in self._comms if comm]

    def abort(self) -> threading.Thread:
        """Frees every communicator, in a thread of its own. The alarm must have rung."""
        with self._stopping:
            self._aborter = self._aborter or self._aside(self._abort)
            return self._aborter

    def _abort(self) -> None:
        for revoker in self._revokers:
            revoker.join()
        # A one-rank call copies in the caller's thread, and can block there behind a stuck
        # kernel of another communicator.
        if not self.lock.acquire(timeout=1):
            self._abort_together([comm for comm, size in self._comms if size > 1])
            self.lock.acquire()
        try:
            self._abort_together([comm for comm, _ in self._comms])
            # Aborting a parent ends its split, which may have produced a handle just then.
            self._abort_together([comm for comm, _ in self._comms])
        finally:
            self.lock.release()

    def _abort_together(self, comms: list[c_void_p]) -> None:
        """One after another, an abort would wait for the next one's stuck kernel."""
        threads = []
        for comm in filter(None, comms):
            handle, comm.value = comm.value, None
            threads.append(self._aside(self.library.api.ncclCommAbort, handle))
        for thread in threads:
            thread.join()

    def _aside(self, function: Callable[..., object], *args: object) -> threading.Thread:
        def run() -> None:
            self.device.use()
            function(*args)

        thread = threading.Thread(target=run, name="ccl-session-abort", daemon=True)
        thread.start()
        return thread

    def settle(
        self, comm: c_void_p, what: str, status: int = 0, ready: Callable[[], bool] = lambda: True
    ) -> None:
        """Waits until the library has queued what it was asked for."""
        self.library.check(status, what)
        self._wait_until_queued(comm, what, ready)
        self.unsettled = False

    def _wait_until_queued(
        self, comm: c_void_p, what: str, ready: Callable[[], bool] = lambda: True
    ) -> None:
        start = time.perf_counter()
        while True:
            with self.lock:
                self.alarm.check()
                state = self.library.state(comm)
            self.library.check(state, what)
            if state != IN_PROGRESS and ready():
                return
            waited = time.perf_counter() - start
            if waited < SPIN_SECONDS:
                yield_core()
            else:
                time.sleep(min(waited / 16, 0.002))
