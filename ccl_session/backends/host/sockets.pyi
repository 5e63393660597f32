import socket

from ccl_session.backends.host.link import Link

class SocketLink(Link):
    """Holds its messages until it is given its socket."""

    sock: socket.socket | None
    def __init__(self, peer: int) -> None: ...
    def attach(self, sock: socket.socket) -> None:
        """Call it with the engine locked."""

class TlsLink(SocketLink): ...
