"""Pauses automatic garbage collection, mainly while calls are queued on the GPU.

A copy to the host that waits behind a call holds a lock of the GPU's driver, and freeing an event
or a stream needs that lock. A collection that freed one on the worker's event loop would block the
loop, which then could not receive the message to abort the call. So automatic collection is
disabled in the whole process while calls are queued, and the threads that launch calls collect the
young generations instead.

This lowers the risk, but does not remove it. An explicit ``gc.collect()`` still runs, and Dask's
memory monitor makes one on the event loop when the worker is above its pause threshold, or while it
spills. Nor does the pause affect objects that are freed by reference counting. If the loop does
block behind a call that never completes, the worker is silent until that call's deadline, which
another thread enforces.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Iterator, Sized
from contextlib import contextmanager


class CollectorPause:
    """The process-wide pause, shared by all sessions. Any thread may update it."""

    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._was_enabled = False
        self._lock = threading.RLock()  # A finalizer may run while it is held.

    def update(self, calls: Sized) -> None:
        """Note whether ``calls`` is empty. The pause lasts while any rank has queued calls."""
        with self._lock:
            if len(calls):
                self._hold(calls)
            else:
                self._release(calls)

    @contextmanager
    def reading_frames(self) -> Iterator[None]:
        """Pause while other threads' frames are read.

        Python 3.11 may collect in the middle of ``sys._current_frames`` and of ``f_back``. That
        can let the other thread run, and the process then crashes or deadlocks.
        """
        holder = object()
        with self._lock:
            self._hold(holder)
        try:
            yield
        finally:
            with self._lock:
                self._release(holder)

    def collect_if_due(self) -> None:
        """Collect in a thread that launches calls, as a busy loop may never let the pause end."""
        counts, thresholds = gc.get_count(), gc.get_threshold()
        if self._holders and self._was_enabled and counts[0] > thresholds[0] > 0:
            gc.collect(int(counts[1] > thresholds[1]))

    def end_after_fork(self) -> None:
        self._lock = threading.RLock()
        for holder in list(self._holders):
            self._release(holder)

    def _hold(self, holder: object) -> None:
        if not self._holders:
            self._was_enabled = gc.isenabled()
            gc.disable()
        self._holders.add(holder)

    def _release(self, holder: object) -> None:
        if self._holders == {holder} and self._was_enabled:
            gc.enable()
        self._holders.discard(holder)


collector_pause = CollectorPause()
os.register_at_fork(after_in_child=collector_pause.end_after_fork)
