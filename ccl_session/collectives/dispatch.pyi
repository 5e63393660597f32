from collections.abc import Callable, Iterable
from typing import Any

from ccl_session.backends.work import AbortSignal, Schedule
from ccl_session.collectives.context import Context
from ccl_session.collectives.recorder import Signature

#: Passed as ``x`` by a rank that only receives.
NO_INPUT: object

def as_integer(name: str, value: Any) -> int:
    """Return ``value`` as an int, or raise a TypeError that names the argument."""

class Plan:
    """A validated call and its schedule, for arrays of one dtype and shape."""

    signature: Signature
    schedule: Schedule
    #: The number of bytes that the statistics count for each call.
    nbytes: int
    #: The shape of the result, or None if this rank gets none.
    shape: tuple[int, ...] | None
    #: Whether the schedule accepts the same memory as input and output.
    works_in_place: bool
    #: The signature of the send in a ``sendrecv``, whose ``signature`` is that of the receive.
    send_signature: Signature | None
    def __init__(
        self,
        signature: Signature,
        schedule: Schedule,
        nbytes: int,
        shape: tuple[int, ...] | None = None,
        *,
        works_in_place: bool = False,
        send: tuple[Signature | None, int] = (None, 0),
    ) -> None: ...

class Dispatcher:
    """The compiled path of one communicator's calls: find the plan, record the call, run it.

    It owns the plan cache. It runs in whichever thread makes the call, and relies on the GIL. A
    thread other than the recorder's owner must first be admitted by the context.

    A subclass supplies ``make_plan``, ``call_staged``, ``nonblocking_signature`` and
    ``raise_if_aborted``.
    """

    context: Context
    name: str
    rank: int
    size: int
    abort_signal: AbortSignal
    def __init__(self, context: Context, name: str, rank: int, size: int) -> None: ...
    def reset(self) -> None:
        """Forget all plans, and switch to the context's current abort signal and fabric."""
    def parse_peer(self, name: str, value: Any) -> int | None:
        """Do the same as ``parse_rank``, but allow None, which means no peer."""
    def parse_rank(self, name: str, value: Any) -> int:
        """Return the value of the argument ``name`` as a rank of this communicator, or raise."""
    def parse_counts(self, counts: Iterable[int], total: int | None = None) -> tuple[int, ...]:
        """Return a number of rows for each rank, which add up to ``total`` if given, or raise."""
    def call(
        self,
        planner: Callable[..., Plan],
        blocking: bool,
        x: Any,
        out: Any,
        dtype: Any,
        first: Any = None,
        second: Any = None,
        third: Any = None,
    ) -> Any:
        """Make a call, and return its result or, if it is not blocking, its ``Request``.

        The plan comes from ``planner(self, x_spec, out_spec, first, second, third)``, and is cached
        for each combination of those arguments.
        """
    def plan(self, planner: Callable[..., Plan], *key: Any) -> Plan:
        """Return the cached plan for the planner's arguments, or make it."""
    def execute(
        self, plan: Plan, blocking: bool, src: Any, dst: Any, deliver: Callable[[Any], Any] | None
    ) -> Any:
        """Record and run a plan. The result is ``dst``, or ``deliver`` of what the run returns."""
