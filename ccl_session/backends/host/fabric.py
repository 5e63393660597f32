"""The host backends: a transport, and NumPy for the arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ccl_session.backends.host.algorithms import CHUNK_BYTES, HostGroup, HostKernel
from ccl_session.backends.host.transport import Transport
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

    def __init__(self, transport: Transport, size: int) -> None:
        super().__init__(transport.rank, size, transport.alarm)
        self.transport = transport
        self.buffers_sends = transport.buffers_sends
        self._scratch = np.empty((2, CHUNK_BYTES), np.uint8)

    def card(self) -> object:
        return self.transport.card()

    def connect(self, cards: Sequence[Any], secret: bytes) -> Group:
        self.transport.connect(cards, secret)
        return self._new_group(range(self.size))

    def kernel(self, op: str, dtype: np.dtype[Any], size: int, factor: Array) -> HostKernel | None:
        return host_kernel(op, dtype)

    def close(self) -> None:
        self.transport.close()

    def _new_group(self, ranks: Sequence[int]) -> Group:
        self.groups_created += 1
        return HostGroup(ranks, self.transport, self._scratch, self._new_group)
