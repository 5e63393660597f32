"""The host backends: a network transport, shared memory inside each host, and compiled loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ccl_session.backends.bootstrap import BootstrapInfo, PeerInfo
from ccl_session.backends.host.group import HostGroup
from ccl_session.backends.host.kernels import HostKernel, host_kernel
from ccl_session.backends.host.rings import Segment
from ccl_session.backends.host.shared_memory import share_memory
from ccl_session.backends.host.transport import Transport
from ccl_session.backends.protocol import Array, Fabric, Group
from ccl_session.backends.work import CallHeader


class HostFabric(Fabric):
    """The fabric of the tcp and ucx backends. It owns the transport and the shared segment."""

    def __init__(self, transport: Transport, shared_memory: bool = False) -> None:
        super().__init__(transport.rank, transport.size, transport.abort_signal)
        self.transport = self.tagged_p2p = self.host_channel = transport
        self._shared_memory = shared_memory
        self._segment: Segment | None = None
        self._groups_created = 0

    @property
    def groups_created(self) -> int:
        return self._groups_created

    def peer_info(self) -> PeerInfo:
        return PeerInfo(self.transport.address())

    def connect(self, bootstrap_info: BootstrapInfo) -> Group:
        transport = self.transport
        transport.connect(bootstrap_info.addresses, bootstrap_info.secret)
        if len(bootstrap_info.addresses) < self.size:
            address = transport.address()
            lengths = list(map(int.from_bytes, self._allgather(len(address).to_bytes(8))))
            transport.addresses = dict(enumerate(self._allgather(address, lengths)))
        if self._shared_memory:
            self._segment = share_memory(transport, self._allgather)
        return self._new_group(range(self.size))

    def create_group(self, call: CallHeader, ranks: Sequence[int]) -> Group:
        group = self._new_group(ranks)
        group.barrier().run(call, None, None)
        return group

    def group_of(self, ranks: Sequence[int]) -> Group:
        """Return a group for the backend's own use, which the statistics do not count."""
        return HostGroup(ranks, self.transport, self._new_group)

    def kernel(self, op: str, dtype: np.dtype[Any], size: int, factor: Array) -> HostKernel | None:
        return host_kernel(op, dtype)

    def buffers_sends_to(self, peer: int) -> bool:
        return self.transport.buffers_sends_to(peer)

    def interrupt(self) -> bool:
        return self.transport.interrupt()

    def close(self) -> None:
        self.transport.close()
        if self._segment is not None:
            self._segment.close()

    def _new_group(self, ranks: Sequence[int]) -> Group:
        self._groups_created += 1
        return self.group_of(ranks)

    def _allgather(self, own: bytes, lengths: Sequence[int] | None = None) -> list[bytes]:
        """Gather bytes from all ranks while connecting, before any other call can use tag 0."""
        lengths = lengths or [len(own)] * self.size
        joined = np.empty(sum(lengths), np.uint8)
        world = self.group_of(range(self.size))
        world.allgather(lengths).run(CallHeader(), np.frombuffer(own, np.uint8), joined)
        return list(map(bytes, np.split(joined, np.cumsum(lengths)[:-1])))
