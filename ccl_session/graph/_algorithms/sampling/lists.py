"""Whole lists of out-neighbours, in an order that doesn't depend on the grid, to choose from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ccl_session._common.arrays import Array, get_array_module
from ccl_session.graph._algorithms.sampling import streams
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._kernels.arrays import repeat, scatter_reduce
from ccl_session.graph._kernels.block import CsrBlock, Direction
from ccl_session.graph._partition.id_order import IdOrder
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.shuffle import shuffle_keys

_TOTAL_BITS = 52


def _exponents(values: Array) -> Array:
    """Like ``frexp(values)[1]`` for positive float64, which CuPy on ROCm rounds to float32."""
    # A subnormal number's bits show its exponent only once it is scaled up.
    shifts = (values < 1).astype("int64") * 64
    return (get_array_module(values).ldexp(values, shifts).view("int64") >> 52) - 1022 - shifts


@dataclass(frozen=True)
class Choices:
    """Chooses among the edges of a block's rows. An edge is its position in ``block.indices``.

    The chance of an edge is its *share* of its row's total. Shares are whole numbers, so that their
    sums are the same wherever the row is. Without weights they are all 1.
    """

    block: CsrBlock

    @cached_property
    def _cumulative(self) -> Array:
        """The sum of the shares in each edge's row, up to and including its own."""
        xp, block, rows = self.block.xp, self.block, self.block.majors()
        weights, greatest = block.weights, xp.zeros(block.height)
        assert weights is not None
        scatter_reduce(greatest, rows, weights, "max")
        bits = _TOTAL_BITS - _exponents(greatest) - _exponents(block.row_lengths() * 1.0)
        shares = xp.maximum(xp.rint(xp.ldexp(weights, bits[rows])), weights > 0).astype("uint64")
        # The sums may wrap around, but their differences within a row are right.
        sums = xp.concatenate([xp.zeros(1, "uint64"), xp.cumsum(shares)])
        return (sums[1:] - repeat(sums[block.indptr[:-1]], block.row_lengths())).view("int64")

    def lengths(self, rows: Array) -> Array:
        return self.block.indptr[rows + 1] - self.block.indptr[rows]

    def totals(self, rows: Array) -> Array:
        """Return the sum of each row's shares."""
        return self._sums_before(rows, self.block.indptr[rows + 1])

    def shares(self, rows: Array, edges: Array) -> Array:
        return self._sums_before(rows, edges + 1) - self._sums_before(rows, edges)

    def _sums_before(self, rows: Array, edges: Array) -> Array:
        sums = edges - self.block.indptr[rows]
        if self.block.weights is not None:
            filled = self.block.xp.flatnonzero(sums)
            sums[filled] = self._cumulative[edges[filled] - 1]
        return sums

    def choose(self, rows: Array, random: Array) -> Array:
        """Use a stream to choose an edge of each row. Give -1 if the row's total is zero."""
        totals = self.totals(rows)
        drawn = streams.integers(random, totals)
        if self.block.weights is None:
            edges = self.block.indptr[rows] + drawn
        else:
            edges = self._search(self._cumulative, rows, drawn + 1)
        edges[totals == 0] = -1
        return edges

    def find(self, rows: Array, neighbours: Array) -> Array:
        """Return the edge from each row to the given neighbour, or -1 if there is none."""
        edges = self._search(self.block.indices, rows, neighbours.astype("int64"))
        found = edges < self.block.indptr[rows + 1]
        inside = self.block.xp.flatnonzero(found)
        found[inside] = self.block.indices[edges[inside]] == neighbours[inside]
        edges[~found] = -1
        return edges

    def _search(self, values: Array, rows: Array, wanted: Array) -> Array:
        indptr, kernels = self.block.indptr, get_kernels(self.block.xp)
        return kernels.search_ranges(values, indptr[rows], indptr[rows + 1], wanted)


@dataclass(frozen=True)
class OutLists:
    """The out-edges of a rank's own vertices. A row is a slot, and a neighbour is an ordinal."""

    weighted: Choices
    order: IdOrder

    @classmethod
    def of(cls, graph: LocalGraph) -> OutLists:
        """Make the lists, and keep them with the graph, as a sample is often much less work."""
        partition = graph.partition
        # A job that was cancelled may have left them on only some ranks.
        if graph.world.allreduce(int(partition.out_lists is None)):
            partition.out_lists = cls._build(graph)
        lists: OutLists = partition.out_lists
        return lists

    @classmethod
    def _build(cls, graph: LocalGraph) -> OutLists:
        edges, everyone = graph.incoming, graph.grid.all_ranks
        height, width, first = everyone.slots, everyone.span, everyone.own.start
        order = IdOrder.of(graph)
        targets = edges.major.allgather(order.ordinals.astype("int64"))
        sources = edges.minor.allgather(graph.xp.arange(first, first + height))
        keys, weights = edges.kernels.block_keys(
            edges.block, targets, sources, width, Direction.REVERSE, True
        )
        keys, weights = shuffle_keys(graph.world, keys, weights, "keep", height * width)
        block = edges.kernels.compress(keys, weights, height, width, first * width)
        return cls(Choices(block), order)

    @property
    def block(self) -> CsrBlock:
        return self.weighted.block

    @property
    def uniform(self) -> Choices:
        return Choices(CsrBlock(self.block.indptr, self.block.indices, None, self.block.width))

    def describe(self, edges: Array) -> list[Array]:
        """Return the edges' neighbours, and their weights if they have any. -1 gives -1."""
        xp, present = self.block.xp, self.block.xp.flatnonzero(edges >= 0)
        columns = []
        for values in self.block.indices, self.block.weights:
            if values is not None:
                columns.append(xp.full(len(edges), -1, values.dtype))
                columns[-1][present] = values[edges[present]]
        return columns
