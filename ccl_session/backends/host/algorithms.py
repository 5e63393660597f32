"""The collective algorithms for a flat topology: one host, or one rank on each host.

In shared memory every pair of ranks has its own ring buffer, so ranks send directly to each other.
Over a network, small messages take a logarithmic number of steps, and large ones go round a ring or
down a chain. Large reductions are split into chunks, which stay in cache between steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from ccl_session.backends.host.steps import NOTHING, Span, Steps

#: Over a network, up to this size the number of steps matters more than the bytes sent.
SMALL_BYTES = 64 * 1024
CHUNK_BYTES = 512 * 1024
#: The same two sizes for shared memory.
LOCAL_SMALL_BYTES = 2 * 1024
LOCAL_CHUNK_BYTES = 128 * 1024
#: Up to this many ranks of one host, a small message goes to all others in one step.
DIRECT_RANKS = 8


class FlatAlgorithms:
    """Appends this rank's part of a collective among the world ranks ``ranks`` to ``steps``.

    ``ring_bytes`` is the capacity of a ring buffer if all of them share memory, and 0 otherwise.
    Each collective has waited for its transfers when its steps end.
    """

    def __init__(
        self, steps: Steps, ranks: Sequence[int], world_rank: int, ring_bytes: int = 0
    ) -> None:
        is_local = ring_bytes > 0
        self.steps, self.ranks, self.is_local = steps, ranks, is_local
        self.rank, self.size = ranks.index(world_rank), len(ranks)
        self.chunk_bytes = min(LOCAL_CHUNK_BYTES, ring_bytes // 2) if is_local else CHUNK_BYTES
        self.small_bytes = LOCAL_SMALL_BYTES if is_local else SMALL_BYTES
        self._is_direct = is_local and self.size <= DIRECT_RANKS

    def allreduce(self, src: Span, dst: Span, itemsize: int) -> None:
        if self.size == 1:
            self.steps.copy(dst, src)
        elif self.is_local and self.size == 2:
            self._pair_allreduce(src, dst)
        elif src.nbytes > self.small_bytes:
            step = self.chunk_bytes * self.size
            for start in range(0, src.nbytes, step):
                terms, totals = (
                    s.part(start, step).shares(self.size, itemsize) for s in (src, dst)
                )
                self.reduce_scatter(terms, totals[self.rank])
                self._large_allgather(totals[self.rank], totals)
        elif self._is_direct:
            self._direct_allreduce(src, dst)
        else:
            self._recursive_doubling(src, dst)

    def reduce(self, src: Span, dst: Span, root: int) -> None:
        """Reduce along a tree. ``dst`` is written only at the root."""
        steps, step = self.steps, self.chunk_bytes
        parent, children = self._tree(root, src.nbytes)
        with steps.scratch(*[min(src.nbytes, step)] * 2) as (staging, subtotal):
            for start in range(0, src.nbytes, step):
                partial = src.part(start, step)
                total = (
                    dst.part(start, step) if parent is None else subtotal.part(0, partial.nbytes)
                )
                for child in reversed(children):
                    steps.receive_reduce(child, total, partial, staging)
                    steps.wait()
                    partial = total
                if parent is None:
                    steps.copy(total, partial)
                else:
                    steps.send(parent, partial)
                    steps.wait()

    def reduce_scatter(self, terms: Sequence[Span], dst: Span) -> None:
        """Reduce every rank's ``terms[self.rank]`` into ``dst``, which may be that same span."""
        step, longest = self.chunk_bytes, max(term.nbytes for term in terms)
        reduce_chunk = self._direct_reduce if self.is_local else self._ring_reduce
        if self.size == 1:
            self.steps.copy(dst, terms[0])
            return
        for start in range(0, longest, step):
            reduce_chunk([term.part(start, step) for term in terms], dst.part(start, step))

    def broadcast(self, src: Span, dst: Span, root: int) -> None:
        """Broadcast along a tree. ``src`` is read only at the root."""
        steps = self.steps
        parent, children = self._tree(root, dst.nbytes)
        step = self.chunk_bytes if self.size > 2 else max(dst.nbytes, 1)
        send = steps.send_while_idle if self.size == 2 else steps.send
        for start in range(0, dst.nbytes, step):
            chunk = (src if parent is None else dst).part(start, step)
            if parent is not None:
                steps.receive(parent, chunk)
                steps.wait_for_receives()
            for child in children:
                send(child, chunk)
        steps.wait()
        if parent is None:
            steps.copy(dst, src)

    def allgather(self, src: Span, blocks: Sequence[Span]) -> None:
        """Gather each rank's ``src`` into its block. ``src`` may be this rank's block itself."""
        is_small = sum(block.nbytes for block in blocks) <= self.small_bytes
        if is_small and self.size > 3 and not self._is_direct:
            self._bruck_allgather(src, blocks)
        else:
            self._large_allgather(src, blocks)

    def barrier(self) -> None:
        powers = [[1 << step] for step in range((self.size - 1).bit_length())]
        for distances in [range(1, self.size)] if self._is_direct else powers:
            for distance in distances:
                self.steps.send(self._at(distance), NOTHING, even_if_empty=True)
                self.steps.receive(self._at(-distance), NOTHING, even_if_empty=True)
            self.steps.wait()

    def _at(self, distance: int) -> int:
        return self.ranks[(self.rank + distance) % self.size]

    def _tree(self, root: int, nbytes: int) -> tuple[int | None, list[int]]:
        """Return parent and children: in a chain if the chunks can fill it, else in a tree."""
        place = (self.rank - root) % self.size
        if nbytes >= self.size * self.chunk_bytes:
            up, down = 1, [1]
        elif self._is_direct and nbytes <= self.small_bytes:
            up, down = place, [] if place else list(range(1, self.size))
        else:
            up = place & -place or 1 << self.size.bit_length()
            down = [1 << bit for bit in reversed(range(up.bit_length() - 1))]
        children = [self._at(step) for step in down if place + step < self.size]
        return self._at(-up) if place else None, children

    # Ranks that compute the same total use the same operand order, so that they get the same bits.

    def _pair_allreduce(self, src: Span, dst: Span) -> None:
        """Reduce everything on both ranks. That moves no more bytes than halves, in fewer steps."""
        steps, step, other = self.steps, self.chunk_bytes, self._at(1)
        for start in range(0, src.nbytes, step):
            chunk = src.part(start, step)
            steps.send(other, chunk)
            steps.wait()  # The total may overwrite the chunk.
            steps.receive_reduce(other, dst.part(start, step), chunk, NOTHING, self.rank == 1)
            steps.wait()

    def _direct_allreduce(self, src: Span, dst: Span) -> None:
        steps = self.steps
        with steps.scratch(*[src.nbytes] * self.size) as terms:
            for distance in range(1, self.size):
                steps.send(self._at(distance), src)
                steps.receive(self._at(-distance), terms[self.rank - distance])
            steps.copy(terms[self.rank], src)
            steps.wait()
            for index, term in enumerate(terms[1:]):
                steps.reduce(dst, dst if index else terms[0], term)

    def _recursive_doubling(self, src: Span, dst: Span) -> None:
        """Reduce by recursive doubling. Ranks beyond a power of two go through a partner."""
        steps, rank, ranks = self.steps, self.rank, self.ranks
        core = 1 << self.size.bit_length() - 1
        if rank >= core:
            steps.send(ranks[rank - core], src)
            steps.wait()
            steps.receive(ranks[rank - core], dst)
            steps.wait()
            return
        with steps.scratch(src.nbytes) as (incoming,):
            if has_extra := rank + core < self.size:
                steps.receive_reduce(ranks[rank + core], dst, src, incoming)
                steps.wait()
                src = dst
            for distance in (1 << bit for bit in range(core.bit_length() - 1)):
                steps.send(ranks[rank ^ distance], src)
                steps.receive(ranks[rank ^ distance], incoming)
                steps.wait()
                steps.reduce(dst, *((incoming, src) if rank & distance else (src, incoming)))
                src = dst
            if has_extra:
                steps.send(ranks[rank + core], dst)

    def _direct_reduce(self, terms: Sequence[Span], total: Span) -> None:
        steps, partial = self.steps, terms[self.rank]
        for distance in range(1, self.size):
            steps.send(self._at(distance), terms[(self.rank + distance) % self.size])
        for distance in range(1, self.size):
            steps.receive_reduce(self._at(-distance), total, partial, NOTHING)
            steps.wait_for_receives()
            partial = total
        steps.wait()

    def _ring_reduce(self, terms: Sequence[Span], total: Span) -> None:
        steps, outgoing = self.steps, terms[self.rank - 1]
        with steps.scratch(*[max(term.nbytes for term in terms)] * 2) as partials:
            for step in range(2, self.size + 1):
                term = terms[self.rank - step]
                staging = partials[step & 1].part(0, term.nbytes)
                steps.send(self._at(1), outgoing)
                outgoing = total if step == self.size else staging
                steps.receive_reduce(self._at(-1), outgoing, term, staging)
                steps.wait()

    def _large_allgather(self, src: Span, blocks: Sequence[Span]) -> None:
        steps, rank = self.steps, self.rank
        for distance in range(1, self.size):
            if self.is_local:
                steps.send_single_copy(self._at(distance), src)
                steps.receive(self._at(-distance), blocks[rank - distance])
            else:
                steps.send(self._at(1), src if distance == 1 else blocks[rank - distance + 1])
                steps.receive(self._at(-1), blocks[rank - distance])
                if distance < self.size - 1:
                    steps.wait_for_receives()
        steps.copy(blocks[rank], src)
        steps.wait()

    def _bruck_allgather(self, src: Span, blocks: Sequence[Span]) -> None:
        """Double the blocks held in each step, in an order that starts at the rank's own."""
        steps, rotated = self.steps, [*blocks[self.rank :], *blocks[: self.rank]]
        sizes = [block.nbytes for block in rotated]
        ends = list(accumulate(sizes, initial=0))
        with steps.scratch(ends[-1]) as (held,):
            steps.copy(held.part(0, src.nbytes), src)
            have = 1
            while have < self.size:
                more = min(have, self.size - have)
                steps.send(self._at(-have), held.part(0, ends[more]))
                steps.receive(self._at(have), held.part(ends[have], ends[have + more] - ends[have]))
                steps.wait()
                have += more
            for block, part in zip(rotated, held.blocks(sizes), strict=True):
                steps.copy(block, part)
