"""The state machine of one rank. docs/architecture.md draws it."""

from __future__ import annotations

import threading
from enum import Enum, auto


class RankState(Enum):
    #: The communicators are being built for the first time.
    CONNECTING = auto()
    #: No job has the communicators, so Dask tasks may use them through ``local_handle``.
    IDLE = auto()
    #: A job has the communicators, or is about to start.
    RUNNING = auto()
    #: The abort signal is set, but no call has been interrupted yet.
    ABORTING = auto()
    #: A call was interrupted, so the communicators are unusable until they are rebuilt.
    BROKEN = auto()
    #: The communicators are being built again.
    REBUILDING = auto()
    CLOSED = auto()


class RankEvent(Enum):
    CONNECTED = auto()
    JOB_STARTED = auto()
    JOB_ENDED = auto()
    ABORT_SIGNALLED = auto()
    CALL_INTERRUPTED = auto()
    REBUILD_STARTED = auto()
    SESSION_CLOSED = auto()


_BUILDING = {RankState.CONNECTING, RankState.REBUILDING}
_USABLE = {RankState.IDLE, RankState.RUNNING}
_OPEN = set(RankState) - {RankState.CLOSED}

#: For each event, the states in which it counts and the state that it leads to.
_TRANSITIONS: dict[RankEvent, tuple[set[RankState], RankState]] = {
    RankEvent.CONNECTED: (_BUILDING, RankState.IDLE),
    RankEvent.JOB_STARTED: ({RankState.IDLE}, RankState.RUNNING),
    RankEvent.JOB_ENDED: ({RankState.RUNNING, RankState.ABORTING}, RankState.IDLE),
    RankEvent.ABORT_SIGNALLED: (_BUILDING | _USABLE, RankState.ABORTING),
    RankEvent.CALL_INTERRUPTED: (_OPEN, RankState.BROKEN),
    RankEvent.REBUILD_STARTED: (_OPEN - {RankState.CONNECTING}, RankState.REBUILDING),
    RankEvent.SESSION_CLOSED: (_OPEN, RankState.CLOSED),
}


class RankStateMachine:
    """Holds a rank's state. Any thread may read it and report events.

    Events come from several threads and race with each other: a job may end just after its
    session was closed. So an event that does not count in the current state is ignored.
    """

    def __init__(self) -> None:
        self.state = RankState.CONNECTING
        self._lock = threading.Lock()

    def on(self, event: RankEvent) -> bool:
        """Apply an event, and return whether it counted."""
        sources, target = _TRANSITIONS[event]
        with self._lock:
            counts = self.state in sources
            if counts:
                self.state = target
        return counts
