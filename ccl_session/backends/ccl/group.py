"""The collectives as calls of NCCL or RCCL. Uneven forms are grouped calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from ccl_session.backends.ccl.binding import HOST_SCALAR, NO_COLOR, UNIQUE_ID_BYTES
from ccl_session.backends.ccl.driver import Launch
from ccl_session.backends.ccl.kernels import BYTE, OPS, CclKernel
from ccl_session.backends.protocol import Action, Array, Group, Message, Ticket

if TYPE_CHECKING:
    from ccl_session.backends.ccl.fabric import CclFabric


def _parts(counts: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Rank, offset and size of each part that is not empty."""
    spans = zip(accumulate(counts, initial=0), counts, strict=False)
    return ((rank, offset, count) for rank, (offset, count) in enumerate(spans) if count)


class CclGroup(Group):
    def __init__(self, fabric: CclFabric, ranks: Sequence[int], comm: c_void_p) -> None:
        super().__init__(ranks, fabric.rank)
        fabric.groups_created += 1
        self._fabric = fabric
        self._driver = fabric.driver
        self._api = fabric.driver.library.api
        self._comm = comm
        self._twin: c_void_p | None = None

    def allreduce(self, call: Ticket | None, src: Array, dst: Array, kernel: CclKernel) -> None:
        data = src.data.ptr, dst.data.ptr, src.nbytes // kernel.itemsize, kernel.type_code
        self._reduce_with(call, kernel, lambda op: [(self._api.ncclAllReduce, (*data, op))])

    def prepare_allreduce(self, nbytes: int, kernel: CclKernel) -> Action:
        if self.size > 1 or kernel.scalar is not None:
            return partial(self.allreduce, kernel=kernel)
        terms = nbytes // kernel.itemsize, kernel.type_code, kernel.op_code
        return self._driver.prepare_lone_allreduce(self._comm, *terms)

    def reduce(self, call: Ticket, src: Array, dst: Array, kernel: CclKernel, root: int) -> None:
        target = src if dst is None else dst  # Only the root writes.
        data = src.data.ptr, target.data.ptr, len(src) // kernel.itemsize, kernel.type_code
        self._reduce_with(call, kernel, lambda op: [(self._api.ncclReduce, (*data, op, root))])

    def reduce_scatter(
        self, call: Ticket, src: Array, dst: Array, kernel: CclKernel, counts: Sequence[int]
    ) -> None:
        type_code, _, itemsize, _ = kernel
        source, target = src.data.ptr, dst.data.ptr

        def launches(op: int) -> list[Launch]:
            if len(set(counts)) == 1:
                even = source, target, counts[0] // itemsize, type_code, op
                return [(self._api.ncclReduceScatter, even)]
            reduce = self._api.ncclReduce
            return [
                (reduce, (source + offset, target, count // itemsize, type_code, op, root))
                for root, offset, count in _parts(counts)
            ]

        self._reduce_with(call, kernel, launches)

    def broadcast(self, call: Ticket, buffer: Array, root: int) -> None:
        data = buffer.data.ptr, buffer.data.ptr, len(buffer), BYTE, root
        self._launch(call, [(self._api.ncclBroadcast, data)])

    def allgather(self, call: Ticket, src: Array, dst: Array, counts: Sequence[int]) -> None:
        source, target = src.data.ptr, dst.data.ptr
        launches: list[Launch]
        if len(set(counts)) == 1:
            launches = [(self._api.ncclAllGather, (source, target, counts[0], BYTE))]
        else:
            launches = [
                (self._api.ncclBroadcast, (source, target + offset, count, BYTE, root))
                for root, offset, count in _parts(counts)
            ]
        self._launch(call, launches)

    def exchange(self, call: Ticket, sends: list[Message], receives: list[Message]) -> None:
        launches: list[Launch] = [
            (function, (data.data.ptr, len(data), BYTE, peer))
            for function, messages in ((self._api.ncclSend, sends), (self._api.ncclRecv, receives))
            for peer, _, data in messages
            if len(data)
        ]
        self._launch(call, launches)

    def barrier(self, call: Ticket) -> None:
        token = self._fabric.token
        self.allreduce(call, token, token, CclKernel(BYTE, OPS["max"], 1))
        self._fabric.wait_for_stream()

    def split(self, call: Ticket, parts: Sequence[Sequence[int]]) -> Group | None:
        color = next((i for i, part in enumerate(parts) if self.rank in part), NO_COLOR)
        mine = () if color == NO_COLOR else parts[color]
        key = mine.index(self.rank) if mine else 0
        self._fabric.wait_for_device()
        if self._driver.library.has("ncclCommSplit"):
            comm = self._driver.split(self._comm, color, key, len(mine))
        else:
            unique_ids = self._share_unique_ids(call, make_one=bool(mine) and key == 0)
            if mine:
                comm = self._driver.create(len(mine), key, unique_ids[mine[0]].tobytes())
        return CclGroup(self._fabric, [self.ranks[rank] for rank in mine], comm) if mine else None

    def native_handle(self) -> int | None:
        self._fabric.lent = True
        return self._comm.value

    def blocking_twin(self, call: Ticket) -> int | None:
        if self._twin is None:
            unique_id = self._share_unique_ids(call, make_one=self.rank == 0)[0].tobytes()
            self._twin = self._driver.create(self.size, self.rank, unique_id, blocking=True)
            self._fabric.groups_created += 1
        return self._twin.value

    def _share_unique_ids(self, call: Ticket, make_one: bool) -> Array:
        xp = self._fabric.xp
        mine = self._driver.library.unique_id() if make_one else bytes(UNIQUE_ID_BYTES)
        everyone = xp.empty(self.size * UNIQUE_ID_BYTES, np.uint8)
        staged = xp.asarray(np.frombuffer(mine, np.uint8))
        self.allgather(call, staged, everyone, [UNIQUE_ID_BYTES] * self.size)
        self._fabric.wait_for_stream()
        return everyone.get().reshape(self.size, UNIQUE_ID_BYTES)

    def _launch(self, call: Ticket | None, launches: list[Launch]) -> None:
        self._driver.launch(call, self._comm, self.size, launches)

    def _reduce_with(
        self, call: Ticket | None, kernel: CclKernel, launches: Callable[[int], list[Launch]]
    ) -> None:
        if kernel.scalar is None:
            self._launch(call, launches(kernel.op_code))
        else:
            with self._premul_sum(kernel) as op:
                self._launch(call, launches(op))

    @contextmanager
    def _premul_sum(self, kernel: CclKernel) -> Iterator[int]:
        """After a failure the operation is not destroyed: it goes with its communicator."""
        driver, op = self._driver, c_int()
        with driver.lock:
            driver.alarm.check()
            status = self._api.ncclRedOpCreatePreMulSum(
                byref(op), kernel.scalar, kernel.type_code, HOST_SCALAR, self._comm
            )
        driver.library.check(status, "ncclRedOpCreatePreMulSum")
        yield op.value
        with driver.lock:
            driver.alarm.check()
            driver.library.check(self._api.ncclRedOpDestroy(op, self._comm), "ncclRedOpDestroy")
