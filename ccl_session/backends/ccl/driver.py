"""Creating, connecting and aborting one rank's native communicators.

Creation and point-to-point messages use non-blocking communicators. Collectives use blocking ones,
which are fully connected in advance and whose queue is never allowed to fill. So no thread stays
inside the library for long, and every communicator can be aborted from another thread.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref
from itertools import product
from typing import Any

from ccl_session.backends.ccl.binding import (
    INVALID_USAGE,
    NO_COLOR,
    Config,
    Library,
    SimulationInfo,
    UniqueId,
)
from ccl_session.backends.ccl.kernels import BYTE, FLOAT32, OPS
from ccl_session.backends.ccl.launcher import Launcher
from ccl_session.backends.ccl.native_comm import NativeComm
from ccl_session.backends.pacing import pause
from ccl_session.backends.work import AbortSignal, clock

#: The library chooses its algorithm by a call's size, type and operation.
_SIMULATED_BYTES = (8, 1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 28)
#: The function, the element size, and the arguments between the count and the communicator.
_SIMULATED_CALLS = (
    ("ncclAllReduce", 4, (FLOAT32, OPS["sum"])),
    ("ncclAllReduce", 1, (BYTE, OPS["prod"])),  # Network switches cannot reduce this.
    ("ncclReduceScatter", 4, (FLOAT32, OPS["sum"])),
    ("ncclAllGather", 1, (BYTE,)),
    ("ncclBroadcast", 1, (BYTE, 0)),
)
#: A thread that has not left the library after this long is stuck there.
_LEAVE_SECONDS = 0.5
#: An abort that takes longer than this is waiting for another rank on the same host.
_SINGLE_ABORT_SECONDS = 2.0
_FREE_POLL_SECONDS = 0.02


class Driver:
    """Owns one rank's native communicators, and the launcher that calls into them.

    The thread that connects or splits creates communicators. Any thread may call ``abort`` or
    ``revoke``: they start threads of their own, and return at once.
    """

    def __init__(self, library: Library, cupy: Any, abort_signal: AbortSignal) -> None:
        self.library = library
        self.launcher = Launcher(library, cupy, abort_signal)
        self.device = cupy.cuda.Device()
        #: In order of creation, which is the same on all their ranks.
        self._comms: list[NativeComm] = []
        #: The calls that threads are making for native code: each one's start and communicators.
        self._lent_calls: list[tuple[float, Sequence[NativeComm]]] = []
        self._aborter: threading.Thread | None = None
        self._revokers: list[threading.Thread] = []
        self._freeing: threading.Thread | None = None
        self._stopping = threading.Lock()

    def create(self, size: int, rank: int, unique_id: bytes, blocking: bool = False) -> NativeComm:
        comm, config, what = (
            NativeComm(size, blocking),
            Config.make(blocking),
            "ncclCommInitRankConfig",
        )
        self._comms.append(comm)
        with self._setting_up():
            arguments = size, UniqueId.from_buffer_copy(unique_id), rank, byref(config)
            with self._inside(comm):
                status = self.library.api.ncclCommInitRankConfig(byref(comm.variable), *arguments)
            self.library.check(status, what)
            self.launcher.wait_until_ready(comm, what)
        comm.is_ready = True
        return comm

    def split(
        self, parent: NativeComm, color: int, key: int, size: int, blocking: bool = False
    ) -> NativeComm:
        comm, config, what = NativeComm(size, blocking), Config.make(blocking), "ncclCommSplit"
        self._comms.append(comm)
        with self._setting_up():
            arguments = color, key, byref(comm.variable), byref(config)
            with self._inside(parent):
                status = self.library.api.ncclCommSplit(parent.handle, *arguments)
            self.library.check(status, what)
            started = clock()
            self.launcher.wait_until_ready(parent, what)
            while color != NO_COLOR and comm.handle is None:
                pause(clock() - started)
                self.launcher.wait_until_ready(parent, what)
            if color != NO_COLOR:
                self.launcher.wait_until_ready(comm, what)
        comm.is_ready = True
        return comm

    def connect_algorithms(self, comm: NativeComm, pointer: int) -> None:
        """Connect a blocking communicator now, so that the first use of no algorithm blocks.

        A simulated call connects what the real one would, and touches no buffer. Libraries that
        cannot simulate connect everything when they create a communicator.
        """
        api = self.library.api
        if not self.library.has("ncclGroupSimulateEnd"):
            return
        with self._setting_up():
            for nbytes, (name, itemsize, arguments) in product(_SIMULATED_BYTES, _SIMULATED_CALLS):
                with self._inside(comm):
                    api.ncclGroupStart()
                    getattr(api, name)(
                        pointer, pointer, nbytes // itemsize, *arguments, comm.handle, 0
                    )
                    status = api.ncclGroupSimulateEnd(byref(SimulationInfo.make()))
                if status != INVALID_USAGE:  # NCCL_ALGO may leave no algorithm for this call.
                    self.library.check(status, "ncclGroupSimulateEnd")

    def free(self, comms: Sequence[NativeComm], wait_for_peers: Callable[[], None]) -> None:
        """Free communicators that have no work left, together with their other ranks.

        It aborts them, in a thread, because that waits for the host's other ranks without limit.
        """
        # Peers may abort first. Meanwhile the watchdog must not take that for an error.
        with self._setting_up():
            wait_for_peers()
            with self._stopping:
                self.launcher.abort_signal.check()
                self._comms = [comm for comm in self._comms if comm not in comms]
                self._freeing = thread = self._in_thread(lambda: list(map(self._abort, comms)))
            while thread.is_alive():
                self.launcher.abort_signal.check()
                thread.join(_FREE_POLL_SECONDS)

    def adopt(self, comm: NativeComm) -> NativeComm:
        """Own a communicator that native code is about to create."""
        self._comms.append(comm)
        return comm

    @contextmanager
    def lent_call(self, comms: Sequence[NativeComm]) -> Iterator[None]:
        """Enclose a call that any thread makes for native code, so that an abort waits for it."""
        self._lent_calls.append(call := (clock(), comms))
        try:
            self.launcher.abort_signal.check()
            yield
            self.launcher.abort_signal.check()  # An abort may have ended the call.
        finally:
            self._lent_calls.remove(call)

    def longest_lent_call(self) -> float:
        return max((clock() - started for started, _ in list(self._lent_calls)), default=0.0)

    @property
    def _in_lent_calls(self) -> list[NativeComm]:
        return [comm for _, comms in list(self._lent_calls) for comm in comms]

    def check_async_errors(self) -> None:
        """Raise if the library reports that a queued call has failed."""
        for comm in list(self._comms):
            self.launcher.check_state(comm)

    @property
    def has_open_calls(self) -> bool:
        launcher = self.launcher
        return bool(launcher.has_untracked_work or launcher.in_flight or launcher.order.is_busy)

    @property
    def is_stopped(self) -> bool:
        return bool(self._aborter or self._revokers)

    def revoke(self) -> None:
        """Stop all work but keep the handles valid, because external code may be using them."""
        with self._stopping:
            if not self.is_stopped:
                # A communicator that is still being created was never exported, so abort it.
                self._revokers = [
                    self._in_thread(self._revoke if comm.is_ready else self._abort, comm)
                    for comm in self._comms
                ]

    def stop_and_wait(self) -> None:
        """Revoke, or else abort, and wait briefly. The caller may not release the GIL again."""
        if self.library.has("ncclCommRevoke"):
            self.revoke()
        deadline = clock() + _SINGLE_ABORT_SECONDS
        for thread in self._revokers or [self.abort()]:
            thread.join(max(deadline - clock(), 0))

    def abort(self) -> threading.Thread:
        """Abort and free every communicator in a new thread, and return that thread.

        The abort signal must be set. Stuck kernels end as soon as the thread begins, but the thread
        ends only when the other ranks of this host abort too. Only the fabric's ``close`` joins it.
        """
        with self._stopping:
            self._aborter = self._aborter or self._in_thread(self._abort_all)
            return self._aborter

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        self.launcher.has_untracked_work = True
        yield  # After a failure the flag stays set.
        self.launcher.has_untracked_work = False

    @contextmanager
    def _inside(self, comm: NativeComm) -> Iterator[None]:
        self.launcher.enter(comm)
        try:
            yield
        finally:
            self.launcher.leave()
        self.launcher.abort_signal.check()  # An abort may have ended the call.

    def _abort_all(self) -> None:
        for revoker in self._revokers:
            revoker.join()
        if self._freeing is not None and not self.library.aborts_concurrently:
            self._freeing.join(_SINGLE_ABORT_SECONDS)
        # Two passes: aborting a parent ends its split, which may produce a new handle just then.
        for _ in range(2):
            threads = []
            for comm in self._abort_order():
                threads.append(self._in_thread(self._abort, comm))
                if not self.library.aborts_concurrently:
                    # Limit the wait: ranks that begin with different communicators would deadlock.
                    threads[-1].join(_SINGLE_ABORT_SECONDS)
            for thread in threads:
                thread.join()
        if self._freeing is not None:
            self._freeing.join()

    def _abort_order(self) -> list[NativeComm]:
        """Put the stuck communicator first, as an abort waits for all communicators' kernels."""
        stuck = self.launcher.in_flight.oldest_comm or self.launcher.entered
        stuck = stuck or next(iter(self._in_lent_calls), None)
        comms = [comm for comm in self._comms if comm.handle or comm is stuck]
        return sorted(comms, key=lambda comm: comm is not stuck)

    def _abort(self, comm: NativeComm) -> None:
        # A call on a single rank can block only behind another communicator's kernel, which is
        # about to end.
        has_left = self._wait_until_left(comm, _LEAVE_SECONDS if comm.size > 1 else float("inf"))
        if not has_left and self.library.has("ncclCommRevoke") and not self._revokers:
            self._revoke(comm)  # Try this before freeing a communicator that a thread is using.
            self._wait_until_left(comm, _LEAVE_SECONDS)
        self.library.api.ncclCommAbort(comm.take_handle())

    def _revoke(self, comm: NativeComm) -> None:
        if comm.is_ready and comm.handle:
            self.library.api.ncclCommRevoke(comm.handle, 0)

    def _wait_until_left(self, comm: NativeComm, seconds: float) -> bool:
        """Wait until no thread is in the library with ``comm``. Return False on a timeout."""
        deadline = clock() + seconds
        while self.launcher.entered is comm or comm in self._in_lent_calls:
            if clock() >= deadline:
                return False
            time.sleep(0.001)
        return True

    def _in_thread(self, function: Callable[..., object], *args: object) -> threading.Thread:
        def run() -> None:
            self.device.use()
            function(*args)

        thread = threading.Thread(target=run, name="ccl-session-abort", daemon=True)
        thread.start()
        return thread
