"""The one thread on a worker that builds communicators and runs jobs, off the event loop."""

from __future__ import annotations

import asyncio
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from distributed import Worker

from ccl_session.backends.garbage import collector_pause
from ccl_session.collectives.threads import JobThreads
from ccl_session.session.dask_internals import bind_thread_to_worker

_Work = tuple[Callable[[], Any], "asyncio.Future[Any]"]
_T = TypeVar("_T")
_HERE = os.path.dirname(__file__)
_RUN_JOB = JobThreads.run_job.__code__
_FRAMES_AT_EACH_END = 3


def _is_above_job(frame: traceback.FrameSummary) -> bool:
    calls_job = (frame.filename, frame.name) == (_RUN_JOB.co_filename, _RUN_JOB.co_name)
    return calls_job or frame.filename.startswith(_HERE)


def _format_stack(frames: traceback.StackSummary) -> str:
    """Format the outermost frames, which are the job's, and the innermost, where it is now."""
    ours = [depth for depth, frame in enumerate(frames) if _is_above_job(frame)]
    lines = traceback.format_list(frames[max(ours, default=-1) + 1 :] or frames[-1:])
    if len(lines) > 2 * _FRAMES_AT_EACH_END:
        lines[_FRAMES_AT_EACH_END:-_FRAMES_AT_EACH_END] = ["  ...\n"]
    return "".join(lines)


class JobThread:
    """Runs functions one after another. Its methods are for the worker's event loop.

    It owns one thread, which starts at first use and ends when no session needs it. Unlike an
    executor's, the thread is a daemon, so a job that never ends cannot keep the process alive.
    """

    def __init__(self, worker: Worker, is_needed: Callable[[], bool]) -> None:
        self._worker = worker
        self._is_needed = is_needed
        self._loop = asyncio.get_running_loop()
        self._running: tuple[threading.Thread, queue.SimpleQueue[_Work | None]] | None = None
        self.unfinished = 0

    def submit(self, work: Callable[[], _T]) -> asyncio.Future[_T]:
        if self._running is None:
            inbox: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
            thread = threading.Thread(target=self._serve, args=(inbox,), name="ccl-session-jobs")
            thread.daemon = True
            thread.start()
            self._running = thread, inbox
        future: asyncio.Future[_T] = self._loop.create_future()
        self.unfinished += 1
        self._running[1].put((work, future))
        return future

    def stop_if_idle(self) -> None:
        if self._running is not None and not self.unfinished and not self._is_needed():
            self._running[1].put(None)
            self._running = None

    def stack(self) -> str:
        """Return where the thread is, as text, or "" if it has nothing to do."""
        if self._running is None or not self.unfinished:
            return ""
        with collector_pause.reading_frames():
            frame = sys._current_frames().get(self._running[0].ident or 0)
            return "" if frame is None else _format_stack(traceback.extract_stack(frame))

    def _serve(self, inbox: queue.SimpleQueue[_Work | None]) -> None:
        bind_thread_to_worker(self._worker)
        while (item := inbox.get()) is not None:
            self._run(*item)
            del item

    def _run(self, work: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        try:
            outcome: tuple[Callable[[Any], None], Any] = future.set_result, work()
        except Exception as error:
            outcome = future.set_exception, error
        with suppress(RuntimeError):  # The worker's loop has closed.
            self._loop.call_soon_threadsafe(self._finish, future, *outcome)

    def _finish(
        self, future: asyncio.Future[Any], settle: Callable[[Any], None], value: Any
    ) -> None:
        self.unfinished -= 1
        if not future.done():
            settle(value)
        self.stop_if_idle()
