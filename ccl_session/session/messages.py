"""What client, scheduler and workers tell each other."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from ccl_session.backends.protocol import ProbeResult
from ccl_session.collectives.flight_recorder import CallDigests
from ccl_session.session.settings import Settings

PLUGIN_NAME = "ccl-session"
#: The handler, on scheduler and workers, that turns a Dask connection into a link.
LINK_HANDLER = "ccl_session_link"
JOB_IN_JOB = (
    "a job cannot start or manage a job: its own worker would never be free for it. "
    "Call the function with the job's handle instead"
)


@dataclass(frozen=True)
class View:
    """A formed session, as the scheduler last described it."""

    generation: int
    backend: str
    shape: tuple[int, int]
    workers: tuple[str, ...]
    findings: tuple[ProbeResult, ...]
    #: "live", "broken" until it is recovered, or "closed".
    state: str = "live"
    lost: tuple[int, ...] = ()

    def without(self, rank: int) -> View:
        return replace(self, state="broken", lost=tuple(sorted({*self.lost, rank})))


class Seat(NamedTuple):
    """One worker's place in a session."""

    settings: Settings
    backend: str
    shape: tuple[int, int]
    generation: int
    rank: int


class Header(NamedTuple):
    """Begins each request that takes a turn."""

    session: str
    id: str
    #: Stands for the thread that asks. Its requests keep their order.
    lane: int
    timeout: float
    show_progress: bool = False


class JobSpec(NamedTuple):
    name: str
    generation: int
    job_timeout: float | None
    #: Pickles, which the scheduler never opens: for all ranks, and for each one.
    shared: bytes
    own: list[bytes] | None
    #: The Dask tasks that bring each rank its inputs, and take its result.
    keys: list[str] | None
    #: Whether the results go back to the client, instead of into those tasks.
    returns: bool
    counted: bool
    #: The job, if any, by way of which the asking thread or task got the session.
    parent: str


class Order(NamedTuple):
    """One rank's part of a job."""

    timeout: float
    shared: bytes
    own: bytes | None
    returns: bool
    counted: bool
    show_progress: bool


class Report(NamedTuple):
    ok: bool
    interrupted: bool
    digests: CallDigests
    result: bytes | None
    #: The rank's traffic so far by communicator, if the job added to it.
    totals: dict[str, dict[str, float]] | None
