"""Keeps track of the calls that are queued on the GPU and not yet complete."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from time import perf_counter
from typing import Any

from ccl_session.backends.ccl.garbage import collector_pause
from ccl_session.backends.protocol import Ticket

#: By device. Events are never freed, as that can wait for another session's stuck call.
_spare_events: defaultdict[int, list[Any]] = defaultdict(list)


class Flights:
    def __init__(self, cupy: Any) -> None:
        self._new_event = cupy.cuda.Event
        #: The call, its event, when it was queued, and its stream's pointer.
        self._flying: deque[tuple[Ticket | None, Any, float, int]] = deque()
        self._spare_events = _spare_events[cupy.cuda.Device().id]
        self._last_landing = 0.0
        self._landing = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._flying)

    def queue_behind_last(self, stream: Any) -> None:
        """Kernels of different communicators can deadlock if they run side by side."""
        try:
            _, event, _, pointer = self._flying[-1]
        except IndexError:  # Asking first would race with the thread that lands them.
            return
        if pointer != stream.ptr:
            stream.wait_event(event)

    def add(self, call: Ticket | None, stream: Any) -> None:
        spare = self._spare_events
        event = spare.pop() if spare else self._new_event(disable_timing=True)
        event.record(stream)
        with self._landing:
            self._flying.append((call, event, perf_counter(), stream.ptr))
            collector_pause.hold(self)
        collector_pause.collect_if_due()

    def land(self) -> None:
        """Forgets the completed calls."""
        with self._landing:
            while self._flying and self._flying[0][1].done:
                self._last_landing = perf_counter()
                self._spare_events.append(self._flying.popleft()[1])
            if not self._flying:
                collector_pause.release(self)

    def abandon(self) -> None:
        self._spare_events += [event for _, event, *_ in list(self._flying)]
        self._flying.clear()
        collector_pause.release(self)

    def view(self) -> tuple[list[Any], float]:
        """Asks nothing of the driver, so deadlines hold while the driver is stuck."""
        flying = [flight for flight in list(self._flying) if flight[0] is not None]
        since = max(flying[0][2], self._last_landing) if flying else 0.0
        return [call for call, *_ in flying], since
