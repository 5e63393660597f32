from collections.abc import Callable
from typing import Any

from ccl_session.backends.work import AbortSignal, Schedule
from ccl_session.collectives.context import Context
from ccl_session.collectives.recorder import Signature

#: The ``x`` of a rank that only receives.
NO_INPUT: object

def as_integer(name: str, value: Any) -> int: ...

class Plan:
    """A call that has been validated, for arrays of one dtype and shape."""

    signature: Signature
    schedule: Schedule
    #: What the statistics count.
    nbytes: int
    #: Of the result, or None if this rank gets none.
    shape: tuple[int, ...] | None
    works_in_place: bool
    #: In a ``sendrecv``, whose ``signature`` is that of the receive.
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
    """Makes the calls of one communicator.

    A subclass supplies the policy: ``make_plan``, ``call_staged``, ``nonblocking_signature`` and
    ``raise_if_aborted``.
    """

    context: Context
    name: str
    rank: int
    size: int
    abort_signal: AbortSignal
    def __init__(self, context: Context, name: str, rank: int, size: int) -> None: ...
    def reset(self) -> None:
        """Forget all plans, and take up the context's current abort_signal and fabric."""
    def parse_rank(self, name: str, value: Any) -> int:
        """Validate the argument ``name`` as a rank."""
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
        """Return the call's result, or its ``Request``.

        ``planner(self, x_spec, out_spec, first, second, third)`` is asked once for each
        combination of arguments.
        """
    def plan(self, planner: Callable[..., Plan], *key: Any) -> Plan: ...
    def execute(
        self, plan: Plan, blocking: bool, src: Any, dst: Any, deliver: Callable[[Any], Any] | None
    ) -> Any:
        """Record and make a call. Its result is ``dst``, or ``deliver`` of the schedule's."""
