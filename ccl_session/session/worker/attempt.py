"""A rank's part in one numbered attempt: a build of the communicators, or one run of a job."""

from __future__ import annotations

from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple


class PendingAbort(NamedTuple):
    """The attempt has failed on another rank, and this one is to be aborted."""

    #: When to abort at the latest, on the monotonic clock.
    deadline: float
    #: How many collectives the failed rank had begun.
    collectives_begun: int


@dataclass
class Attempt:
    """The attempt that a rank is in. The event loop changes it, and other threads read it."""

    #: Given by the scheduler. It is the same on all ranks, and is never used again.
    number: int
    #: The limit on one call. A build has none here, since the scheduler keeps its deadline.
    timeout: float | None = None
    pending_abort: PendingAbort | None = None

    # What the watchdog has told the scheduler.
    last_ping: float = field(default_factory=monotonic)
    next_stall_report: float = 0.0
    has_reported_interruption: bool = False
