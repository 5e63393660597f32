class Link:
    """A connection to one or more peers. Messages with the same peer and tag keep their order.

    It owns its socket, ring buffers or UCX requests, and the queues of transfers posted on it. Only
    the engine uses it, under the engine's lock, in whichever thread is driving. A new link
    overrides the C methods that link.pxd describes.
    """

    def describe_failure(self) -> str: ...
    def close(self) -> None: ...

class OrderedLink(Link):
    """The base of links over a byte stream to one peer. It queues sends and matches receives."""

class LoopbackLink(Link):
    """The link from a rank to itself."""
