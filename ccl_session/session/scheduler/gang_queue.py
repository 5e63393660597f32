"""Gang scheduling: gives an operation all of its resources at once, first come, first served."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Hashable, Iterable


class Reservation:
    """A place in the queues of some resources. It is granted when it is first in all of them."""

    def __init__(self, resources: Iterable[Hashable]) -> None:
        self.resources = set(resources)
        self.awaited = set(self.resources)
        self.granted = asyncio.Event()


class GangQueue:
    """Owns one FIFO queue for each resource, such as a worker. Used on the scheduler's loop.

    A reservation joins all its queues at once, so all queues agree on one order and no two
    reservations can wait for each other.
    """

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[Reservation]] = {}

    def reserve(self, resources: Iterable[Hashable]) -> Reservation:
        reservation = Reservation(resources)
        for resource in reservation.resources:
            queue = self._queues.setdefault(resource, deque())
            queue.append(reservation)
            if len(queue) == 1:
                _grant(reservation, resource)
        return reservation

    def release(self, reservation: Reservation, keep: Iterable[Hashable] = ()) -> None:
        """Give up a reservation, granted or not, for all resources but those kept."""
        for resource in reservation.resources.difference(keep):
            self.release_one(reservation, resource)

    def release_one(self, reservation: Reservation, resource: Hashable) -> None:
        if resource in reservation.resources:
            reservation.resources.remove(resource)
            queue = self._queues[resource]
            queue.remove(reservation)
            if queue:
                _grant(queue[0], resource)
            else:
                del self._queues[resource]


def _grant(reservation: Reservation, resource: Hashable) -> None:
    reservation.awaited.discard(resource)
    if not reservation.awaited:
        reservation.granted.set()
