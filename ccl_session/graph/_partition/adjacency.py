"""The edges of all ranks in one orientation: the 2D product and the frontier exchange."""

from __future__ import annotations

from collections.abc import Callable

from ccl_session._common.arrays import Array
from ccl_session.graph._partition.arrays import repeat, scatter_sum
from ccl_session.graph._partition.block import CsrBlock
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.product import block_product


class Adjacency:
    """The neighbour lists of all vertices, of which this rank holds one block.

    As in cuGraph, the vertex that a list belongs to is an edge's *major* end, and the neighbour is
    its *minor* end.
    """

    def __init__(self, grid: Grid, block: CsrBlock) -> None:
        self.xp = grid.xp
        self.block = block
        self.major, self.minor = (grid.row, grid.col) if block.transposed else (grid.col, grid.row)

    def product(self, dtype: str = "float64") -> Callable[[Array], Array]:
        """Return a function that sums each vertex's neighbours' values, weighted by the edges.

        Its argument and result have a value for each slot. A call may overwrite the last result.
        """
        multiply = block_product(self.block, dtype)
        return lambda x: self.major.reduce_scatter(multiply(self.minor.allgather(x)))

    def expand(self, frontier: Array) -> Array:
        """Return the frontier's neighbours in this rank's block, as minor indices with repeats."""
        (majors,) = self.major.allgather_sparse(frontier)
        return self.block.indices[self.block.edges_of(majors)[1]]

    def endpoints(self) -> tuple[Array, Array]:
        """Return the vertex numbers of the major and the minor end of each of this rank's edges."""
        majors = self.major.numbers(self.xp.arange(self.block.height))
        minors = self.minor.numbers(self.xp.arange(self.block.width))
        return self.repeat_per_edge(majors), minors[self.block.indices]

    def repeat_per_edge(self, values: Array) -> Array:
        """Expand a value for each major index to a value for each edge."""
        return repeat(values, self.block.row_lengths())

    def major_degrees(self) -> Array:
        return self.major.reduce_scatter(self.block.row_lengths())

    def minor_sums(self, values: Array | None = None) -> Array:
        """Return, for each slot, the sum of ``values`` over the edges whose minor end it is."""
        return self.minor.reduce_scatter(scatter_sum(self.block.indices, values, self.block.width))
