from collections.abc import Sequence
from types import CodeType

from ccl_session.backends.work import CallHeader
from ccl_session.collectives.channels import ChannelEnd

class CallStats:
    """The statistics of one kind of call on one communicator."""

    calls: int
    bytes: int
    seconds: float

class History:
    """The calls that one job has made at one end of a channel."""

    count: int
    digest: int
    def __init__(self, seed: int) -> None: ...

class Signature:
    """A call with all that its ranks must agree on. Made once, and used for each repeat."""

    name: str
    terms: str
    end: ChannelEnd
    parties: Sequence[int]
    #: Equal for calls that match each other.
    fingerprint: int
    stats: CallStats
    #: The same call under its non-blocking name, once it has been made so.
    nonblocking: Signature | None
    def __init__(
        self,
        name: str,
        terms: str,
        end: ChannelEnd,
        parties: Sequence[int],
        fingerprint: int,
        stats: CallStats,
    ) -> None: ...

class Call(CallHeader):
    signature: Signature
    #: Its place among the job's calls on its channel, from 1.
    number: int
    nbytes: int
    #: The call site.
    code: CodeType
    offset: int
    started: float
    #: The thread that last waited for it, and since when.
    thread: int
    waiting_since: float
    #: In a ``sendrecv``, the send.
    partner: Call | None
    def add_bytes(self, nbytes: int) -> None:
        """Count bytes whose number was not known when the call began."""

class Recorder:
    """Numbers and tags a rank's calls, and keeps the last ``capacity`` of them."""

    #: The thread that may call without asking, or 0.
    owner: int
    #: Of the current job. Another job has another dictionary.
    histories: dict[ChannelEnd, History]
    def __init__(self, capacity: int) -> None: ...
    @property
    def waits(self) -> list[Call]:
        """The calls for which a thread is waiting."""
    def recent(self) -> list[Call]:
        """Return the kept calls, oldest first."""
    def begin_wait(self, call: Call, since: float) -> None: ...
    def end_wait(self, call: Call) -> float:
        """Take the call from ``waits``, and return the time."""
