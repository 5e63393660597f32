from ccl_session.backends.host.link import Link

#: The size of a segment's header, which precedes its rings.
HEADER_BYTES: int

def ring_bytes(capacity: int) -> int:
    """Return the total size of a ring with this data capacity, which must be a power of two."""

class Segment:
    """A mapping of a rank's shared memory. It does not need the file to stay open."""

    def __init__(self, fd: int, nbytes: int) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def sleep_flag(self) -> int:
        """The address of the flag by which the owner asks peers to ring its doorbell."""
    def close(self) -> None: ...

class RingLink(Link):
    """A link through two ring buffers in shared memory.

    They are at the offset ``inbound`` in ``own``, and ``outbound`` in ``theirs``. Closing the link
    closes ``theirs`` and ``doorbell``.
    """

    def __init__(
        self,
        peer: int,
        own: Segment,
        inbound: int,
        theirs: Segment,
        outbound: int,
        capacity: int,
        doorbell: int,
    ) -> None: ...
    def probe_single_copy(self, pid: int, address: int, expected: bytes) -> None:
        """Allow single-copy sends from the peer, if ``expected`` can be read at its ``address``."""
