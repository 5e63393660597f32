"""The callbacks of ``Handle.on_abort``."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Callable

from ccl_session.errors import CommsError

logger = logging.getLogger("ccl_session")


class AbortCallbacks:
    """Owns the callbacks of a rank's running job, and the threads that run them.

    The job thread opens and closes it, and any thread may add and fire. Each callback gets a thread
    of its own, because an abort starts on the worker's event loop, which must not block.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_open = False
        self._waiting: list[threading.Thread] = []
        self._started: list[threading.Thread] = []

    def open(self) -> None:
        self._is_open = True

    def add(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self._is_open:
                raise CommsError("on_abort can be called only in a job")
            run, name = contextvars.copy_context().run, "ccl-session-on-abort"
            self._waiting.append(threading.Thread(None, run, name, (_call, callback), daemon=True))

    def fire(self) -> None:
        """Start the callbacks that have not started yet."""
        with self._lock:
            while self._waiting:
                self._waiting[0].start()
                self._started.append(self._waiting.pop(0))

    def close(self) -> None:
        """Drop the callbacks, and wait for those that run, so that none touches the next job."""
        with self._lock:
            started = self._started
            self._is_open, self._waiting, self._started = False, [], []
        for thread in started:
            thread.join()


def _call(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        # The job's error is the cause of the abort, and this one must not replace it.
        logger.exception("the on_abort callback %r raised", callback)
