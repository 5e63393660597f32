"""The collective algorithms in host memory, for any number of ranks.

Small messages take a logarithmic number of steps. Large ones go round a ring or down a chain in
chunks, so that each byte crosses a link a constant number of times and stays in cache meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from ccl_session.backends.host.transport import Transfer, Transport
from ccl_session.backends.protocol import Array, Group, Message, Ticket

CHUNK_BYTES = 512 * 1024
#: Up to here the number of steps matters more than the bytes in them.
SMALL_BYTES = 64 * 1024

_NOTHING = np.empty(0, np.uint8)


class HostKernel(NamedTuple):
    ufunc: np.ufunc
    dtype: np.dtype[Any]

    def combine(self, left: Array, right: Array, out: Array) -> None:
        ufunc, dtype = self
        if len(out) == dtype.itemsize:
            # For one element NumPy picks its loop, and so the last bit, by which operand is out.
            out.view(dtype)[:] = ufunc(left.view(dtype), right.view(dtype))
        else:
            ufunc(left.view(dtype), right.view(dtype), out.view(dtype))


def _blocks(buffer: Array, counts: Sequence[int]) -> list[Array]:
    return [buffer[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


class HostGroup(Group):
    def __init__(
        self,
        ranks: Sequence[int],
        transport: Transport,
        scratch: Array,
        new_group: Callable[[Sequence[int]], Group],
    ) -> None:
        super().__init__(ranks, transport.rank)
        self._transport = transport
        self._scratch = tuple(scratch)
        self._new_group = new_group
        self._next, self._previous = self._at(1), self._at(-1)

    def allreduce(self, call: Ticket, src: Array, dst: Array, kernel: HostKernel) -> None:
        if self.size == 1:
            dst[:] = src
        elif len(src) <= SMALL_BYTES:
            self._double(call.tag, src, dst, kernel)
        else:
            itemsize = kernel.dtype.itemsize
            for start in range(0, len(src), CHUNK_BYTES * self.size):
                items = min(CHUNK_BYTES * self.size, len(src) - start) // itemsize
                cuts = [start + items * i // self.size * itemsize for i in range(self.size + 1)]
                results = [dst[a:b] for a, b in pairwise(cuts)]
                terms = [src[a:b] for a, b in pairwise(cuts)]
                self._ring_reduce(call.tag, terms, results[self.rank], kernel)
                self._ring_gather(call.tag, results)

    def reduce(self, call: Ticket, src: Array, dst: Array, kernel: HostKernel, root: int) -> None:
        if self.size == 1:
            dst[:] = src
            return
        transport = self._transport
        parent, children = self._tree(root, len(src))
        for start in range(0, len(src), CHUNK_BYTES):
            partial = src[start : start + CHUNK_BYTES]
            incoming, total = (scratch[: len(partial)] for scratch in self._scratch)
            if parent is None:
                total = dst[start : start + CHUNK_BYTES]
            for child in reversed(children):
                transport.wait([transport.irecv(child, call.tag, incoming)])
                kernel.combine(partial, incoming, total)
                partial = total
            if parent is not None:
                transport.wait([transport.isend(parent, call.tag, partial)])

    def reduce_scatter(
        self, call: Ticket, src: Array, dst: Array, kernel: HostKernel, counts: Sequence[int]
    ) -> None:
        if self.size == 1:
            dst[:] = src
        elif len(src) <= SMALL_BYTES and self.size > 2:
            total = np.empty_like(src)
            self._double(call.tag, src, total, kernel)
            dst[:] = _blocks(total, counts)[self.rank]
        else:
            blocks = _blocks(src, counts)
            for start in range(0, max(counts), CHUNK_BYTES):
                chunk = slice(start, start + CHUNK_BYTES)
                self._ring_reduce(call.tag, [block[chunk] for block in blocks], dst[chunk], kernel)

    def broadcast(self, call: Ticket, buffer: Array, root: int) -> None:
        transport = self._transport
        parent, children = self._tree(root, len(buffer))
        sends: list[Transfer] = []
        for start in range(0, len(buffer), CHUNK_BYTES):
            chunk = buffer[start : start + CHUNK_BYTES]
            if parent is not None:
                transport.wait([transport.irecv(parent, call.tag, chunk)])
            sends += [transport.isend(child, call.tag, chunk) for child in children]
        transport.wait(sends)

    def allgather(self, call: Ticket, src: Array, dst: Array, counts: Sequence[int]) -> None:
        if len(dst) <= SMALL_BYTES and self.size > 3:
            self._bruck_gather(call.tag, src, dst, counts)
            return
        blocks = _blocks(dst, counts)
        # The neighbour starts on the original while this rank copies it into place.
        first = [self._transport.isend(self._next, call.tag, src)] if self.size > 1 else []
        blocks[self.rank][:] = src
        if first:
            first.append(self._transport.irecv(self._previous, call.tag, blocks[self.rank - 1]))
            self._transport.wait(first)
            self._ring_gather(call.tag, blocks, first_step=1)

    def exchange(self, call: Ticket, sends: list[Message], receives: list[Message]) -> None:
        transport, ranks = self._transport, self.ranks
        transfers = [transport.irecv(ranks[peer], tag, data) for peer, tag, data in receives]
        # Each rank begins with its own neighbour, so that no rank is sent to by all at once.
        staggered = sorted(sends, key=lambda send: (send[0] - self.rank) % self.size)
        transfers += [transport.isend(ranks[peer], tag, data) for peer, tag, data in staggered]
        transport.wait(transfers)

    def barrier(self, call: Ticket) -> None:
        for step in range((self.size - 1).bit_length()):
            dest, source = self._at(1 << step), self._at(-1 << step)
            self._transport.swap(call.tag, dest, _NOTHING, source, _NOTHING)

    def split(self, call: Ticket, parts: Sequence[Sequence[int]]) -> Group | None:
        mine = next((part for part in parts if self.rank in part), None)
        return None if mine is None else self._new_group([self.ranks[rank] for rank in mine])

    def _at(self, distance: int) -> int:
        return self.ranks[(self.rank + distance) % self.size]

    def _tree(self, root: int, nbytes: int) -> tuple[int | None, list[int]]:
        """Parent and children: in a chain if there are chunks to fill it, else a binomial tree."""
        place = (self.rank - root) % self.size
        if nbytes >= self.size * CHUNK_BYTES:
            up, down = 1, [1]
        else:
            up = place & -place or 1 << self.size.bit_length()
            down = [1 << bit for bit in reversed(range(up.bit_length() - 1))]
        children = [self._at(step) for step in down if place + step < self.size]
        return self._at(-up) if place else None, children

    def _double(self, tag: int, src: Array, dst: Array, kernel: HostKernel) -> None:
        """Recursive doubling. Ranks beyond a power of two hand their data to a partner."""
        transport, rank, ranks = self._transport, self.rank, self.ranks
        core = 1 << self.size.bit_length() - 1
        if rank >= core:
            transport.wait([transport.isend(ranks[rank - core], tag, src)])
            transport.wait([transport.irecv(ranks[rank - core], tag, dst)])
            return
        incoming = self._scratch[0][: len(src)]
        has_extra = rank + core < self.size
        if has_extra:
            transport.wait([transport.irecv(ranks[rank + core], tag, incoming)])
            kernel.combine(src, incoming, dst)
            src = dst
        distance = 1
        while distance < core:
            partner = ranks[rank ^ distance]
            transport.swap(tag, partner, src, partner, incoming)
            # The same operand order on both sides gives the same bits, for -0.0 and NaN too.
            if rank & distance:
                kernel.combine(incoming, src, dst)
            else:
                kernel.combine(src, incoming, dst)
            src = dst
            distance <<= 1
        if has_extra:
            transport.wait([transport.isend(ranks[rank + core], tag, dst)])

    def _ring_reduce(self, tag: int, terms: list[Array], result: Array, kernel: HostKernel) -> None:
        """Leaves the total of everyone's ``terms[rank]`` in ``result``."""
        outgoing = terms[self.rank - 1]
        for step in range(2, self.size + 1):
            term = terms[self.rank - step]
            incoming = self._scratch[step & 1][: len(term)]
            self._transport.swap(tag, self._next, outgoing, self._previous, incoming)
            outgoing = result if step == self.size else incoming
            kernel.combine(incoming, term, outgoing)

    def _ring_gather(self, tag: int, blocks: list[Array], first_step: int = 0) -> None:
        for step in range(first_step, self.size - 1):
            outgoing, incoming = blocks[self.rank - step], blocks[self.rank - step - 1]
            self._transport.swap(tag, self._next, outgoing, self._previous, incoming)

    def _bruck_gather(self, tag: int, src: Array, dst: Array, counts: Sequence[int]) -> None:
        """Doubles what each rank holds, in an order that starts at its own block."""
        ends = list(accumulate([*counts[self.rank :], *counts[: self.rank]], initial=0))
        held = self._scratch[0][: len(dst)]
        held[: len(src)] = src
        have = 1
        while have < self.size:
            more = min(have, self.size - have)
            outgoing, incoming = held[: ends[more]], held[ends[have] : ends[have + more]]
            self._transport.swap(tag, self._at(-have), outgoing, self._at(have), incoming)
            have += more
        wrap = ends[self.size - self.rank]
        np.concatenate([held[wrap:], held[:wrap]], out=dst)
