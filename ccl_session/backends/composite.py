"""Composite calls, which run Python code between their rounds, and their helper thread."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ccl_session.backends.protocol import Array, Rounds
from ccl_session.backends.work import AbortSignal, CallHeader, Schedule, Work, clock


class SerialQueue:
    """Runs functions in order, in a daemon thread that lives only while there are any."""

    def __init__(self) -> None:
        self._tasks: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()

    def submit(self, task: Callable[[], None]) -> None:
        """Queue a task, which must not raise."""
        with self._lock:
            self._tasks.append(task)
            if len(self._tasks) == 1:
                threading.Thread(target=self._serve, name="ccl-session-rounds", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._tasks[0]()
            with self._lock:
                self._tasks.popleft()
                if not self._tasks:
                    return


class HostCompositeSchedule(Schedule):
    """A composite call on a host backend.

    Host messages match by tag, so other calls may run between its rounds.
    """

    def __init__(self, rounds: Rounds, queue: SerialQueue, abort_signal: AbortSignal) -> None:
        self._rounds, self._queue, self._abort_signal = rounds, queue, abort_signal

    def run(self, call: CallHeader, src: Array, dst: Array) -> Any:
        return self._rounds(call, src, dst)

    def start(self, call: CallHeader, src: Array, dst: Array) -> Work:
        outcome: Future[Any] = Future()

        def task() -> None:
            try:
                self._abort_signal.check()
                result = self._rounds(call, src, dst)
            except BaseException as error:
                outcome.set_exception(error)
                self._abort_signal.set(error)  # Other ranks are waiting for the remaining rounds.
            else:
                call.finished = clock()
                outcome.set_result(result)

        self._queue.submit(task)
        return _FutureWork(outcome)


class _FutureWork(Work):
    """A started composite call. Waiting for it ends on an abort, as each of its rounds does."""

    def __init__(self, outcome: Future[Any]) -> None:
        self._outcome = outcome

    def test(self) -> bool:
        if not self._outcome.done():
            return False
        self._outcome.result()
        return True

    def wait(self) -> Any:
        return self._outcome.result()
