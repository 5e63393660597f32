"""The edges among the vertices whose components are yet to be found."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session._common.splitmix import mix
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._kernels.arrays import repeat
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.shuffle import key_parts, shuffle_keys


class Remainder:
    """A directed graph on the same vertices and grid. Only the first one may have loops."""

    def __init__(self, grid: Grid, incoming: Adjacency, whole: LocalGraph | None = None) -> None:
        self.grid, self.incoming, self._whole = grid, incoming, whole
        self.count: int = grid.world.allreduce(len(incoming.block.indices))

    @staticmethod
    def of(graph: LocalGraph) -> Remainder:
        return Remainder(graph.grid, graph.incoming.unweighted(), graph)

    def with_edges(self, sources: Array, targets: Array) -> Remainder:
        """Return the graph of the edges that all ranks give, as numbers, less loops and repeats."""
        grid, distinct = self.grid, sources != targets
        keys = key_parts(grid, targets[distinct])[0] + key_parts(grid, sources[distinct])[1]
        height, width = grid.col.span, grid.row.span
        keys, _ = shuffle_keys(grid.world, keys, None, None, height * width)
        first = grid.world.rank * height * width
        block = get_kernels(grid.xp).compress(keys, None, height, width, first)
        return Remainder(grid, Adjacency(block, grid.col, grid.row))

    def within(self, parts: Array) -> Remainder:
        """Keep the edges whose ends are in the same part. A negative part keeps none."""
        edges, block = self.incoming, self.incoming.block
        of_rows, of_columns = edges.major.allgather(parts), edges.minor.allgather(parts)
        rows = self.grid.xp.flatnonzero(of_rows >= 0)
        counts, positions = block.edges_of(rows)
        rows, columns = repeat(rows, counts), block.indices[positions]
        kept = of_rows[rows] == of_columns[columns]
        return self.with_edges(edges.minor.numbers(columns[kept]), edges.major.numbers(rows[kept]))

    def outgoing(self) -> Adjacency:
        if self._whole is not None:
            return self._whole.outgoing.unweighted()
        return Adjacency(self.incoming.transposed_block(), self.grid.row, self.grid.col)

    def degrees(self) -> tuple[Array, Array]:
        """Return each slot's in-degree and out-degree, without loops."""
        loops = 0 if self._whole is None else self._whole.partition.loops.astype("int64")
        edges = self.incoming
        return edges.major_degrees() - loops, edges.minor_sums().astype("int64") - loops

    @cached_property
    def rows(self) -> Array:
        """The row of each of this rank's edges."""
        return self.incoming.block.majors()

    def ends(self) -> tuple[Array, Array]:
        """Return the numbers of the sources and the targets of this rank's edges."""
        edges = self.incoming
        return edges.minor.numbers(edges.block.indices), edges.major.numbers(self.rows)

    def at_ends(self, values: Array) -> tuple[Array, Array]:
        """Turn a value for each slot into those at the source and the target of each edge."""
        edges = self.incoming
        of_rows, of_columns = edges.major.allgather(values), edges.minor.allgather(values)
        return of_columns[edges.block.indices], of_rows[self.rows]

    def random_order(self) -> Array:
        """Return a distinct value below 2**52 for each slot. Its low 31 bits are the number."""
        numbers = self.grid.own_numbers().astype("int64")
        hashes = mix((numbers + (self.count % 2**31 << 31)).view("uint64")) >> np.uint64(43)
        return hashes.view("int64") << 31 | numbers
