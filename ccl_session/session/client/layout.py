"""Which rank holds which rows."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np


@dataclass(frozen=True)
class RowLayout:
    """Consecutive chunks of rows, each on one rank. A rank holds its chunks in their order."""

    #: The number of ranks.
    size: int
    #: Each chunk's number of rows, and its rank.
    lengths: tuple[int, ...]
    owners: tuple[int, ...]
    #: The layout that this one was made from, for another number of ranks.
    origin: RowLayout | None = None

    @classmethod
    def one_chunk_each(cls, counts: Sequence[int]) -> RowLayout:
        return cls(len(counts), tuple(counts), tuple(range(len(counts))))

    @classmethod
    def even(cls, size: int, rows: int) -> RowLayout:
        return cls.one_chunk_each([rows // size + (rank < rows % size) for rank in range(size)])

    @classmethod
    def contiguous(cls, size: int, lengths: Sequence[int]) -> RowLayout:
        """Give each rank a run of consecutive chunks, with about equal numbers of rows."""
        total = max(sum(lengths), 1)
        middles = (
            end - length / 2 for end, length in zip(accumulate(lengths), lengths, strict=True)
        )
        owners = (min(int(middle * size / total), size - 1) for middle in middles)
        return cls(size, tuple(lengths), tuple(owners))

    @classmethod
    def by_locality(
        cls, size: int, lengths: Sequence[int], holders: Sequence[Collection[int]], stay: bool
    ) -> RowLayout:
        """Leave each chunk on a rank that has it, and give the rest to the least loaded ranks.

        Unless ``stay`` is set, a rank keeps chunks only up to its fair share of the rows.
        """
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

    def for_size(self, size: int) -> RowLayout:
        """Return the layout of the same chunks on another number of ranks.

        The answer for a size is always the same. So Shards that were aligned with each other, or
        with earlier positions and results, stay aligned through any series of recoveries.
        """
        origin = self.origin or self
        if size == origin.size:
            return origin
        return replace(RowLayout.contiguous(size, self.lengths), origin=origin)

    @property
    def rows(self) -> int:
        return sum(self.lengths)

    @property
    def counts(self) -> list[int]:
        return [sum(stop - start for start, stop in spans) for spans in self.spans()]

    def spans(self) -> list[list[tuple[int, int]]]:
        """Return each rank's ranges of global rows."""
        spans: list[list[tuple[int, int]]] = [[] for _ in range(self.size)]
        for owner, stop, length in zip(
            self.owners, accumulate(self.lengths), self.lengths, strict=True
        ):
            spans[owner].append((stop - length, stop))
        return spans

    def local_spans(self) -> Iterator[tuple[int, int, int]]:
        """Yield each chunk's rank, and its range within that rank's rows."""
        ends = [0] * self.size
        for owner, length in zip(self.owners, self.lengths, strict=True):
            ends[owner] += length
            yield owner, ends[owner] - length, ends[owner]


@dataclass(frozen=True)
class Positions:
    """Row numbers that are pickled as a few ranges, and unpickled as an array."""

    spans: list[tuple[int, int]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _numbers, (self.spans,)


def _numbers(spans: list[tuple[int, int]]) -> Any:
    return np.concatenate([np.arange(*span, dtype=np.int64) for span in [(0, 0), *spans]])
