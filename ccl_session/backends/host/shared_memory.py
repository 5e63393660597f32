"""Finds the ranks with which this one shares memory, and links it to them.

A rank's segment is an anonymous file, which its peers open through ``/proc``. So only the same user
can open it, it takes no room in ``/dev/shm``, and the kernel frees it however the processes end.
"""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
import struct
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ccl_session.backends.host.rings import HEADER_BYTES, RingLink, Segment, ring_bytes
from ccl_session.backends.host.transport import Transport

logger = logging.getLogger("ccl_session")

#: The data capacity of all of a rank's inbound rings together, and the limits for one ring.
_SEGMENT_BYTES = 4 << 20
_MAX_RING_BYTES = 512 << 10
_MIN_RING_BYTES = 16 << 10
_SPINS = 200
_TOKEN_BYTES = 16
#: What a rank tells its peers: its process ID, its segment's descriptor and address, its doorbell's
#: descriptor and inode, and a random token.
_OFFER = struct.Struct(f"<qqQqQ{_TOKEN_BYTES}s")
_NAME = "ccl-session"


def host_identity() -> bytes:
    """Return 16 bytes that are equal in processes that should be able to open each other's files.

    A host name would not do: two containers can have the same one.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        place = f"{boot} {os.stat('/proc/self/ns/pid').st_ino} {os.getuid()}"
    except OSError:
        return secrets.token_bytes(16)
    return hashlib.blake2b(place.encode(), digest_size=16).digest()


def share_memory(transport: Transport, allgather: Callable[[bytes], list[bytes]]) -> Segment | None:
    """Replace the links to this host's ranks by shared memory, and return this rank's segment.

    All ranks must call this. The caller closes the segment after the links. If any rank of a host
    fails to map a peer, that whole host keeps using the network.
    """
    identities = allgather(host_identity())
    lowest: dict[bytes, int] = {}
    host_of = [lowest.setdefault(identity, rank) for rank, identity in enumerate(identities)]
    if len(lowest) == transport.size:
        return None
    local = [rank for rank, host in enumerate(host_of) if host == host_of[transport.rank]]
    with ExitStack() as undo, ExitStack() as files:
        layout = _SegmentLayout(local)
        own, offer, links = None, bytes(_OFFER.size), {}
        try:
            if len(local) > 1:
                own, offer = _create(layout, transport.engine.doorbell, files)
                undo.callback(own.close)
        except OSError as error:
            logger.info("rank %d cannot make shared memory: %s", transport.rank, error)
        offers = allgather(offer)
        try:
            for peer in local:
                if own is not None and peer != transport.rank:
                    links[peer] = _open(layout, transport.rank, own, peer, offers[peer])
                    undo.callback(links[peer].close)
        except OSError as error:
            logger.info("rank %d cannot map rank %d's memory: %s", transport.rank, peer, error)
        succeeded = allgather(bytes([len(links) == len(local) - 1]))
        failed = {host for host, flag in zip(host_of, succeeded, strict=True) if not flag[0]}
        transport.host_of = [rank if host in failed else host for rank, host in enumerate(host_of)]
        if own is None or host_of[transport.rank] in failed:
            return None
        undo.pop_all()
    transport.engine.share_sleep_flag(own.sleep_flag)
    # With more ranks than cores, polling only keeps the awaited rank from running.
    transport.engine.spins = _SPINS if len(local) <= len(os.sched_getaffinity(0)) else 0
    transport.ring_bytes = layout.capacity
    transport.add_links(links)
    return own


class _SegmentLayout:
    """The offsets of the rings in the segments of one host's ranks."""

    def __init__(self, ranks: list[int]) -> None:
        self._ranks, peers = ranks, max(len(ranks) - 1, 1)
        share = 1 << (_SEGMENT_BYTES // peers).bit_length() - 1
        self.capacity = max(min(share, _MAX_RING_BYTES), _MIN_RING_BYTES)
        self.nbytes = HEADER_BYTES + peers * ring_bytes(self.capacity)

    def offset(self, sender: int, receiver: int) -> int:
        slot = self._ranks.index(sender) - (sender > receiver)
        return HEADER_BYTES + slot * ring_bytes(self.capacity)


def _create(layout: _SegmentLayout, doorbell: int, files: ExitStack) -> tuple[Segment, bytes]:
    if sys.platform != "linux":
        raise OSError("it needs Linux")
    fd, token = os.memfd_create(_NAME), secrets.token_bytes(_TOKEN_BYTES)
    files.callback(os.close, fd)
    os.fchmod(fd, 0o600)
    os.posix_fallocate(fd, 0, layout.nbytes)  # Allocate now: a later shortage would raise SIGBUS.
    os.pwrite(fd, token, 0)
    segment, inode = Segment(fd, layout.nbytes), os.fstat(doorbell).st_ino
    return segment, _OFFER.pack(os.getpid(), fd, segment.address, doorbell, inode, token)


def _open(layout: _SegmentLayout, rank: int, own: Segment, peer: int, offer: bytes) -> RingLink:
    """Map a peer's segment and link to it. The token proves that the file is really the peer's."""
    pid, fd, address, doorbell, inode, token = _OFFER.unpack(offer)
    segment_path, doorbell_path = (f"/proc/{pid}/fd/{number}" for number in (fd, doorbell))
    expected = f"/memfd:{_NAME} (deleted)", f"pipe:[{inode}]"
    if (os.readlink(segment_path), os.readlink(doorbell_path)) != expected:
        raise OSError(f"process {pid} is another one here")
    with open(segment_path, "r+b", buffering=0) as file:
        if file.read(_TOKEN_BYTES) != token or os.fstat(file.fileno()).st_size != layout.nbytes:
            raise OSError(f"the segment of process {pid} is another one here")
        theirs = Segment(file.fileno(), layout.nbytes)
    # Open for reading too, so that ringing a dead peer's doorbell raises no SIGPIPE.
    doorbell = os.open(doorbell_path, os.O_RDWR | os.O_NONBLOCK)
    inbound, outbound = layout.offset(peer, rank), layout.offset(rank, peer)
    link = RingLink(peer, own, inbound, theirs, outbound, layout.capacity, doorbell)
    link.probe_single_copy(pid, address, token)
    return link
