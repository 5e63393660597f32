"""Keeps Ctrl-C, which is meant for the client, from ending a worker that is in a session."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType

from distributed import Worker


class InterruptGuard:
    """Ignores SIGINT between ``install`` and ``restore``. Both run on the worker's event loop.

    A terminal and Jupyter interrupt the client's whole process group, which includes the workers
    of a local cluster. Only workers under a nanny are guarded: if the interrupt was meant to stop
    such a worker, its nanny closes it.
    """

    def __init__(self, worker: Worker) -> None:
        self._applies = bool(worker.nanny) and threading.current_thread() is threading.main_thread()
        self._previous: Callable[[int, FrameType | None], object] | None = None

    def install(self) -> None:
        current = signal.getsignal(signal.SIGINT)
        if self._applies and self._previous is None and callable(current):
            self._previous = current
            signal.signal(signal.SIGINT, _ignore)

    def restore(self) -> None:
        previous, self._previous = self._previous, None
        # A handler that someone else has set meanwhile stays.
        if previous is not None and signal.getsignal(signal.SIGINT) is _ignore:
            signal.signal(signal.SIGINT, previous)


def _ignore(number: int, frame: FrameType | None) -> None:
    """Do nothing. Unlike ``SIG_IGN``, this is not inherited by the programs that a job starts."""
