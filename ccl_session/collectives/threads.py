"""Which threads may communicate: the running job's, or between jobs one guest at a time."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread, get_ident
from types import FrameType
from typing import TypeVar

from ccl_session.collectives.recorder import Recorder
from ccl_session.errors import CommsError

_T = TypeVar("_T")
#: Threads that a job may cause to start, but that never run its code.
_SERVICE_THREADS = ("ccl-session", "Dask-", "Profile", "fsspecIO", "tqdm_monitor")
#: Python's name for a thread that it did not start, such as PyTorch's for autograd.
_FOREIGN_THREAD = "Dummy-"


class JobThreads:
    """``is_outsider`` says whether the calling thread is known to do other work than a job's."""

    def __init__(self, recorder: Recorder, is_outsider: Callable[[], bool]) -> None:
        self._recorder = recorder
        self._is_outsider = is_outsider
        self._pid = os.getpid()
        self._turn = threading.Lock()
        self._changed = threading.Condition()
        self._is_job_running = False
        self._before_job: frozenset[Thread] = frozenset()
        self._last_started: weakref.WeakSet[Thread] = weakref.WeakSet()
        #: Threads that jobs have started, or in which they have called.
        self._of_jobs: weakref.WeakSet[Thread] = weakref.WeakSet()
        #: Threads whose calls were not meant for the running job, whichever that is.
        self._strangers: weakref.WeakSet[Thread] = weakref.WeakSet()
        #: How many threads beside the owner are inside a call.
        self.calling = 0
        _instances.add(self)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Make the calling thread the owner."""
        with self._turn:
            self._recorder.owner = get_ident()
            self._last_started.clear()
            try:
                yield
            finally:
                self._recorder.owner = 0

    def run_job(self, function: Callable[[], _T]) -> _T:
        """Admit other threads beside the owner while the function runs."""
        self._before_job = frozenset(threading.enumerate())
        self._is_job_running = True
        try:
            return function()
        finally:
            with self._changed:
                self._is_job_running = False
                self._last_started = weakref.WeakSet(set(threading.enumerate()) - self._before_job)
                self._of_jobs |= self._last_started

    def disown_leftovers(self) -> None:
        """After a failure: what the job's threads call later would mix into another job's calls."""
        self._strangers |= {t for t in self._last_started if not t.name.startswith(_FOREIGN_THREAD)}

    def note_guest(self) -> None:
        if threading.current_thread() not in self._of_jobs:
            self._strangers.add(threading.current_thread())

    def enter(self) -> bool:
        """Count the calling thread as inside a call, if it belongs to the running job."""
        if os.getpid() != self._pid:
            raise CommsError(
                "a forked process cannot use its parent's handle; communicate in the job itself"
            )
        thread = threading.current_thread()
        with self._changed:
            if not self._is_job_running or thread in self._strangers or self._is_outsider():
                return False
            self._of_jobs.add(thread)
            self.calling += 1
        return True

    def leave(self) -> None:
        with self._changed:
            self.calling -= 1
            self._changed.notify_all()

    def wait_for_calls(self) -> None:
        """Wait until other threads have left their calls, which the abort signal ends if need be."""
        with self._changed:
            self._changed.wait_for(lambda: not self.calling)

    def may_call(self) -> set[int | None]:
        """Return the owner, and the other threads of jobs that have anything to do."""
        # A variable that held the frames would be in a cycle, and keep the job's arrays alive.
        idle = {ident for ident, frame in sys._current_frames().items() if _is_idle_in_pool(frame)}
        return {self._recorder.owner} | {
            thread.ident
            for thread in (threading.enumerate() if self._is_job_running else ())
            if (thread in self._of_jobs or thread not in self._before_job)
            and thread not in self._strangers
            and not thread.name.startswith(_SERVICE_THREADS)
            and thread.ident not in idle
        }


def _is_idle_in_pool(frame: FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") == ThreadPoolExecutor.__module__
        and frame.f_code.co_name == "_worker"
    )


_instances: weakref.WeakSet[JobThreads] = weakref.WeakSet()


def _disown_after_fork() -> None:
    for threads in _instances:
        threads._recorder.owner = 0


os.register_at_fork(after_in_child=_disown_after_fork)
