"""Which threads may communicate: the running job's, or between jobs one guest at a time."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread, get_ident
from typing import TypeVar

from ccl_session.collectives.recorder import Recorder
from ccl_session.errors import CommsError

_T = TypeVar("_T")
#: Threads of this package and of Dask never belong to a job.
_SERVICE_THREADS = ("ccl-session", "Dask-", "Profile")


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
        self._have_called: weakref.WeakSet[Thread] = weakref.WeakSet()
        #: How many threads beside the owner are inside a call.
        self.calling = 0
        _instances.add(self)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Make the calling thread the owner."""
        with self._turn:
            self._recorder.owner = get_ident()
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

    def enter(self) -> bool:
        """Count the calling thread as inside a call, if it belongs to the running job."""
        if os.getpid() != self._pid:
            raise CommsError(
                "a forked process cannot use its parent's handle; communicate in the job itself"
            )
        with self._changed:
            if not self._is_job_running or self._is_outsider():
                return False
            self._have_called.add(threading.current_thread())
            self.calling += 1
        return True

    def leave(self) -> None:
        with self._changed:
            self.calling -= 1
            self._changed.notify_all()

    def wait_for_calls(self) -> None:
        """Wait until other threads have left their calls, which the alarm ends if need be."""
        with self._changed:
            self._changed.wait_for(lambda: not self.calling)

    def may_call(self) -> set[int | None]:
        """Return the owner, and the threads that the job has started or that have called before."""
        return {self._recorder.owner} | {
            thread.ident
            for thread in (threading.enumerate() if self._is_job_running else ())
            if thread in self._have_called
            or not (thread in self._before_job or thread.name.startswith(_SERVICE_THREADS))
        }


_instances: weakref.WeakSet[JobThreads] = weakref.WeakSet()


def _disown_after_fork() -> None:
    for threads in _instances:
        threads._recorder.owner = 0


os.register_at_fork(after_in_child=_disown_after_fork)
