"""Collectives over several hosts, which work inside each host first to spare the network."""

from __future__ import annotations

from collections.abc import Sequence

from ccl_session.backends.host.algorithms import CHUNK_BYTES, SMALL_BYTES, FlatAlgorithms
from ccl_session.backends.host.steps import NOTHING, Span, Steps


class HierarchicalAlgorithms:
    """The collectives of ``FlatAlgorithms`` in two levels. ``hosts`` lists each host's ranks."""

    def __init__(
        self,
        steps: Steps,
        ranks: Sequence[int],
        world_rank: int,
        hosts: Sequence[Sequence[int]],
        ring_bytes: int,
    ) -> None:
        self.steps, self.ranks, self._world_rank, self._hosts = steps, ranks, world_rank, hosts
        own_host = next(host for host in hosts if world_rank in host)
        self._local = FlatAlgorithms(steps, own_host, world_rank, ring_bytes)
        # A ring in this order enters and leaves each host once.
        self._by_host = [rank for host in hosts for rank in host]
        self._index = {rank: index for index, rank in enumerate(ranks)}

    def allreduce(self, src: Span, dst: Span, itemsize: int) -> None:
        """Split the data into lanes. The n-th rank of each host reduces lane n across hosts."""
        local = self._local
        lanes = 1 if src.nbytes <= SMALL_BYTES else min(map(len, self._hosts))
        step = CHUNK_BYTES * lanes * len(self._hosts)
        for start in range(0, src.nbytes, step):
            terms, totals = (
                span.part(start, step).shares(lanes, itemsize) + [NOTHING] * (local.size - lanes)
                for span in (src, dst)
            )
            own = totals[local.rank]
            local.reduce_scatter(terms, own)
            if local.rank < lanes:
                self._across([host[local.rank] for host in self._hosts]).allreduce(
                    own, own, itemsize
                )
            local.allgather(own, totals)

    def reduce(self, src: Span, dst: Span, root: int) -> None:
        local, (leaders, leader, root_host) = self._local, self._leaders(root)
        step = CHUNK_BYTES * len(leaders)
        with self.steps.scratch(min(src.nbytes, step) if local.rank == leader else 0) as (scratch,):
            for start in range(0, src.nbytes, step):
                chunk = src.part(start, step)
                subtotal = scratch.part(0, chunk.nbytes)
                local.reduce(chunk, subtotal, leader)
                if local.rank == leader:
                    self._across(leaders).reduce(subtotal, dst.part(start, step), root_host)

    def reduce_scatter(self, terms: Sequence[Span], dst: Span) -> None:
        self._across(self._by_host).reduce_scatter(self._in_host_order(terms), dst)

    def broadcast(self, src: Span, dst: Span, root: int) -> None:
        local, (leaders, leader, root_host) = self._local, self._leaders(root)
        step = CHUNK_BYTES * max(len(leaders), 16)
        for start in range(0, dst.nbytes, step):
            chunk = dst.part(start, step)
            if local.rank == leader:
                self._across(leaders).broadcast(src.part(start, step), chunk, root_host)
            local.broadcast(chunk, chunk, leader)

    def allgather(self, src: Span, blocks: Sequence[Span]) -> None:
        steps, local, ordered = self.steps, self._local, self._in_host_order(blocks)
        sizes = [block.nbytes for block in ordered]
        if sum(sizes) > SMALL_BYTES:
            self._across(self._by_host).allgather(src, ordered)
            return
        with steps.scratch(sum(sizes)) as (held,):
            parts = dict(zip(self._by_host, held.blocks(sizes), strict=True))
            if local.rank == 0:
                steps.copy(parts[self._world_rank], src)
                for rank in local.ranks[1:]:
                    steps.receive(rank, parts[rank])
                steps.wait()
                of_hosts = held.blocks([sum(parts[r].nbytes for r in host) for host in self._hosts])
                leaders = self._across([host[0] for host in self._hosts])
                leaders.allgather(of_hosts[leaders.rank], of_hosts)
            else:
                steps.send(local.ranks[0], src)
            local.broadcast(held, held, 0)
            for block, part in zip(ordered, parts.values(), strict=True):
                steps.copy(block, part)

    def barrier(self) -> None:
        self._local.barrier()
        if self._local.rank == 0:
            self._across([host[0] for host in self._hosts]).barrier()
        self._local.barrier()

    def _across(self, ranks: Sequence[int]) -> FlatAlgorithms:
        return FlatAlgorithms(self.steps, ranks, self._world_rank)

    def _leaders(self, root: int) -> tuple[list[int], int, int]:
        """Return each host's leader, the local rank of this host's, and the root's host index."""
        at_root = self.ranks[root]
        leaders = [at_root if at_root in host else host[0] for host in self._hosts]
        own = next(index for index, rank in enumerate(self._local.ranks) if rank in leaders)
        return leaders, own, leaders.index(at_root)

    def _in_host_order(self, spans: Sequence[Span]) -> list[Span]:
        return [spans[self._index[rank]] for rank in self._by_host]
