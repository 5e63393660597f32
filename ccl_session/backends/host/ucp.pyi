import ctypes

from ccl_session.backends.host.link import Link

class UcpLink(Link):
    """One link for all peers, given a ``ucp_worker_h`` and a library that resolves UCX's symbols.

    Its buffers may be on a GPU.
    """

    def __init__(self, library: ctypes.CDLL, worker: int, rank: int, size: int) -> None: ...
    def add_endpoint(self, peer: int, endpoint: int) -> None:
        """``endpoint`` is a ``ucp_ep_h``, which must outlive the link."""
