"""A clock for deadlines that must not pass while this process itself stands still."""

from __future__ import annotations

from time import monotonic


class LoopClock:
    """Counts the seconds in which an event loop was running. Used on that loop.

    A process stands still during Ctrl-Z, or while a long call holds the GIL. It reads no messages
    meanwhile, so that time says nothing about its peers. The loop calls ``tick`` regularly, and of
    the time between two ticks at most ``longest_gap`` counts.
    """

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._counted, self._last_tick = 0.0, monotonic()

    def now(self) -> float:
        return self._counted + min(monotonic() - self._last_tick, self._longest_gap)

    def tick(self) -> float:
        self._counted, self._last_tick = self.now(), monotonic()
        return self._counted
