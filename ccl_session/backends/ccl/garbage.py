"""Keeps Python's garbage collector out of other threads while calls are queued on the GPU.

A copy to the host holds a lock of the GPU's driver while it waits behind a call, and freeing an
event or a stream needs that lock. A collection in the worker's event loop would so stop the loop,
which then could not hear that the call is to be aborted.
"""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Sized


class CollectorPause:
    def __init__(self) -> None:
        self._holders: set[object] = set()
        self._was_enabled = False
        self._lock = threading.RLock()  # A finalizer may run while it is held.

    def update(self, calls: Sized) -> None:
        """Pause while any such collection of queued calls is not empty."""
        with self._lock:
            if not len(calls):
                self._release(calls)
                return
            if not self._holders:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._holders.add(calls)

    def collect_if_due(self) -> None:
        """For the thread that makes the calls, whose loop may never let the pause end."""
        counts, thresholds = gc.get_count(), gc.get_threshold()
        if self._holders and self._was_enabled and counts[0] > thresholds[0] > 0:
            gc.collect(int(counts[1] > thresholds[1]))

    def end_after_fork(self) -> None:
        self._lock = threading.RLock()
        for holder in list(self._holders):
            self._release(holder)

    def _release(self, holder: object) -> None:
        if self._holders == {holder} and self._was_enabled:
            gc.enable()
        self._holders.discard(holder)


collector_pause = CollectorPause()
os.register_at_fork(after_in_child=collector_pause.end_after_fork)
