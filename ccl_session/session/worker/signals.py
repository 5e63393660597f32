"""Keeps Ctrl-C, which is meant for the client, from ending a member."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType

from distributed import Worker


def ignore_interrupts_while(is_member: Callable[[], bool], worker: Worker) -> None:
    """A terminal and Jupyter interrupt the client's whole process group, local workers included.

    A worker under a nanny is closed by that nanny, if the interrupt was meant to stop it.
    """
    usual = signal.getsignal(signal.SIGINT)
    if worker.nanny and threading.current_thread() is threading.main_thread() and callable(usual):
        # Not SIG_IGN, which the programs that a task starts would inherit.
        def on_interrupt(number: int, frame: FrameType | None) -> None:
            if not is_member():
                usual(number, frame)

        signal.signal(signal.SIGINT, on_interrupt)
