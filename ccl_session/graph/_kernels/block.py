"""What kernels work on: a block of the adjacency matrix, and the state of a community search."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session.graph._kernels.arrays import concatenate_ranges, repeat


@dataclass(frozen=True)
class CsrBlock:
    """A CSR matrix with a row for each major index and ``width`` columns of minor indices.

    ``indptr`` is int64, ``indices`` int32 and ``weights`` float64. Each row is sorted, except in
    the coarse levels of a community search.
    """

    indptr: Array
    indices: Array
    weights: Array | None
    width: int
    #: What kernels have worked out from ``indptr`` and want to use again.
    plans: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def xp(self) -> Any:
        return get_array_module(self.indices)

    @property
    def height(self) -> int:
        return len(self.indptr) - 1

    @cached_property
    def longest_row(self) -> int:
        return int(np.diff(to_host(self.indptr)).max(initial=0))

    def row_lengths(self) -> Array:
        return self.indptr[1:] - self.indptr[:-1]

    def majors(self) -> Array:
        """Return the major index of every edge."""
        return repeat(self.xp.arange(self.height, dtype="int32"), self.row_lengths())

    def edges_of(self, majors: Array) -> tuple[Array, Array]:
        """Return the length of each given row, and the positions of their edges in ``indices``."""
        starts = self.indptr[majors]
        counts = self.indptr[majors + 1] - starts
        return counts, concatenate_ranges(starts, counts)


class Owned(NamedTuple):
    """Where a rank's own vertices are in its block: the indices of slot 0, and how many follow."""

    first_major: int
    first_minor: int
    slots: int


class Direction(enum.IntEnum):
    """What ``block_keys`` makes of an edge whose row has the name r, and whose column has c."""

    FORWARD = 0  # (r, c)
    REVERSE = 1  # (c, r)
    DESCENDING = 2  # From the greater name to the lesser.
    IF_DESCENDING = 3  # (r, c) if r is greater, and otherwise nothing.


@dataclass(frozen=True)
class Communities:
    """An assignment of vertices to communities. Each array has a row for every minor index.

    A vertex's score in a community is the weight of its edges into it, less ``penalty`` times
    ``out * total_in + in * total_out``, where the totals leave the vertex out. All weights are
    whole numbers, so their sums are exact in any order.
    """

    labels: Array  # int32
    strengths: Array  # Each vertex's out-weight and in-weight.
    totals: Array  # The sum of ``strengths`` over each community.
    disturbed: Array  # uint8: set where a neighbour moves to another community than the vertex's.
    first: int  # The minor index of row 0.
    penalty: float
    scale: float  # Gains are multiplied by this and rounded down.
