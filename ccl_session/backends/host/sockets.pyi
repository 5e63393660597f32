import socket

from ccl_session.backends.host.link import OrderedLink

class SocketLink(OrderedLink):
    """A link over a TCP socket. It queues messages until the socket is attached."""

    sock: socket.socket | None
    def __init__(self, peer: int) -> None: ...
    def attach(self, sock: socket.socket) -> None:
        """Take over the connected socket. The engine's lock must be held."""

class TlsLink(SocketLink): ...
