"""The host backends: a transport, and NumPy for the arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ccl_session.backends.host.algorithms import CHUNK_BYTES, HostGroup, HostKernel
from ccl_session.backends.host.transport import Transport
from ccl_session.backends.introductions import Card, Introduction
from ccl_session.backends.protocol import Array, Fabric, Group

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.fmin,
    "max": np.fmax,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def host_kernel(op: str, dtype: np.dtype[Any]) -> HostKernel | None:
    # NumPy's fp8 arithmetic overflows to NaN instead of saturating.
    if op not in _UFUNCS or dtype.name.startswith("float8"):
        return None
    return HostKernel(_UFUNCS[op], dtype)


class HostFabric(Fabric):
    transport: Transport

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport.rank, transport.size, transport.alarm)
        self.transport = transport
        self.buffers_sends = transport.buffers_sends
        self._scratch = np.empty((2, CHUNK_BYTES), np.uint8)

    def card(self) -> Card:
        return Card(self.transport.address())

    def connect(self, introduction: Introduction) -> Group:
        self.transport.connect(introduction.addresses, introduction.secret)
        world = self._new_group(range(self.size))
        if len(introduction.addresses) < self.size:
            self.transport.addresses = _gather_addresses(world, self.transport.address())
        return world

    def kernel(self, op: str, dtype: np.dtype[Any], size: int, factor: Array) -> HostKernel | None:
        return host_kernel(op, dtype)

    def interrupt(self) -> bool:
        return self.transport.interrupt()

    def close(self) -> None:
        self.transport.close()

    def _new_group(self, ranks: Sequence[int]) -> Group:
        self.groups_created += 1
        return HostGroup(ranks, self.transport, self._scratch, self._new_group)


def _gather_addresses(world: Group, own: bytes) -> dict[int, bytes]:
    call, lengths = SimpleNamespace(tag=0), np.empty(world.size, np.int64)
    length = np.array([len(own)], np.int64)
    world.allgather(call, length.view(np.uint8), lengths.view(np.uint8), [8] * world.size)
    joined = np.empty(lengths.sum(), np.uint8)
    world.allgather(call, np.frombuffer(own, np.uint8), joined, lengths.tolist())
    return dict(enumerate(map(bytes, np.split(joined, lengths.cumsum()[:-1]))))
