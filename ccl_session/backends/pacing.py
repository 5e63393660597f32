"""How a thread waits for something that it can only poll."""

from __future__ import annotations

import os
import time

#: Sleeping and waking take longer than most replies, so a thread polls this long first.
_SPIN_SECONDS = 0.0005
_LONGEST_PAUSE = 0.002


def pause(waited: float) -> None:
    """Pause between two polls. The pause grows with the seconds already waited."""
    if waited < _SPIN_SECONDS:
        os.sched_yield()  # With more ranks than cores, the awaited rank may need this very core.
    else:
        time.sleep(min(waited / 16, _LONGEST_PAUSE))
