"""Which rank holds which rows."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Layout:
    """Consecutive chunks of rows, each on one rank. A rank holds its chunks in their order."""

    size: int
    lengths: tuple[int, ...]
    owners: tuple[int, ...]
    #: The layout that this one was made from, for another number of ranks.
    origin: Layout | None = None

    @classmethod
    def one_each(cls, counts: Sequence[int]) -> Layout:
        return cls(len(counts), tuple(counts), tuple(range(len(counts))))

    @classmethod
    def even(cls, size: int, rows: int) -> Layout:
        return cls.one_each([rows // size + (rank < rows % size) for rank in range(size)])

    @classmethod
    def in_runs(cls, size: int, lengths: Sequence[int]) -> Layout:
        total = max(sum(lengths), 1)
        middles = (
            end - length / 2 for end, length in zip(accumulate(lengths), lengths, strict=True)
        )
        owners = (min(int(middle * size / total), size - 1) for middle in middles)
        return cls(size, tuple(lengths), tuple(owners))

    @classmethod
    def near(
        cls, size: int, lengths: Sequence[int], holders: Sequence[Collection[int]], stay: bool
    ) -> Layout:
        """Leaves chunks on a rank that holds them: always if ``stay``, else while that is fair."""
        fair, loads = -(-sum(lengths) // size), [0] * size
        owners: dict[int, int] = {}
        for chunk, (length, ranks) in enumerate(zip(lengths, holders, strict=True)):
            rank = min(ranks, key=loads.__getitem__, default=None)
            if rank is not None and (stay or not loads[rank] or loads[rank] + length <= fair):
                owners[chunk] = rank
                loads[rank] += length
        lightest = sorted(zip(loads, range(size), strict=True))
        for chunk in sorted(set(range(len(lengths))) - set(owners), key=lambda c: -lengths[c]):
            load, owners[chunk] = lightest[0]
            heapq.heapreplace(lightest, (load + lengths[chunk], owners[chunk]))
        return cls(size, tuple(lengths), tuple(owners[chunk] for chunk in range(len(lengths))))

    def for_size(self, size: int) -> Layout:
        """Always the same for a size, so that what was aligned stays so through any recovery.

        That goes for other Shards, and also for positions and results from before it.
        """
        origin = self.origin or self
        if size == origin.size:
            return origin
        return replace(Layout.in_runs(size, self.lengths), origin=origin)

    @property
    def rows(self) -> int:
        return sum(self.lengths)

    @property
    def counts(self) -> list[int]:
        return [sum(stop - start for start, stop in spans) for spans in self.spans()]

    def spans(self) -> list[list[tuple[int, int]]]:
        """Each rank's ranges of global rows."""
        spans: list[list[tuple[int, int]]] = [[] for _ in range(self.size)]
        for owner, stop, length in zip(
            self.owners, accumulate(self.lengths), self.lengths, strict=True
        ):
            spans[owner].append((stop - length, stop))
        return spans

    def local_spans(self) -> Iterator[tuple[int, int, int]]:
        """Each chunk's rank, and its range within that rank's rows."""
        ends = [0] * self.size
        for owner, length in zip(self.owners, self.lengths, strict=True):
            ends[owner] += length
            yield owner, ends[owner] - length, ends[owner]


@dataclass(frozen=True)
class Positions:
    """Travels as a few ranges, and arrives as the array of their numbers."""

    spans: list[tuple[int, int]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _numbers, (self.spans,)


def _numbers(spans: list[tuple[int, int]]) -> Any:
    return np.concatenate([np.arange(*span, dtype=np.int64) for span in [(0, 0), *spans]])
