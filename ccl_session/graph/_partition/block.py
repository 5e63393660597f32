"""A rank's edges, as compressed rows."""

from __future__ import annotations

from dataclasses import dataclass

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._partition.arrays import ranges, repeat


@dataclass(frozen=True)
class Block:
    """For each major index, its ascending minor indices, below ``width``, and their weights.

    Major indices are along the rank's grid column and minor ones along its row, or the other
    way around when the block is ``transposed``.
    """

    offsets: Array
    minors: Array
    weights: Array | None
    width: int
    transposed: bool = False

    @classmethod
    def from_keys(
        cls, keys: Array, weights: Array | None, shape: tuple[int, int], transposed: bool = False
    ) -> Block:
        """From the ascending keys ``major * width + minor``."""
        xp = get_array_module(keys)
        height, width = shape
        offsets = xp.searchsorted(keys, xp.arange(height + 1) * width)
        minors = (keys - keys // width * width).astype("int32")
        return cls(offsets, minors, weights, width, transposed)

    @property
    def height(self) -> int:
        return len(self.offsets) - 1

    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def majors(self) -> Array:
        """The major index of every edge."""
        return repeat(
            get_array_module(self.minors).arange(self.height, dtype="int32"), self.lengths()
        )

    def edges_of(self, majors: Array) -> tuple[Array, Array]:
        """How many edges each of ``majors`` has, and the positions of all those edges."""
        starts = self.offsets[majors]
        counts = self.offsets[majors + 1] - starts
        return counts, ranges(starts, counts)

    def transpose(self) -> Block:
        keys = self.minors.astype("int64") * self.height + self.majors()
        weights = self.weights
        if weights is None:
            keys.sort()
        else:
            order = keys.argsort()
            keys, weights = keys[order], weights[order]
        return Block.from_keys(keys, weights, (self.width, self.height), not self.transposed)
