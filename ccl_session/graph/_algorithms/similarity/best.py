"""Keeps the best few of a stream of scores."""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session import Communicator
from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._partition.grid import exchange


class Best:
    """The ``count`` highest positive scores so far, with their keys. The lower key wins a tie."""

    def __init__(self, xp: Any, count: int) -> None:
        self._xp, self._count = xp, count
        self._parts, self._length = [(xp.empty(0), xp.empty(0, "int64"))], 0
        #: What an entry must beat. It may lag behind the worst entry that will be kept.
        self.last_score, self._last_key = 0.0, -1

    def admits(self, scores: Array, keys: Array) -> Array:
        return (scores > self.last_score) | ((scores == self.last_score) & (keys < self._last_key))

    def add(self, scores: Array, keys: Array) -> None:
        admitted = self._xp.flatnonzero(self.admits(scores, keys))
        if len(admitted):
            self._parts.append((scores[admitted], keys[admitted]))
            self._length += len(admitted)
        if self._length >= 2 * self._count:
            self._trim()

    def gather(self, world: Communicator) -> tuple[Array, Array]:
        """Return all ranks' best scores and keys, in order, on rank 0, and none elsewhere."""
        # Ranks merge two at a time, so that none holds every rank's entries.
        for step in (2**i for i in range((world.size - 1).bit_length())):
            scores, keys = self._trim()
            sent = len(keys) if world.rank % (2 * step) == step else 0
            counts = [sent if rank == world.rank - step else 0 for rank in range(world.size)]
            self.add(*exchange(world, counts, scores[:sent], keys[:sent])[0])
        scores, keys = self._trim()
        order = best_first(scores, keys)[: len(keys) if world.rank == 0 else 0]
        return scores[order], keys[order]

    def _trim(self) -> tuple[Array, Array]:
        xp = self._xp
        scores, keys = (xp.concatenate(column) for column in zip(*self._parts, strict=True))
        if len(scores) > self._count:
            self.last_score = float(xp.sort(scores)[-self._count])
            ties = self._count - int(xp.count_nonzero(scores > self.last_score))
            self._last_key = int(xp.sort(keys[scores == self.last_score])[ties - 1]) + 1
            kept = self.admits(scores, keys)
            scores, keys = scores[kept], keys[kept]
        self._parts, self._length = [(scores, keys)], len(scores)
        return scores, keys


def best_first(scores: Array, keys: Array) -> Array:
    """Return the order of falling scores, which are not negative, and then of rising keys."""
    xp = get_array_module(scores)
    # CuPy sorts the rows of one array. Such floats are in the order of their bits.
    return xp.lexsort(xp.stack([keys, -scores.view(np.int64)]))
