"""How a thread waits for something that it can only poll."""

from __future__ import annotations

import os
import time

#: Falling asleep and waking costs more than most answers take, so poll this long first.
_SPIN_SECONDS = 0.0005
_LONGEST_PAUSE = 0.002


def pause(waited: float) -> None:
    """Rest between two polls, for longer the longer the wait has lasted."""
    if waited < _SPIN_SECONDS:
        os.sched_yield()  # With more ranks than cores, the awaited rank may need this very core.
    else:
        time.sleep(min(waited / 16, _LONGEST_PAUSE))
