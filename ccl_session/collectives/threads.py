"""Which threads may communicate: the running job's, or between jobs one thread at a time."""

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

from ccl_session.backends.garbage import collector_pause
from ccl_session.collectives.recorder import Recorder
from ccl_session.errors import CommsError

_T = TypeVar("_T")
#: Threads that a job may cause to start, but that never run its code.
_SERVICE_THREADS = ("ccl-session", "Dask-", "Profile", "fsspecIO", "tqdm_monitor")
#: Python's name for a thread that it did not start, such as PyTorch's for autograd.
_FOREIGN_THREAD = "Dummy-"


class JobThreads:
    """Decides which threads may use a rank's communicators. Any thread may ask it.

    One thread at a time is the *owner*, whose calls skip all checks: the job thread during a job,
    and otherwise whichever thread calls through ``local_handle``. While a job's function runs,
    other threads are admitted too, unless they are Dask's or have been excluded.
    """

    def __init__(self, recorder: Recorder, is_dask_thread: Callable[[], bool]) -> None:
        self._recorder = recorder
        self._is_dask_thread = is_dask_thread
        self._pid = os.getpid()
        self._owner_lock = threading.Lock()
        self._changed = threading.Condition()
        self._is_job_running = False
        self._before_job: frozenset[Thread] = frozenset()
        self._started_by_last_job: weakref.WeakSet[Thread] = weakref.WeakSet()
        #: Threads that jobs have started, or in which they have called.
        self._job_threads: weakref.WeakSet[Thread] = weakref.WeakSet()
        #: Threads that no job admits, because their calls are meant for something else.
        self._excluded: weakref.WeakSet[Thread] = weakref.WeakSet()
        #: Threads that failed jobs started. Between jobs too, their peers may never call.
        self._left_behind: weakref.WeakSet[Thread] = weakref.WeakSet()
        #: How many threads other than the owner are inside a call.
        self.calling = 0
        _instances.add(self)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Make the calling thread the owner."""
        with self._owner_lock:
            self._recorder.owner = get_ident()
            self._started_by_last_job.clear()
            try:
                yield
            finally:
                self._recorder.owner = 0

    def run_job(self, function: Callable[[], _T]) -> _T:
        """Call the function, and admit other threads than the owner while it runs."""
        self._before_job = frozenset(threading.enumerate())
        self._is_job_running = True
        try:
            return function()
        finally:
            with self._changed:
                self._is_job_running = False
                self._started_by_last_job = weakref.WeakSet(
                    set(threading.enumerate()) - self._before_job
                )
                self._job_threads |= self._started_by_last_job

    def exclude_leftovers(self) -> None:
        """Exclude a failed job's threads, whose later calls would mix into the next job's."""
        leftovers = {t for t in self._started_by_last_job if not t.name.startswith(_FOREIGN_THREAD)}
        self._excluded |= leftovers
        self._left_behind |= leftovers

    def note_local_handle(self) -> None:
        """Let the calling thread communicate between jobs, which it has asked for."""
        self._left_behind.discard(threading.current_thread())

    def admit_between_jobs(self) -> None:
        """Refuse a failed job's thread, and exclude from later jobs one that no job has used."""
        thread = threading.current_thread()
        if thread in self._left_behind and not self._is_dask_thread():
            raise CommsError(
                "this thread may not communicate: an earlier job left it behind when it failed"
            )
        if thread not in self._job_threads:
            self._excluded.add(thread)

    def enter(self) -> bool:
        """Count the calling thread as inside a call, if it belongs to the running job."""
        if os.getpid() != self._pid:
            raise CommsError(
                "a forked process cannot use its parent's handle; communicate in the job itself"
            )
        thread = threading.current_thread()
        with self._changed:
            if not self._is_job_running or thread in self._excluded or self._is_dask_thread():
                return False
            self._job_threads.add(thread)
            self.calling += 1
        return True

    def leave(self) -> None:
        with self._changed:
            self.calling -= 1
            self._changed.notify_all()

    def wait_for_calls(self) -> None:
        """Wait until other threads have left their calls. An abort or a deadline ends those."""
        with self._changed:
            self._changed.wait_for(lambda: not self.calling)

    def may_call(self) -> set[int | None]:
        """Return the IDs of the threads that may still make a call in this job."""
        # A variable that held the frames would be in a cycle, and keep the job's arrays alive.
        with collector_pause.reading_frames():
            idle = {i for i, frame in sys._current_frames().items() if _is_idle_in_pool(frame)}
        return {self._recorder.owner} | {
            thread.ident
            for thread in (threading.enumerate() if self._is_job_running else ())
            if (thread in self._job_threads or thread not in self._before_job)
            and thread not in self._excluded
            and not thread.name.startswith(_SERVICE_THREADS)
            and thread.ident not in idle
        }


def _is_idle_in_pool(frame: FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") == ThreadPoolExecutor.__module__
        and frame.f_code.co_name == "_worker"
    )


_instances: weakref.WeakSet[JobThreads] = weakref.WeakSet()


def _clear_owners_after_fork() -> None:
    for threads in _instances:
        threads._recorder.owner = 0


os.register_at_fork(after_in_child=_clear_owners_after_fork)
