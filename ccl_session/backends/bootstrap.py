"""What ranks must know of each other in order to connect, kept small for many ranks."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import NamedTuple

#: Up to this many ranks, every pair connects at the start. With more, the number of pairs would
#: dominate the cost of connecting.
ALL_PAIRS_RANKS = 16


class PeerInfo(NamedTuple):
    """What one rank publishes before the ranks connect."""

    #: The address of the rank's transport, if it has one.
    address: bytes = b""
    #: The architecture of its GPU, if it has one.
    architecture: str = ""
    #: On a GPU backend, the address of its host channel.
    host_address: bytes = b""


class BootstrapInfo(NamedTuple):
    """What one rank is given in order to connect."""

    #: What admits a rank: NCCL's unique_id on a GPU backend, and random bytes on a host backend.
    secret: bytes
    #: The addresses of this rank and of the ranks that it connects to at the start.
    addresses: dict[int, bytes]
    architectures: frozenset[str]
    #: The same for a GPU backend's host channel. It has a secret of its own, because NCCL sends
    #: the random part of its ID in clear text.
    host_secret: bytes
    host_addresses: dict[int, bytes]

    def for_host_channel(self) -> BootstrapInfo:
        return self._replace(secret=self.host_secret, addresses=self.host_addresses)


def make_bootstrap_infos(peer_infos: Sequence[PeerInfo], secret: bytes) -> list[BootstrapInfo]:
    """Return the bootstrap information for each rank, in rank order."""
    architectures = frozenset(peer_info.architecture for peer_info in peer_infos)
    host_secret, size = secrets.token_bytes(32), len(peer_infos)
    return [
        BootstrapInfo(
            secret,
            {peer: peer_infos[peer].address for peer in peers},
            architectures,
            host_secret,
            {peer: address for peer in peers if (address := peer_infos[peer].host_address)},
        )
        for peers in (_first_peers(rank, size) for rank in range(size))
    ]


def _first_peers(rank: int, size: int) -> set[int]:
    """Return the ranks to connect first: those that the world's rings and trees join to this.

    They are the ranks that are a power of two away, or in a small session all ranks.
    """
    if size <= ALL_PAIRS_RANKS:
        return set(range(size))
    distances = [0, *(1 << step for step in range((size - 1).bit_length()))]
    return {(rank + sign * distance) % size for distance in distances for sign in (1, -1)}
