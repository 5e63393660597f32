"""Runs the loops of ``_frontiers.pyx`` in the worker's threads."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels import plain
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.cpu import _frontiers
from ccl_session.graph._kernels.cpu.threads import in_threads, split_rows, thread_count


def pull(block: CsrBlock, wanted: Array, in_frontier: Array) -> tuple[Array, Array, int]:
    ranges = split_rows(block.indptr, thread_count(len(block.indices)))
    masks = wanted.view("uint8"), in_frontier.view("uint8")
    parts = in_threads(lambda i: _frontiers.pull(block, *masks, *ranges[i]), len(ranges))
    rows, neighbours, scanned = zip(*parts, strict=True)
    return np.concatenate(rows), np.concatenate(neighbours), sum(scanned)


class Levels(plain.Levels):
    def reach(self, found: Array, level: int) -> int:
        self._wanted &= ~found
        self.frontier.fill(False)
        masks = self.frontier.view("uint8"), self.unreached.view("uint8")
        return _frontiers.reach(found, self._owned.first_major, level, self.level, *masks)

    def pull(self, in_frontier: Array) -> tuple[Array, int]:
        block, found = self._block, np.zeros_like(self._wanted)
        size = np.count_nonzero(in_frontier)
        if not size:
            return found, 0
        state = block, self._wanted, self._numbers, found, self.parent
        if size == 1 and np.count_nonzero(self.unreached) >= len(self.unreached) - 1:
            # At the start all edges must be read, which is fastest without regard to rows.
            return found, _frontiers.pull_from_one(*state, int(in_frontier.argmax()))
        ranges = split_rows(block.indptr, thread_count(len(block.indices)))
        words = [(-(-start // 64), -(-stop // 64)) for start, stop in ranges]
        mask = in_frontier.view("uint8")
        scanned = in_threads(lambda i: _frontiers.pull_words(*state, mask, *words[i]), len(words))
        return found, sum(scanned)
