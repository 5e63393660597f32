"""One queue for each resource. A turn comes when it is first in all of its queues.

A turn joins all its queues at once, so all queues agree on one order and none can deadlock.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Hashable, Iterable


class Turn:
    def __init__(self, resources: Iterable[Hashable]) -> None:
        self.resources = set(resources)
        self.awaited = set(self.resources)
        self.granted = asyncio.Event()


class Turns:
    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[Turn]] = {}

    def request(self, resources: Iterable[Hashable]) -> Turn:
        turn = Turn(resources)
        for resource in turn.resources:
            queue = self._queues.setdefault(resource, deque())
            queue.append(turn)
            if len(queue) == 1:
                self._reach(turn, resource)
        return turn

    def leave(self, turn: Turn, keep: Iterable[Hashable] = ()) -> None:
        """Gives up the turn's place in all queues but those kept."""
        for resource in turn.resources.difference(keep):
            self.leave_one(turn, resource)

    def leave_one(self, turn: Turn, resource: Hashable) -> None:
        if resource in turn.resources:
            turn.resources.remove(resource)
            queue = self._queues[resource]
            queue.remove(turn)
            if queue:
                self._reach(queue[0], resource)
            else:
                del self._queues[resource]

    @staticmethod
    def _reach(turn: Turn, resource: Hashable) -> None:
        turn.awaited.discard(resource)
        if not turn.awaited:
            turn.granted.set()
