"""Which rank holds which rows and columns."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

LayoutName: TypeAlias = Literal["contiguous", "blocks"]
Span: TypeAlias = tuple[int, int]


def split_evenly(total: int, count: int) -> tuple[int, ...]:
    """Return the lengths that ``numpy.array_split`` would give."""
    return tuple(total // count + (number < total % count) for number in range(count))


def spans_of(lengths: Sequence[int]) -> list[Span]:
    return list(pairwise(accumulate(lengths, initial=0)))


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
    #: "contiguous" if the rows are to be split evenly, in rank order, on any number of ranks.
    name: LayoutName | None = None

    #: Rows are whole.
    widths: ClassVar[None] = None

    @classmethod
    def one_chunk_each(cls, counts: Sequence[int]) -> RowLayout:
        return cls(len(counts), tuple(counts), tuple(range(len(counts))))

    @classmethod
    def even(cls, size: int, rows: int) -> RowLayout:
        return cls(size, split_evenly(rows, size), tuple(range(size)), name="contiguous")

    @classmethod
    def in_order(cls, size: int, lengths: Sequence[int]) -> RowLayout:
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

    def for_grid(self, grid: tuple[int, int]) -> RowLayout:
        """Return the layout of the same rows on another number of ranks.

        The answer for a size is always the same. So Shards that were aligned with each other, or
        with earlier positions and results, stay aligned through any series of recoveries.
        """
        origin, size = self.origin or self, grid[0] * grid[1]
        if size == origin.size:
            return origin
        if self.name == "contiguous":
            return RowLayout.even(size, self.rows)
        return replace(RowLayout.in_order(size, self.lengths), origin=origin)

    @property
    def rows(self) -> int:
        return sum(self.lengths)

    @property
    def counts(self) -> list[int]:
        return [sum(stop - start for start, stop in spans) for spans in self.spans()]

    def spans(self) -> list[list[Span]]:
        """Return each rank's ranges of global rows."""
        spans: list[list[Span]] = [[] for _ in range(self.size)]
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

    def column_spans(self) -> Sequence[Span | None]:
        """Return each rank's range of columns, which is None for all of them."""
        return [None] * self.size

    def chunk_starts(self) -> list[list[tuple[int, int]]]:
        """Return, by chunk row and chunk column, the chunk's rank and its first row there."""
        return [[(rank, start)] for rank, start, _ in self.local_spans()]


@dataclass(frozen=True)
class BlockLayout:
    """A matrix in 2D blocks, of which the rank at (i, j) in the grid holds block (i, j).

    The methods mean the same as those of `RowLayout`.
    """

    #: The number of rows in each grid row, and of columns in each grid column.
    lengths: tuple[int, ...]
    widths: tuple[int, ...]
    #: The layout that this one was made from, for another grid.
    origin: BlockLayout | None = None

    name: ClassVar[LayoutName] = "blocks"

    @classmethod
    def even(cls, grid: tuple[int, int], shape: Sequence[int]) -> BlockLayout:
        return cls(split_evenly(shape[0], grid[0]), split_evenly(shape[1], grid[1]))

    def for_grid(self, grid: tuple[int, int]) -> BlockLayout:
        origin = self.origin or self
        if grid == origin.grid:
            return origin
        return replace(BlockLayout.even(grid, (self.rows, sum(self.widths))), origin=origin)

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.lengths), len(self.widths)

    @property
    def rows(self) -> int:
        return sum(self.lengths)

    @property
    def counts(self) -> list[int]:
        return [length for length in self.lengths for _ in self.widths]

    def spans(self) -> list[list[Span]]:
        return [[span] for span in spans_of(self.lengths) for _ in self.widths]

    def column_spans(self) -> Sequence[Span | None]:
        return spans_of(self.widths) * len(self.lengths)

    def chunk_starts(self) -> list[list[tuple[int, int]]]:
        prows, pcols = self.grid
        return [[(i * pcols + j, 0) for j in range(pcols)] for i in range(prows)]


Layout: TypeAlias = RowLayout | BlockLayout


@dataclass(frozen=True)
class Positions:
    """Row or column numbers that are pickled as a few ranges, and unpickled as an array."""

    spans: list[Span]

    def __reduce__(self) -> tuple[Any, ...]:
        return _numbers, (self.spans,)


def positions_at(layout: Layout, grid: tuple[int, int], rank: int) -> Any:
    """Return the numbers of a rank's rows, if the layout is carried over to this grid."""
    return _numbers(layout.for_grid(grid).spans()[rank])


def column_positions_at(layout: Layout, width: int, grid: tuple[int, int], rank: int) -> Any:
    return _numbers([layout.for_grid(grid).column_spans()[rank] or (0, width)])


def _numbers(spans: list[Span]) -> Any:
    parts = [np.arange(*span, dtype=np.int64) for span in spans or [(0, 0)]]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
