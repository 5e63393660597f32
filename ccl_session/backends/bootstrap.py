"""What ranks must know of each other in order to connect, kept small for many ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

#: Up to here all pairs are introduced. Beyond it, their number would outgrow everything else.
ALL_PAIRS_RANKS = 16


class PeerInfo(NamedTuple):
    #: Of the rank's transport, if it has one.
    address: bytes = b""
    #: Of its GPU.
    architecture: str = ""


class BootstrapInfo(NamedTuple):
    #: The unique ID on a GPU, and random bytes elsewhere.
    secret: bytes
    #: Of this rank, and of those that it connects to at once.
    addresses: dict[int, bytes]
    architectures: frozenset[str]


def make_bootstrap_infos(peer_infos: Sequence[PeerInfo], secret: bytes) -> list[BootstrapInfo]:
    """One for each rank."""
    architectures = frozenset(peer_info.architecture for peer_info in peer_infos)
    return [
        BootstrapInfo(
            secret,
            {peer: peer_infos[peer].address for peer in _first_peers(rank, len(peer_infos))},
            architectures,
        )
        for rank in range(len(peer_infos))
    ]


def _first_peers(rank: int, size: int) -> set[int]:
    """The world's rings and trees all join ranks that are a power of two apart."""
    if size <= ALL_PAIRS_RANKS:
        return set(range(size))
    distances = [0, *(1 << step for step in range((size - 1).bit_length()))]
    return {(rank + sign * distance) % size for distance in distances for sign in (1, -1)}
