"""The collectives as NCCL or RCCL operations. Variable sizes become groups of operations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, partial

import numpy as np

from ccl_session.backends.ccl.binding import NO_COLOR, UNIQUE_ID_BYTES, NativeOp
from ccl_session.backends.ccl.kernels import BYTE, OPS, CclKernel
from ccl_session.backends.ccl.launcher import Batch
from ccl_session.backends.ccl.native_comm import NativeComm
from ccl_session.backends.ccl.resources import GpuResources
from ccl_session.backends.ccl.schedules import BarrierSchedule, GpuCompositeSchedule, NativeSchedule
from ccl_session.backends.protocol import Array, Group, Message, Rounds, messages_of
from ccl_session.backends.work import CallHeader, Schedule


class CclGroup(Group):
    """A group that is backed by native communicators, which the driver owns.

    ``comm`` is non-blocking, and serves the calls that may have to connect: splits and messages.
    The library starts a thread for each call on it, so collectives run on a blocking child instead,
    unless the settings or the library rule that out.
    """

    def __init__(
        self, resources: GpuResources, ranks: Sequence[int], world_rank: int, comm: NativeComm
    ) -> None:
        super().__init__(ranks, world_rank)
        resources.groups_created += 1
        self._resources = resources
        self._driver = driver = resources.driver
        self._comm = self._for_collectives = comm
        self._blocking_comm: NativeComm | None = None
        self.is_connected = resources.blocking_collectives
        if resources.blocking_collectives and self.size > 1:
            self._for_collectives = driver.split(comm, 0, self.rank, self.size, blocking=True)
            driver.connect_algorithms(self._for_collectives, resources.token.data.ptr)

    @cached_property
    def on_host(self) -> Group:
        return self._resources.host.group_of(self.ranks)

    def allreduce(self, nbytes: int, kernel: CclKernel) -> NativeSchedule:
        return self._collective([_reduction("ncclAllReduce", nbytes, kernel)], kernel.scalar)

    def reduce(self, nbytes: int, kernel: CclKernel, root: int) -> Schedule:
        return self._collective([_reduction("ncclReduce", nbytes, kernel, root)], kernel.scalar)

    def reduce_scatter(self, sizes: Sequence[int], kernel: CclKernel) -> Schedule:
        if len(set(sizes)) == 1:
            operations = [_reduction("ncclReduceScatter", sizes[0], kernel)]
        else:
            operations = [
                _reduction("ncclReduce", nbytes, kernel, root, offset)
                for root, offset, nbytes in messages_of(sizes)
            ]
        return self._collective(operations, kernel.scalar)

    def broadcast(self, nbytes: int, root: int) -> Schedule:
        return self._collective([NativeOp("ncclBroadcast", 0, 0, nbytes, BYTE, peer=root)])

    def allgather(self, sizes: Sequence[int]) -> Schedule:
        if len(set(sizes)) == 1:
            return self._collective([NativeOp("ncclAllGather", 0, 0, sizes[0], BYTE)])
        return self._collective(
            NativeOp("ncclBroadcast", 0, offset, nbytes, BYTE, peer=root)
            for root, offset, nbytes in messages_of(sizes)
        )

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> Schedule:
        operations = [
            *(NativeOp("ncclSend", m.offset, 0, m.nbytes, BYTE, peer=m.peer) for m in sends),
            *(NativeOp("ncclRecv", 0, m.offset, m.nbytes, BYTE, peer=m.peer) for m in receives),
        ]
        own = [operation for operation in operations if operation.peer == self.rank]
        copy = (own[0].src_offset, own[1].dst_offset, own[0].elements) if own else (0, 0, 0)
        batch = Batch(self._comm, (each for each in operations if each.peer != self.rank))
        return NativeSchedule(self._resources.streams, batch, copy)

    def barrier(self) -> Schedule:
        return BarrierSchedule(
            self.allreduce(1, CclKernel(BYTE, OPS["max"], 1)), self._resources.token
        )

    def composite(self, rounds: Rounds) -> Schedule:
        return GpuCompositeSchedule(self._resources.streams, rounds)

    def split(self, call: CallHeader, parts: Sequence[Sequence[int]]) -> Group | None:
        color = next((i for i, part in enumerate(parts) if self.rank in part), NO_COLOR)
        mine = () if color == NO_COLOR else parts[color]
        key = mine.index(self.rank) if mine else 0
        self._resources.wait_for_device()
        if self._driver.library.has("ncclCommSplit"):
            comm = self._driver.split(self._comm, color, key, len(mine))
        else:
            unique_ids = self._share_unique_ids(call, make_one=bool(mine) and key == 0)
            if mine:
                comm = self._driver.create(len(mine), key, unique_ids[mine[0]].tobytes())
        if not mine:
            return None
        ranks = [self.ranks[rank] for rank in mine]
        return CclGroup(self._resources, ranks, self.ranks[self.rank], comm)

    def free(self, call: CallHeader) -> None:
        self._resources.wait_for_device()
        comms = dict.fromkeys([self._for_collectives, self._comm])
        self._driver.free(list(comms), partial(self.on_host.free, call))

    def native_handle(self) -> int | None:
        self._resources.handle_exported = True
        return self._comm.handle

    def blocking_native_handle(self, call: CallHeader) -> int | None:
        if self._blocking_comm is None:
            unique_id = self._share_unique_ids(call, make_one=self.rank == 0)[0].tobytes()
            self._blocking_comm = self._driver.create(
                self.size, self.rank, unique_id, blocking=True
            )
            self._resources.groups_created += 1
            self._resources.blocking_handle_exported = True
        return self._blocking_comm.handle

    def lend(self, library: str) -> int | None:
        assert self._blocking_comm is not None
        return self._resources.loan.lend(self._blocking_comm, library)

    def _collective(
        self, operations: Iterable[NativeOp], scalar: bytes | None = None
    ) -> NativeSchedule:
        return NativeSchedule(
            self._resources.streams, Batch(self._for_collectives, operations, scalar)
        )

    def _share_unique_ids(self, call: CallHeader, make_one: bool) -> Array:
        xp = self._resources.xp
        mine = self._driver.library.unique_id() if make_one else bytes(UNIQUE_ID_BYTES)
        everyone = xp.empty(self.size * UNIQUE_ID_BYTES, np.uint8)
        staged = xp.asarray(np.frombuffer(mine, np.uint8))
        self.allgather([UNIQUE_ID_BYTES] * self.size).run(call, staged, everyone)
        self._resources.streams.synchronize()
        return everyone.get().reshape(self.size, UNIQUE_ID_BYTES)


def _reduction(
    function: str, nbytes: int, kernel: CclKernel, root: int = 0, offset: int = 0
) -> NativeOp:
    count = nbytes // kernel.itemsize
    return NativeOp(function, offset, 0, count, kernel.type_code, kernel.op_code, root)
