"""How a thread waits for something that it can only poll."""

from __future__ import annotations

import os
import time
from functools import partial

#: Falling asleep and waking costs more than most answers take, so poll this long first.
SPIN_SECONDS = 0.0005
_LONGEST_PAUSE = 0.002

#: With more ranks than cores, the rank being waited for may need this very core.
yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))


def pause(waited: float) -> None:
    """Rest between two polls, for longer the longer the wait has lasted."""
    if waited < SPIN_SECONDS:
        yield_core()
    else:
        time.sleep(min(waited / 16, _LONGEST_PAUSE))
