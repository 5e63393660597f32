"""The TCP transport: one non-blocking socket for each pair of ranks that talk."""

from __future__ import annotations

import socket
import threading
from collections.abc import Mapping

from ccl_session.backends.host.connector import Connector
from ccl_session.backends.host.handshake import Handshake
from ccl_session.backends.host.link import LoopbackLink
from ccl_session.backends.host.sockets import SocketLink, TlsLink
from ccl_session.backends.host.transport import Transport
from ccl_session.backends.protocol import BackendOptions, LinkBrokenError
from ccl_session.backends.work import AbortSignal

#: The longest sleep between checks of the abort signal.
_MAX_SLEEP_SECONDS = 0.02


class TcpTransport(Transport):
    """Owns a connector, and one socket link for each peer that this rank has needed."""

    def __init__(
        self, options: BackendOptions, rank: int, size: int, abort_signal: AbortSignal
    ) -> None:
        self._connector = Connector(options.ip, size, self._on_connection, self._on_failure)
        super().__init__(rank, size, abort_signal)
        #: The peers whose sockets are not connected yet. Messages to them stay queued.
        self.connecting: set[int] = set()
        self._tls = options.tls
        self._sockets: dict[int, SocketLink] = {}
        self._failure: LinkBrokenError | None = None
        self._changed = threading.Condition()
        self.add_links({rank: LoopbackLink()})

    def address(self) -> bytes:
        return self._connector.address

    def connect(self, addresses: Mapping[int, bytes], secret: bytes) -> None:
        first = {peer: address for peer, address in addresses.items() if peer != self.rank}
        with self._changed:
            for peer in first:
                self._link_to(peer)
            self._connector.start(Handshake(self.rank, secret, self._tls), first)
            while self.connecting:
                self.abort_signal.check()
                if self._failure is not None:
                    raise self._failure
                self._changed.wait(_MAX_SLEEP_SECONDS)
        if len(addresses) == self.size:
            self._connector.close()

    def connect_later(self, peer: int) -> None:
        with self._changed:
            if peer not in self._sockets:
                self._link_to(peer)
                self._connector.want(peer, self.addresses[peer])

    def buffers_sends_to(self, peer: int) -> bool:
        return peer not in self.connecting

    def interrupt(self) -> bool:
        if self.connecting:
            self._connector.stop()
            return True
        return False

    def close(self) -> None:
        self._connector.close()
        super().close()

    def _link_to(self, peer: int) -> SocketLink:
        if peer not in self._sockets:
            self._sockets[peer] = (TlsLink if self._tls else SocketLink)(peer)
            self.connecting.add(peer)
            self.add_links({peer: self._sockets[peer]})
        return self._sockets[peer]

    # These two are called in the connector's thread.

    def _on_connection(self, peer: int, sock: socket.socket) -> None:
        with self._changed:
            link = self._link_to(peer)
            with self.engine:
                link.attach(sock)
            self.connecting.discard(peer)
            self._changed.notify_all()

    def _on_failure(self, error: LinkBrokenError) -> None:
        self.engine.fail(error)
        with self._changed:
            self._failure = error
            self._changed.notify_all()
