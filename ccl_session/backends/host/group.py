"""A communicator in host memory: it turns each collective into a schedule for the engine."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from ccl_session.backends.composite import HostCompositeSchedule, SerialQueue
from ccl_session.backends.host.algorithms import SMALL_BYTES, FlatAlgorithms
from ccl_session.backends.host.hierarchy import HierarchicalAlgorithms
from ccl_session.backends.host.kernels import HostKernel
from ccl_session.backends.host.steps import BufferId, Span, Steps
from ccl_session.backends.host.transport import Transport
from ccl_session.backends.protocol import Group, Message, Rounds
from ccl_session.backends.work import CallHeader, Schedule


def _src(nbytes: int, start: int = 0) -> Span:
    return Span(BufferId.SRC, start, nbytes)


def _dst(nbytes: int, start: int = 0) -> Span:
    return Span(BufferId.DST, start, nbytes)


class HostGroup(Group):
    """A list of ranks on the fabric's transport, with a helper thread for its composite calls."""

    def __init__(
        self,
        ranks: Sequence[int],
        transport: Transport,
        new_group: Callable[[Sequence[int]], Group],
    ) -> None:
        super().__init__(ranks, transport.rank)
        self._transport = transport
        self._new_group = new_group
        self._composite_queue = SerialQueue()
        hosts = defaultdict(list)
        for rank in self.ranks:
            hosts[transport.host_of[rank]].append(rank)
        self._hosts = list(hosts.values())

    def allreduce(self, nbytes: int, kernel: HostKernel) -> Schedule:
        algorithms = self._algorithms()
        algorithms.allreduce(_src(nbytes), _dst(nbytes), kernel.itemsize)
        return self._transport.compile(algorithms.steps, kernel)

    def reduce(self, nbytes: int, kernel: HostKernel, root: int) -> Schedule:
        algorithms = self._algorithms()
        algorithms.reduce(_src(nbytes), _dst(nbytes), root)
        return self._transport.compile(algorithms.steps, kernel)

    def reduce_scatter(self, sizes: Sequence[int], kernel: HostKernel) -> Schedule:
        algorithms, src, dst = self._algorithms(), _src(sum(sizes)), _dst(sizes[self.rank])
        if src.nbytes <= SMALL_BYTES and self.size > 2 and len(self._hosts) > 1:
            # An allreduce takes fewer steps than a ring.
            with algorithms.steps.scratch(src.nbytes) as (total,):
                algorithms.allreduce(src, total, kernel.itemsize)
                algorithms.steps.copy(dst, total.blocks(sizes)[self.rank])
        else:
            algorithms.reduce_scatter(src.blocks(sizes), dst)
        return self._transport.compile(algorithms.steps, kernel)

    def broadcast(self, nbytes: int, root: int) -> Schedule:
        algorithms = self._algorithms()
        algorithms.broadcast(_src(nbytes), _dst(nbytes), root)
        return self._transport.compile(algorithms.steps)

    def allgather(self, sizes: Sequence[int]) -> Schedule:
        algorithms = self._algorithms()
        algorithms.allgather(_src(sizes[self.rank]), _dst(sum(sizes)).blocks(sizes))
        return self._transport.compile(algorithms.steps)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Schedule:
        steps, rank = Steps(), self.rank
        for peer, offset, nbytes in receives:
            if peer != rank:
                steps.receive(self.ranks[peer], _dst(nbytes, offset), even_if_empty=True)
        send = steps.send_single_copy if len(sends) + len(receives) > 1 else steps.send_while_idle
        # Each rank sends to its next neighbour first, so that all do not send to one rank at once.
        for peer, offset, nbytes in sorted(sends, key=lambda m: (m.peer - rank - 1) % self.size):
            if peer != rank:
                send(self.ranks[peer], _src(nbytes, offset), even_if_empty=True)
            else:
                home = next(message.offset for message in receives if message.peer == rank)
                steps.copy(_dst(nbytes, home), _src(nbytes, offset))
        return self._transport.compile(steps)

    def barrier(self) -> Schedule:
        algorithms = self._algorithms()
        algorithms.barrier()
        return self._transport.compile(algorithms.steps)

    def composite(self, rounds: Rounds) -> Schedule:
        return HostCompositeSchedule(rounds, self._composite_queue, self._transport.abort_signal)

    def split(self, call: CallHeader, parts: Sequence[Sequence[int]]) -> Group | None:
        mine = next((part for part in parts if self.rank in part), None)
        return None if mine is None else self._new_group([self.ranks[rank] for rank in mine])

    def free(self, call: CallHeader) -> None:
        self.barrier().run(call, None, None)

    def _algorithms(self) -> FlatAlgorithms | HierarchicalAlgorithms:
        hosts, world_rank = self._hosts, self._transport.rank
        ring_bytes = self._transport.ring_bytes
        if 1 < len(hosts) < self.size:
            return HierarchicalAlgorithms(Steps(), self.ranks, world_rank, hosts, ring_bytes)
        return FlatAlgorithms(Steps(), self.ranks, world_rank, ring_bytes if len(hosts) == 1 else 0)
