"""Decides when an iteration saves a checkpoint, so that saving takes little of its time."""

from __future__ import annotations

from time import monotonic
from typing import Any

import numpy as np

from ccl_session import Handle

#: Less work than this is cheaper to repeat than to save.
LEAST_SECONDS = 1.0
#: Between two checkpoints, the iteration runs this many times as long as the last one took.
WORK_PER_SAVE = 50


class CheckpointTimer:
    """Paces one job's checkpoints. None is ever due unless the job can be retried."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._began, self._cost = monotonic(), 0.0
        self._steps, self._next_vote = 0, 1

    def is_due(self) -> bool:
        """Count a step, and return the same answer on all ranks, which must all call this.

        The ranks compare their clocks only at the steps where a checkpoint may be due.
        """
        self._steps += 1
        if self._steps < self._next_vote or not self._handle.checkpoint.can_retry:
            return False
        own = np.array([monotonic() - self._began, self._interval()])
        elapsed, interval = self._handle.world.allreduce(own, "max")
        if elapsed < interval:
            self._next_vote = int(self._steps * min(interval / max(elapsed, 1e-9), 4)) + 1
        return bool(elapsed >= interval)

    def is_due_here(self) -> bool:
        """Answer by this rank's clock alone, for a rank that tells the others what to do."""
        is_late = monotonic() - self._began >= self._interval()
        return is_late and self._handle.checkpoint.can_retry

    def save(self, obj: Any, part: Any = None) -> None:
        started = monotonic()
        self._handle.checkpoint.save(obj, part=part)
        self._began, self._steps, self._next_vote = monotonic(), 0, 1
        self._cost = self._began - started

    def _interval(self) -> float:
        return max(LEAST_SECONDS, WORK_PER_SAVE * self._cost)
