"""The primitives that algorithms are written in. Each joins a kernel to its communication."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._kernels.block import CsrBlock, Direction, Owned
from ccl_session.graph._partition.frontiers import Levels, Peeling, ShortestPaths
from ccl_session.graph._partition.grid import ALONE, Axis
from ccl_session.graph._partition.shuffle import shuffle_keys


@dataclass(frozen=True)
class Adjacency:
    """The neighbour lists of all vertices, of which this rank holds one block.

    As in cuGraph, the vertex that a list belongs to is an edge's *major* end, and the neighbour is
    its *minor* end. All ranks must call a method together, unless it says otherwise.
    """

    block: CsrBlock
    major: Axis
    minor: Axis

    @property
    def xp(self) -> Any:
        return self.block.xp

    @property
    def kernels(self) -> Any:
        return get_kernels(self.xp)

    @property
    def owned(self) -> Owned:
        return Owned(self.major.own.start, self.minor.own.start, self.major.slots)

    def with_weights(self, weights: Array | None) -> Adjacency:
        """Return the same edges with another value for each. This doesn't communicate."""
        return replace(self, block=replace(self.block, weights=weights))

    def unweighted(self) -> Adjacency:
        return self if self.block.weights is None else self.with_weights(None)

    def transposed_block(self) -> CsrBlock:
        """Return this rank's edges by their minor ends. This doesn't communicate."""
        xp, block, kernels = self.xp, self.block, self.kernels
        names = xp.arange(block.height), xp.arange(block.width)
        keys, weights = kernels.block_keys(block, *names, block.height, Direction.REVERSE, True)
        keys, weights = kernels.merge_keys(keys, weights, "keep")
        transposed: CsrBlock = kernels.compress(keys, weights, block.width, block.height, 0)
        return transposed

    def major_degrees(self) -> Array:
        return self.major.reduce_scatter(self.block.row_lengths())

    def minor_sums(self) -> Array:
        """Return, for each slot, the weight or the number of the edges whose minor end it is."""
        return self.minor.reduce_scatter(self.kernels.column_sums(self.block))

    def product(self, dtype: str = "float64") -> Callable[[Array], Array]:
        """Return a function that sums each vertex's neighbours' values, weighted by the edges.

        Its argument and result have a value for each slot. A call may overwrite the last result.
        """
        multiply = self.kernels.product(self.block, dtype)
        return lambda x: self.major.reduce_scatter(multiply(self.minor.allgather(x)))

    def min_plus(self, x: Array) -> Array:
        """Return each slot's least ``x + weight`` over the edges whose minor end it is.

        ``x`` has a row for each slot. Its columns are independent.
        """
        lowest = self.kernels.min_plus(self.block, self.major.allgather(x))
        return self.minor.reduce_scatter(lowest, "min")

    def pull(self, frontier: Array, wanted: Array) -> tuple[Array, Array, int]:
        """Look for a neighbour among the ``frontier`` slots of each slot in the mask ``wanted``.

        Return the slots that have one, which may repeat, the numbers of those neighbours, and how
        many edges this rank read.
        """
        in_frontier = self.xp.zeros(len(wanted), bool)
        in_frontier[frontier] = True
        majors, minors, scanned = self.kernels.pull(
            self.block, self.major.allgather(wanted), self.minor.allgather(in_frontier)
        )
        slots, neighbours = self.major.send_to_owners(majors, self.minor.numbers(minors))
        return slots, neighbours, scanned

    def levels(self, sources: Array, names: Array | None = None) -> Levels:
        """Return a search that pulls, on the host, from the slots ``sources``.

        ``names`` are as for ``shortest_paths``.
        """
        names = self.minor.all_numbers(np) if names is None else self.minor.allgather(names)
        local = self.kernels.Levels(self.block, self.owned, names)
        return Levels(local, self.major, self.minor, sources)

    def shortest_paths(self, names: Array | None = None) -> ShortestPaths:
        """Return a frontier that pushes distances from major to minor ends.

        Parents are vertex numbers, unless ``names`` gives another int32 for each slot.
        """
        names = self.major.all_numbers(self.xp) if names is None else self.major.allgather(names)
        local = self.kernels.Relaxation(self.block, self.owned, names)
        return ShortestPaths(local, self.block, self.major, self.minor)

    def peeling(self, degrees: Array) -> Peeling:
        """Return a frontier that removes vertices, from the given degree of each slot."""
        local = self.kernels.Peeling(self.block, self.owned, degrees)
        return Peeling(local, self.block, self.major, self.minor)

    def contract_components(self) -> tuple[Array, Array, Array]:
        """Link each vertex to the least vertex of its component within this rank's block.

        Return that root for each slot, and then two arrays that pair other ranks' vertices with
        their roots. All are vertex numbers, and a pair need not be an edge of the graph. This
        doesn't communicate.
        """
        xp, own_rows, own_columns = self.xp, self.major.own, self.minor.own
        # The nodes are the columns, and then the rows of other ranks' vertices.
        rows, columns = self.major.all_numbers(xp), self.minor.all_numbers(xp)
        numbers = xp.concatenate([columns, rows[: own_rows.start], rows[own_rows.stop :]])
        nodes = xp.arange(len(numbers), dtype="int32")
        before = len(columns) + own_rows.start
        row_nodes = xp.concatenate(
            [nodes[len(columns) : before], nodes[own_columns], nodes[before:]]
        )
        roots = numbers[self.kernels.find_roots(self.block, row_nodes, numbers)]
        is_edge = roots != numbers
        is_edge[own_columns] = False
        return roots[own_columns], numbers[is_edge], roots[is_edge]

    def renamed_keys(
        self, names: Array, width: int, direction: Direction
    ) -> tuple[Array, Array | None]:
        """Return ``block_keys`` of the edges between different names, given each slot's name."""
        rows, columns = self.major.allgather(names), self.minor.allgather(names)
        keys, weights = self.kernels.block_keys(self.block, rows, columns, width, direction, False)
        return keys, weights

    def contract(
        self, everyone: Axis, names: Array, directions: Sequence[Direction], combine: str | None
    ) -> NeighbourLists:
        """Return the graph in which each slot's vertex becomes the one at its name's index.

        ``names`` are as for ``block_keys``, with indices of the axis of all ranks, ``everyone``.
        Loops are dropped, and repeats are combined as by ``merge_keys``.
        """
        height, width = everyone.slots, everyone.span
        parts = [self.renamed_keys(names, width, direction) for direction in directions]
        keys, weights = parts[0]
        if len(parts) > 1:
            keys = self.xp.concatenate([part[0] for part in parts])
            weights = None if weights is None else self.xp.concatenate([part[1] for part in parts])
        del parts
        keys, weights = shuffle_keys(everyone.comm, keys, weights, combine, height * width)
        block = self.kernels.compress(keys, weights, height, width, everyone.own.start * width)
        return NeighbourLists(block, Axis(ALONE, height, 1, 1), everyone)

    def neighbour_lists(self, everyone: Axis, both_ways: bool) -> NeighbourLists:
        """Move each list to its vertex's owner, without loops.

        With ``both_ways``, an edge is also listed at its minor end, so a neighbour may repeat.
        """
        names = self.xp.arange(everyone.own.start, everyone.own.stop)
        directions = [Direction.FORWARD, Direction.REVERSE] if both_ways else [Direction.FORWARD]
        return self.contract(everyone, names, directions, "keep")


class NeighbourLists(Adjacency):
    """An adjacency in which each rank has the whole lists of its own vertices.

    A row is a slot, and the minor axis is that of all ranks.
    """
