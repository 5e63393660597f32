from ccl_session.backends.host.link import Link

#: What a segment holds before its rings.
HEADER_BYTES: int

def ring_bytes(capacity: int) -> int:
    """Return the size of a ring with this much room for data, a power of two."""

class Segment:
    """A mapping of a rank's shared memory. It does not need the file to stay open."""

    def __init__(self, fd: int, nbytes: int) -> None: ...
    @property
    def address(self) -> int: ...
    @property
    def sleep_flag(self) -> int:
        """The address of the word by which the owner asks for its doorbell to be rung."""
    def close(self) -> None: ...

class RingLink(Link):
    """``inbound`` and ``outbound`` are the rings' offsets. Closes ``theirs`` and ``doorbell``."""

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
        """Let the peer lend its large messages, if these bytes can be read from its memory."""
