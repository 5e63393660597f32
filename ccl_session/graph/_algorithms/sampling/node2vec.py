"""A step of node2vec (Grover and Leskovec, 2016), which runs at the current vertices' owners.

An edge is proposed by its weight, and accepted by its bias, so a hub costs no more than another
vertex. A walk that has had as many proposals refused as it has edges weighs them all instead.
Either way the distribution is exact.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.sampling import streams
from ccl_session.graph._algorithms.sampling.lists import Choices
from ccl_session.graph._algorithms.sampling.sampler import Sampler
from ccl_session.graph._kernels.arrays import indptr_of, repeat, run_starts
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.plain.pieces import pieces


class _Walks(NamedTuple):
    rows: Array
    previous: Array
    random: Array

    def take(self, chosen: Array) -> _Walks:
        return _Walks(*(column[chosen] for column in self))


@dataclass(frozen=True)
class Node2vec:
    sampler: Sampler
    p: float
    q: float

    @property
    def _choices(self) -> Choices:
        return self.sampler.lists.weighted

    def choose(self, rows: Array, random: Array, previous: Array) -> Array:
        """Like ``Choices.choose``, given each walk's previous vertex. All ranks must call this."""
        xp, world = self.sampler.graph.xp, self.sampler.graph.world
        edges = xp.full(len(rows), -1, "int64")
        waiting = xp.flatnonzero(self._choices.totals(rows))
        for round_number in count():
            if not world.allreduce(len(waiting)):
                break
            walks = _Walks(rows, previous, random).take(waiting)
            walks = walks._replace(random=streams.split(walks.random, round_number))
            proposals, lengths = 2**round_number, self._choices.lengths(walks.rows)
            is_short = lengths <= proposals
            for chosen, method in (is_short, self._weigh_all), (~is_short, self._propose):
                work = xp.minimum(lengths[chosen], proposals)
                edges[waiting[chosen]] = self._in_pieces(method, walks.take(chosen), work)
            waiting = waiting[edges[waiting] < 0]
        return edges

    def _in_pieces(
        self, method: Callable[[_Walks, Array], Array], walks: _Walks, work: Array
    ) -> Array:
        """Bound the memory. Each piece asks other ranks, so all have the same number of them."""
        graph, parts = self.sampler.graph, list(pieces(work))
        parts += [slice(0)] * (graph.world.allreduce(len(parts), "max") - len(parts))
        edges = graph.xp.empty(len(work), "int64")
        for part in parts:
            edges[part] = method(walks.take(part), work[part])
        return edges

    def _propose(self, walks: _Walks, counts: Array) -> Array:
        """Return the first of each walk's proposals to be accepted, or -1."""
        xp, choices = self.sampler.graph.xp, self._choices
        # Only one edge leads back. What its bias has above the others' is a case by itself, or a
        # small p would have nearly all proposals refused.
        ceiling, back = max(1, 1 / self.q), choices.find(walks.rows, walks.previous)
        excess, can_return = xp.zeros(len(back)), back >= 0
        excess[can_return] = choices.shares(walks.rows[can_return], back[can_return])
        excess *= max(0, 1 / self.p - ceiling)
        return_chance = excess / (excess + choices.totals(walks.rows) * float(ceiling))

        owners, random = streams.expand(walks.random, counts)
        edges = choices.choose(walks.rows[owners], streams.split(random, 0))
        biases = self._biases(edges, walks.previous[owners])
        returns = streams.fractions(streams.split(random, 1)) < return_chance[owners]
        accepts = streams.fractions(streams.split(random, 2)) * ceiling < biases
        successes = xp.flatnonzero(returns | accepts)
        first = successes[run_starts(owners[successes])]
        found = xp.full(len(back), -1, "int64")
        found[owners[first]] = xp.where(returns[first], back[owners[first]], edges[first])
        return found

    def _weigh_all(self, walks: _Walks, lengths: Array) -> Array:
        xp, choices, block = self.sampler.graph.xp, self._choices, self._choices.block
        _, edges = block.edges_of(walks.rows)
        biases = self._biases(edges, repeat(walks.previous, lengths))
        weights = biases * choices.shares(repeat(walks.rows, lengths), edges)
        indptr = indptr_of(lengths)
        biased = Choices(CsrBlock(indptr, block.indices[edges], weights, block.width))
        return edges[biased.choose(xp.arange(len(lengths)), walks.random)]

    def _biases(self, edges: Array, previous: Array) -> Array:
        choices, neighbours = self._choices, self._choices.block.indices[edges]
        biases = self.sampler.graph.xp.ones(len(edges))
        if self.q != 1:
            (is_far,) = self.sampler.ask(
                lambda rows, wanted: [choices.find(rows, wanted) < 0], previous, neighbours
            )
            biases[is_far] = 1 / self.q
        biases[neighbours == previous] = 1 / self.p
        return biases
