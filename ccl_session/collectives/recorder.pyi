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
    """The number and the running digest of one job's calls at one channel end."""

    count: int
    digest: int
    def __init__(self, seed: int) -> None: ...
    def add(self, fingerprint: int) -> None:
        """Count one more call, and fold it into the digest."""

class Signature:
    """Everything that ranks must agree on in a call. Repeats of the call share one object."""

    name: str
    #: The arguments as text, such as ``"dtype=float32, shape=(4,), op=sum"``.
    terms: str
    end: ChannelEnd
    #: The world ranks that take part in the channel.
    parties: Sequence[int]
    #: A hash that is equal for calls that match each other.
    fingerprint: int
    stats: CallStats
    #: The signature of the call's non-blocking form, created at its first use.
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
    """The record of one call."""

    signature: Signature
    #: Its position among the job's calls on its channel, counted from 1.
    number: int
    nbytes: int
    #: The call site: a code object, and an offset into its bytecode.
    code: CodeType
    offset: int
    started: float
    #: The thread that last waited for the call, and when that wait began.
    thread: int
    waiting_since: float
    #: For the receive of a ``sendrecv``, the record of its send.
    partner: Call | None
    def add_bytes(self, nbytes: int) -> None:
        """Count bytes whose number was not known when the call began."""

class Recorder:
    """The compiled base of ``FlightRecorder``, which holds what every call must update.

    It numbers and tags calls, keeps the last ``capacity`` of them in a ring, and lists those that
    threads are waiting for. The subclass supplies ``history_of``.
    """

    #: The thread that may make calls without being admitted by the context, or 0.
    owner: int
    #: The current job's histories. Each job gets a new dictionary, which signatures detect.
    histories: dict[ChannelEnd, History]
    def __init__(self, capacity: int) -> None: ...
    @property
    def waits(self) -> list[Call]:
        """The calls for which a thread is waiting."""
    def recent(self) -> list[Call]:
        """Return the kept calls, oldest first."""
    def begin_wait(self, call: Call, since: float) -> None: ...
    def end_wait(self, call: Call) -> float:
        """Remove the call from ``waits``, and return the current time."""
