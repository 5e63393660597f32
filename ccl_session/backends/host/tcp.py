"""The TCP transport: one non-blocking socket for each pair of ranks that talk."""

from __future__ import annotations

import selectors
import ssl
import struct
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from ccl_session.backends.host.connector import Connector
from ccl_session.backends.host.handshake import Handshake
from ccl_session.backends.host.transport import NAP_SECONDS, Transport
from ccl_session.backends.protocol import Alarm, Array, LinkBrokenError, Site

_HEADER = struct.Struct("<QQ")  # tag, bytes
#: Up to here a copy next to the header is cheaper than a second system call.
_JOIN_BYTES = 8192
#: Some systems refuse more in one call.
_MOST_BYTES = 1 << 30
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class _Transfer:
    __slots__ = ("data", "done", "heir", "offset")

    def __init__(self, data: Array, done: bool = False) -> None:
        self.data = data
        self.done = done
        self.offset = 0
        #: A receive that was posted while its message was already arriving here.
        self.heir: _Transfer | None = None

    def poll(self) -> bool:
        return self.done

    def hand_over(self, heir: _Transfer) -> None:
        heir.data[:] = self.data
        heir.done = True


_SENT = _Transfer(b"", done=True)


def _take(queues: dict[int, deque[_Transfer]], tag: int) -> _Transfer | None:
    queue = queues.get(tag)
    if queue is None:
        return None
    if len(queue) == 1:
        del queues[tag]
    return queue.popleft()


class _Peer:
    """The traffic with one rank. It has no socket while it is connecting, or if it is this rank."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.sock: Any = None
        self.outbox: deque[_Transfer] = deque()
        self.awaited = 0
        self._posted: dict[int, deque[_Transfer]] = {}
        self._early: dict[int, deque[_Transfer]] = {}
        self._header = memoryview(bytearray(_HEADER.size))
        self._header_bytes = 0
        self._arriving: _Transfer | None = None
        self._arriving_is_early = False

    def post(self, tag: int, data: Array) -> _Transfer:
        transfer = _Transfer(data)
        early = _take(self._early, tag) if self._early else None
        if early is None:
            self._posted.setdefault(tag, deque()).append(transfer)
        elif early.done:
            early.hand_over(transfer)
            return transfer
        else:
            early.heir = transfer
        self.awaited += 1
        return transfer

    def loop_back(self, tag: int, data: Array) -> None:
        self._begin(tag, len(data)).data[:] = data
        self._complete()

    def write(self) -> bool:
        moved = False
        while self.outbox:
            transfer = self.outbox[0]
            offset = transfer.offset
            try:
                transfer.offset += self.sock.send(transfer.data[offset : offset + _MOST_BYTES])
            except _WOULD_BLOCK:
                break
            moved = True
            if transfer.offset == len(transfer.data):
                self.outbox.popleft().done = True
        return moved

    def read(self, unasked: bool = False) -> bool:
        """Reads until no receive is waiting, so that later messages go straight to their place."""
        moved = False
        try:
            while self.awaited or unasked:
                transfer = self._arriving
                if transfer is None:
                    self._header_bytes += self._receive(self._header[self._header_bytes :])
                    moved = True
                    if self._header_bytes < _HEADER.size:
                        continue
                    self._header_bytes = 0
                    transfer = self._begin(*_HEADER.unpack(self._header))
                data = transfer.data
                while (offset := transfer.offset) < len(data):
                    transfer.offset += self._receive(data[offset : offset + _MOST_BYTES])
                    moved = True
                self._complete()
        except _WOULD_BLOCK:
            pass
        return moved

    def _receive(self, into: Array) -> int:
        received: int = self.sock.recv_into(into)
        if not received:
            raise ConnectionResetError("closed by the peer")
        return received

    def _begin(self, tag: int, nbytes: int) -> _Transfer:
        transfer = _take(self._posted, tag)
        self._arriving_is_early = transfer is None
        if transfer is None:
            transfer = _Transfer(np.empty(nbytes, np.uint8))
            self._early.setdefault(tag, deque()).append(transfer)
        elif len(transfer.data) != nbytes:
            raise ConnectionError(f"{nbytes} bytes came where {len(transfer.data)} were due")
        self._arriving = transfer
        return transfer

    def _complete(self) -> None:
        transfer, self._arriving = self._arriving, None
        assert transfer is not None
        transfer.done = True
        if transfer.heir is not None:
            transfer.hand_over(transfer.heir)
        elif self._arriving_is_early:
            return
        self.awaited -= 1


class TcpTransport(Transport):
    buffers_sends = True

    def __init__(self, site: Site, rank: int, size: int, alarm: Alarm) -> None:
        super().__init__(rank, size, alarm)
        self._connector = Connector(site.ip, size)
        self._tls = site.tls
        self._peers = {rank: _Peer(rank)}
        self._connected: list[_Peer] = []
        self._busy: dict[int, _Peer] = {}

    def address(self) -> bytes:
        return self._connector.address

    def connect(self, addresses: Mapping[int, bytes], secret: bytes) -> None:
        first = {peer: address for peer, address in addresses.items() if peer != self.rank}
        self.connecting.update(first)
        self._connector.start(Handshake(self.rank, secret, self._tls), first)
        while self.connecting:
            self.alarm.check()
            self._connector.has_news.wait(NAP_SECONDS)
            self._adopt_arrivals()
        if len(addresses) == self.size:
            self._connector.close()

    def isend(self, peer: int, tag: int, data: Array) -> _Transfer:
        to = self._peers.get(peer) or self._meet(peer)
        if peer == self.rank:
            to.loop_back(tag, data)
            return _SENT
        nbytes = len(data)
        self.bytes_sent += nbytes
        header = _HEADER.pack(tag, nbytes)
        if nbytes <= _JOIN_BYTES:
            transfer = _Transfer(header + data.tobytes())
        else:
            to.outbox.append(_Transfer(header))
            transfer = _Transfer(data)
        to.outbox.append(transfer)
        try:
            if to.sock is not None:
                to.write()
        except OSError as error:
            raise self._broken(to, error) from error
        if to.outbox:
            self._busy[peer] = to
        return transfer

    def irecv(self, peer: int, tag: int, data: Array) -> _Transfer:
        source = self._peers.get(peer) or self._meet(peer)
        if peer != self.rank:
            self._busy[peer] = source
        return source.post(tag, data)

    def progress(self) -> bool:
        if self._connector.arrivals:
            self._adopt_arrivals()
        moved = False
        for peer in tuple(self._busy.values()):
            if peer.sock is None:
                continue
            try:
                if peer.outbox:
                    moved |= peer.write()
                moved |= peer.read()
            except OSError as error:
                raise self._broken(peer, error) from error
            if not (peer.awaited or peer.outbox):
                del self._busy[peer.rank]
        return moved

    def sleep(self, idle_seconds: float) -> None:
        # After a while take everything that comes: its sender may be what we are waiting for.
        drain = idle_seconds > NAP_SECONDS
        peers = self._connected if drain else [p for p in self._busy.values() if p.sock]
        # A new connection ends no sleep.
        nap = min(idle_seconds / 4, NAP_SECONDS) if self.connecting else NAP_SECONDS
        if not peers:
            time.sleep(nap)
            return
        with _Selector() as selector:
            for peer in peers:
                events = selectors.EVENT_READ if drain or peer.awaited else 0
                events |= selectors.EVENT_WRITE if peer.outbox else 0
                if events:
                    selector.register(peer.sock, events, peer)
            ready = selector.select(nap)
        for key, events in ready:
            if drain and events & selectors.EVENT_READ and not key.data.awaited:
                try:
                    key.data.read(unasked=True)
                except OSError as error:
                    raise self._broken(key.data, error) from error

    def interrupt(self) -> bool:
        if self.connecting:
            self._connector.stop()
            return True
        return False

    def close(self) -> None:
        self._connector.close()
        for peer in self._connected:
            peer.sock.close()
        self._peers, self._connected, self._busy = {}, [], {}

    def _meet(self, rank: int) -> _Peer:
        self._connector.want(rank, self.addresses[rank])
        self.connecting.add(rank)
        return self._peers.setdefault(rank, _Peer(rank))

    def _adopt_arrivals(self) -> None:
        self._connector.has_news.clear()
        while self._connector.arrivals:
            arrival = self._connector.arrivals.popleft()
            if isinstance(arrival, LinkBrokenError):
                raise arrival
            rank, sock = arrival
            peer = self._peers.setdefault(rank, _Peer(rank))
            peer.sock = sock
            self._connected.append(peer)
            self.connecting.discard(rank)

    @staticmethod
    def _broken(peer: _Peer, error: OSError) -> LinkBrokenError:
        return LinkBrokenError(f"the connection to rank {peer.rank} failed: {error}")
