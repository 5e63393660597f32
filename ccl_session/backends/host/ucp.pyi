import ctypes

from ccl_session.backends.host.link import Link

class UcpLink(Link):
    """One link for all peers, whose buffers may be on a GPU.

    ``worker`` is a ``ucp_worker_h``, and ``library`` must resolve UCX's symbols.
    """

    def __init__(self, library: ctypes.CDLL, worker: int, rank: int, size: int) -> None: ...
    def add_endpoint(self, peer: int, endpoint: int) -> None:
        """Register a peer's ``ucp_ep_h``, which must outlive the link."""
