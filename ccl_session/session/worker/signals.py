"""Keeps Ctrl-C, which is meant for the client, from ending a member."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Worker


@contextmanager
def deaf_to_interrupts(worker: Worker) -> Iterator[None]:
    """A terminal and Jupyter interrupt the client's whole process group, local workers included.

    A worker under a nanny is closed by that nanny, if the interrupt was meant to stop it.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not (worker.nanny and in_main_thread and callable(signal.getsignal(signal.SIGINT))):
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
