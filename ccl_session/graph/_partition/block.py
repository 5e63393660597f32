"""A rank's block of the adjacency matrix, in compressed sparse row (CSR) form."""

from __future__ import annotations

from dataclasses import dataclass

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._partition.arrays import concatenate_ranges, repeat


@dataclass(frozen=True)
class CsrBlock:
    """A CSR matrix with a row for each major index and ``width`` columns of minor indices.

    ``indptr`` and ``indices`` are as in SciPy, and each row is sorted. Major indices run along the
    rank's grid column and minor ones along its grid row, or the reverse if it is ``transposed``.
    """

    indptr: Array
    indices: Array
    weights: Array | None
    width: int
    transposed: bool = False

    @classmethod
    def from_keys(
        cls, keys: Array, weights: Array | None, shape: tuple[int, int], transposed: bool = False
    ) -> CsrBlock:
        """Build a block from the ascending keys ``major * width + minor``."""
        xp = get_array_module(keys)
        height, width = shape
        indptr = xp.searchsorted(keys, xp.arange(height + 1) * width)
        indices = (keys - keys // width * width).astype("int32")
        return cls(indptr, indices, weights, width, transposed)

    @property
    def height(self) -> int:
        return len(self.indptr) - 1

    def row_lengths(self) -> Array:
        return self.indptr[1:] - self.indptr[:-1]

    def majors(self) -> Array:
        """Return the major index of every edge."""
        return repeat(
            get_array_module(self.indices).arange(self.height, dtype="int32"), self.row_lengths()
        )

    def edges_of(self, majors: Array) -> tuple[Array, Array]:
        """Return the length of each given row, and the positions of their edges in ``indices``."""
        starts = self.indptr[majors]
        counts = self.indptr[majors + 1] - starts
        return counts, concatenate_ranges(starts, counts)

    def transpose(self) -> CsrBlock:
        keys = self.indices.astype("int64") * self.height + self.majors()
        weights = self.weights
        if weights is None:
            keys.sort()
        else:
            order = keys.argsort()
            keys, weights = keys[order], weights[order]
        return CsrBlock.from_keys(keys, weights, (self.width, self.height), not self.transposed)
