"""The edges of all ranks in one orientation: the 2D product and the frontier exchange."""

from __future__ import annotations

from collections.abc import Callable

from ccl_session._common.arrays import Array
from ccl_session.graph._partition.arrays import repeat, totals
from ccl_session.graph._partition.block import Block
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.product import block_product


class Adjacency:
    """Lists each vertex's neighbours. The vertex is the major end, the neighbour the minor."""

    def __init__(self, grid: Grid, block: Block) -> None:
        self.xp = grid.xp
        self.block = block
        self.major, self.minor = (grid.row, grid.col) if block.transposed else (grid.col, grid.row)

    def product(self, dtype: str = "float64") -> Callable[[Array], Array]:
        """Plans the weighted sum of each vertex's neighbours' values, from slots to slots.

        A call may overwrite the result of the last.
        """
        multiply = block_product(self.block, dtype)
        return lambda x: self.major.reduce(multiply(self.minor.gather(x)))

    def expand(self, frontier: Array) -> Array:
        """This rank's part of the frontier's neighbours, as minor indices, with repeats."""
        (majors,) = self.major.share(frontier)
        return self.block.minors[self.block.edges_of(majors)[1]]

    def ends(self) -> tuple[Array, Array]:
        """The numbers of the major and the minor end of each of this rank's edges."""
        majors = self.major.numbers(self.xp.arange(self.block.height))
        minors = self.minor.numbers(self.xp.arange(self.block.width))
        return self.along_majors(majors), minors[self.block.minors]

    def along_majors(self, values: Array) -> Array:
        """From a value for each major index to a value for each edge."""
        return repeat(values, self.block.lengths())

    def major_degrees(self) -> Array:
        return self.major.reduce(self.block.lengths())

    def minor_totals(self, values: Array | None = None) -> Array:
        """For each slot, the sum of ``values`` over the edges that it is the minor end of."""
        return self.minor.reduce(totals(self.block.minors, values, self.block.width))
