"""The messages between client, scheduler and workers, and the values that they carry.

The scheduler is in the middle: clients and workers never talk to each other. Workers talk to each
other only to fetch replicas.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from ccl_session.backends.bootstrap import BootstrapInfo, PeerInfo
from ccl_session.backends.protocol import ProbeResult
from ccl_session.collectives.diagnosis import Snapshot
from ccl_session.collectives.flight_recorder import CallDigests
from ccl_session.session.failure import Failure, FailureKind
from ccl_session.session.holdings import Holdings
from ccl_session.session.pickled import Pickled
from ccl_session.session.rpc import Reply, Rpc
from ccl_session.session.settings import Settings

PLUGIN_NAME = "ccl-session"
#: The Dask handler, on the scheduler and on workers, that opens an ``RpcConnection``.
RPC_HANDLER = "ccl_session_link"
#: The worker's handler that serves replicas, and the scheduler's that says where one is.
REPLICA_HANDLER, LOCATE_HANDLER = "ccl_session_replicas", "ccl_session_locate"
JOB_IN_JOB = (
    "a job cannot start or manage a job: its own worker would never be free for it. "
    "Call the function with the job's handle instead"
)

#: One rank's calls, bytes and seconds, by communicator.
Traffic: TypeAlias = dict[str, dict[str, float]]


def rank_key(job_name: str, job_id: str, rank: int) -> str:
    """Return the key under which Dask shows one rank's part of a job, and runs its task if any."""
    # Dask's dashboard groups keys by the words before the first hyphen and number.
    prefix = re.sub(r"\W+", "_", job_name).strip("_") or "job"
    return f"{prefix}-{job_id}-{rank}"


# Values


@dataclass(frozen=True)
class SessionInfo:
    """A session's members and grid, as the scheduler last described them."""

    generation: int
    backend: str
    shape: tuple[int, int]
    #: The workers' addresses in rank order, and what each found when it probed the backend.
    workers: tuple[str, ...]
    probes: tuple[ProbeResult, ...]
    status: Literal["live", "broken", "closed"] = "live"
    lost_ranks: tuple[int, ...] = ()

    def with_lost_rank(self, rank: int) -> SessionInfo:
        return replace(self, status="broken", lost_ranks=tuple(sorted({*self.lost_ranks, rank})))


class RankSpec(NamedTuple):
    """One worker's place in a session."""

    settings: Settings
    backend: str
    shape: tuple[int, int]
    generation: int
    rank: int
    #: The ``repr`` of each key that ``Handle.state`` lost in a recovery.
    lost_keys: frozenset[str] = frozenset()
    #: Whether the session recovered by itself, so that the user may not know of that loss.
    is_automatic: bool = False


class RequestHeader(NamedTuple):
    """The part that all of a client's requests on a session have in common."""

    session_id: str
    request_id: str
    #: Identifies the client's thread. One thread's requests run in the order it made them.
    submitter: int
    timeout: float
    show_progress: bool = False


class RetrySpec(NamedTuple):
    """A job's place among the attempts at it."""

    #: The name of its checkpoint, which is the same in every attempt.
    checkpoint: str
    is_retry: bool
    can_retry: bool


class Stored(NamedTuple):
    """A value that a worker has put into its ``ReplicaStore``."""

    key: str
    nbytes: int
    #: The value itself, if it is small. The worker then keeps no copy.
    inline: Pickled | None


class Location(NamedTuple):
    """Where a stored value is."""

    holders: list[str]
    inline: Pickled | None


class CheckpointKeys(NamedTuple):
    """The replicas that make up a complete checkpoint."""

    shared: str
    #: By the rank that saved each.
    parts: dict[int, str]

    @property
    def keys(self) -> list[str]:
        return [self.shared, *self.parts.values()]


class JobSpec(NamedTuple):
    """A job, as the client gives it to the scheduler."""

    name: str
    generation: int
    job_timeout: float | None
    #: The pickled function and arguments, and each rank's pickled ``PerRank`` values. The
    #: scheduler never unpickles them.
    shared_payload: Pickled
    rank_payloads: list[Pickled] | None
    #: The keys of the Dask tasks that bring each rank its inputs and take its result, if any.
    task_keys: list[str] | None
    #: Whether the results go back to the client, instead of into those tasks.
    returns_results: bool
    #: Whether it counts in ``stats()``. The jobs that place Shards do not.
    is_counted: bool
    #: The ID of the job, if any, through whose arguments the submitter got the session.
    parent_job: str
    retry: RetrySpec | None = None
    #: If the results are to be kept as replicas: the ID of their ``ExpectResults``.
    results_id: str | None = None


class RankResult(NamedTuple):
    """How a job ended on one rank."""

    ok: bool
    #: Whether a call was interrupted, so that the communicators must be rebuilt.
    is_broken: bool
    digests: CallDigests
    pickled_value: Pickled | None
    #: The rank's traffic so far, if the job added to it.
    traffic: Traffic | None
    stored: Stored | None = None
    #: The ``repr`` of each key in ``Handle.state``, if the job changed them.
    state_keys: frozenset[str] | None = None
    #: Whether the rank's Dask task, if it has one, has another result than None.
    task_has_value: bool = False


class ProbeRefusal(NamedTuple):
    """Why a worker cannot run a backend."""

    reason: str
    #: Whether the worker has a GPU, which then goes unused.
    has_gpu: bool


class RankActivity(NamedTuple):
    """What a rank is doing, for the diagnosis of a stall."""

    #: None if the rank has not begun the attempt that was asked about.
    snapshot: Snapshot | None
    #: The job thread's stack, or "" if it has nothing to do.
    stack: str


class TimedCall(NamedTuple):
    """One call of a rank, for ``Comms.trace``."""

    name: str
    communicator: str
    #: Wall-clock time.
    start: float
    seconds: float
    details: dict[str, Any]


# In several directions


@dataclass(frozen=True)
class Ping(Rpc[None]):
    """Shows that the sender is alive, and asks the same of the receiver."""


@dataclass(frozen=True)
class HoldingsChanged(Rpc[None]):
    """From a worker to the scheduler, and on to the session's clients."""

    session_id: str
    generation: int
    rank: int
    holdings: Holdings


@dataclass(frozen=True)
class MakeUniqueId(Rpc[bytes]):
    """From the scheduler to the worker or the client that ``nccl_root_location`` names."""

    backend: str
    settings: Settings


# From a client to the scheduler


@dataclass(frozen=True)
class Init(Rpc[list[str]]):
    """Form a session. The reply is a list of warnings for the user."""

    header: RequestHeader
    settings: Settings
    workers: Sequence[Hashable] | None
    generation: int


@dataclass(frozen=True)
class Recover(Rpc[list[str]]):
    """Form a session again. The reply is as for ``Init``."""

    header: RequestHeader
    workers: Sequence[Hashable] | None
    #: For a retry: do nothing if the session is live or is being recovered.
    is_automatic: bool = False


@dataclass(frozen=True)
class Subscribe(Rpc[SessionInfo | None]):
    """Tell this client of a session's changes too, as it holds a copy of the ``Comms``."""

    session_id: str


@dataclass(frozen=True)
class SubmitJob(Rpc[list[Pickled]]):
    """Run a job. The reply has each rank's pickled result, if the job returns them."""

    header: RequestHeader
    spec: JobSpec


@dataclass(frozen=True)
class JobTasksEnded(Rpc[None]):
    """The client has seen one of a job's Dask tasks end, and so knows the job's outcome."""

    job_id: str
    failure: Failure | None


@dataclass(frozen=True)
class ExpectResults(Rpc[None]):
    """A job will leave its results under these keys, in one of its attempts."""

    header: RequestHeader
    keys: list[str]


@dataclass(frozen=True)
class FailResults(Rpc[None]):
    """The last attempt has failed, so the futures get this error."""

    results_id: str
    failure: Failure


@dataclass(frozen=True)
class ForgetResults(Rpc[None]):
    """The client has seen one of the futures end, so all of their tasks have arrived."""

    results_id: str


@dataclass(frozen=True)
class DropCheckpoints(Rpc[None]):
    """No further attempt will come for the checkpoints whose names begin like this."""

    session_id: str
    prefix: str


@dataclass(frozen=True)
class Cancel(Rpc[None]):
    request_id: str


@dataclass(frozen=True)
class Release(Rpc[None]):
    """Drop a key on all ranks, after the submitter's earlier jobs."""

    header: RequestHeader
    pickled_key: bytes
    key_repr: str


@dataclass(frozen=True)
class Destroy(Rpc[None]):
    header: RequestHeader
    wait_for_jobs: bool = True


@dataclass(frozen=True)
class QueryRanks(Rpc[list[Reply | None]]):
    """Pass a question to every rank at once, even during a job. Missing replies are None."""

    header: RequestHeader
    question: Rpc[Reply]
    #: Whether a missing reply is an error instead.
    require_all: bool = True


@dataclass(frozen=True)
class CheckMembers(Rpc[object]):
    """The client has waited this long for Dask. Raise if a member is lost, silent or paused."""

    header: RequestHeader
    waited: float
    #: Some of the tasks that it waits for. Also raise if an input of theirs has no worker.
    keys: list[str]


@dataclass(frozen=True)
class LocateResults(Rpc[list[tuple[str, int] | None]]):
    """For each of Dask's keys, give a worker that has its result and the size, or else None.

    With Dask's own two queries, a key could be forgotten in between, which the second one refuses.
    """

    keys: list[Any]


FromClient: TypeAlias = (
    Ping
    | Init
    | Recover
    | Subscribe
    | SubmitJob
    | JobTasksEnded
    | ExpectResults
    | FailResults
    | ForgetResults
    | DropCheckpoints
    | Cancel
    | Release
    | Destroy
    | QueryRanks[Any]
    | CheckMembers
    | LocateResults
)


# From the scheduler to a client


@dataclass(frozen=True)
class SessionChanged(Rpc[None]):
    session_id: str
    info: SessionInfo


@dataclass(frozen=True)
class RankLost(Rpc[None]):
    """Sent instead of the whole ``SessionInfo``, as all ranks may be lost one after another."""

    session_id: str
    rank: int


@dataclass(frozen=True)
class TrafficChanged(Rpc[None]):
    session_id: str
    by_rank: dict[int, Traffic]


@dataclass(frozen=True)
class ShowProgress(Rpc[None]):
    request_id: str
    stage: str | None
    done: float
    total: float | None
    metrics: str


ToClient: TypeAlias = (
    SessionChanged | RankLost | TrafficChanged | HoldingsChanged | ShowProgress | MakeUniqueId
)


# From the scheduler to a worker


@dataclass(frozen=True)
class Probe(Rpc[ProbeResult | ProbeRefusal]):
    """Find out whether this worker can run a backend."""

    backend: str
    settings: Settings


@dataclass(frozen=True)
class Prepare(Rpc[PeerInfo]):
    """The first half of a build: join the session if need be, and open a new fabric."""

    session_id: str
    attempt: int
    spec: RankSpec


@dataclass(frozen=True)
class Connect(Rpc[None]):
    """The second half of a build: connect the world, row and column communicators."""

    session_id: str
    attempt: int
    bootstrap_info: BootstrapInfo


@dataclass(frozen=True)
class RankJob(Rpc[RankResult]):
    """Run one rank's part of a job. ``JobSpec`` explains the fields."""

    session_id: str
    attempt: int
    job_id: str
    #: From ``rank_key``.
    key: str
    timeout: float
    shared_payload: Pickled
    rank_payload: Pickled | None
    returns_results: bool
    is_counted: bool
    show_progress: bool
    #: The key under which to keep the result as a replica.
    result_key: str | None = None
    checkpoint: CheckpointKeys | None = None
    is_retry: bool = False
    can_retry: bool = False


@dataclass(frozen=True)
class AbortAttempt(Rpc[None]):
    """The attempt has failed somewhere, so stop waiting for other ranks."""

    session_id: str
    attempt: int
    #: If the job's own code raised: how many collectives the failed rank had begun.
    collectives_begun: int | None


@dataclass(frozen=True)
class AbortCommunicators(Rpc[None]):
    """Abort the GPU communicators now, whether or not a call is under way."""

    session_id: str


@dataclass(frozen=True)
class FailSession(Rpc[None]):
    """A member was lost, so all calls raise this failure until the session is recovered."""

    session_id: str
    failure: Failure


@dataclass(frozen=True)
class ReleaseKey(Rpc[None]):
    session_id: str
    pickled_key: bytes


@dataclass(frozen=True)
class CloseSession(Rpc[None]):
    """Leave the session. The reply comes when everything is freed."""

    session_id: str


@dataclass(frozen=True)
class GetActivity(Rpc[RankActivity]):
    session_id: str
    attempt: int


@dataclass(frozen=True)
class CheckInputs(Rpc[Failure | None]):
    """Ask whether Dask failed to fetch an input of this task, which it would tell nobody."""

    session_id: str
    task_key: str


@dataclass(frozen=True)
class GetStats(Rpc[dict[str, Any]]):
    session_id: str


@dataclass(frozen=True)
class GetTimeline(Rpc[list[TimedCall]]):
    session_id: str


@dataclass(frozen=True)
class CopyReplica(Rpc[None]):
    """Fetch a replica from its holder, and keep it, if there is room."""

    key: str
    nbytes: int


@dataclass(frozen=True)
class DropReplica(Rpc[None]):
    key: str


@dataclass(frozen=True)
class GetReplica(Rpc[Pickled]):
    """The only message from one worker to another."""

    key: str


ToMember: TypeAlias = (
    Connect
    | RankJob
    | AbortAttempt
    | AbortCommunicators
    | FailSession
    | ReleaseKey
    | CloseSession
    | CheckInputs
    | GetStats
    | GetTimeline
)
ToWorker: TypeAlias = (
    Ping | Probe | MakeUniqueId | Prepare | GetActivity | CopyReplica | DropReplica | ToMember
)


# From a worker to the scheduler


@dataclass(frozen=True)
class InputsReady(Rpc[bool]):
    """A job's Dask task has its inputs. The reply is whether the job succeeded on all ranks."""

    job_id: str


@dataclass(frozen=True)
class RebuildNeeded(Rpc[None]):
    """A call outside any job was interrupted."""

    session_id: str


@dataclass(frozen=True)
class AttemptFailed(Rpc[None]):
    """Sent as soon as the rank knows. Its ``RankResult`` may take much longer."""

    attempt: int
    kind: FailureKind
    failure: Failure
    #: As in ``AbortAttempt``.
    collectives_begun: int | None


@dataclass(frozen=True)
class AttemptStalled(Rpc[None]):
    """A call has been waiting for a while, so the scheduler should look for a mismatch."""

    attempt: int


@dataclass(frozen=True)
class CallInterrupted(Rpc[None]):
    """The rank's communicators broke during this attempt."""

    attempt: int


@dataclass(frozen=True)
class AttemptProgress(Rpc[None]):
    attempt: int
    done: float
    total: float | None
    metrics: str


@dataclass(frozen=True)
class SaveCheckpoint(Rpc[CheckpointKeys]):
    """One rank's pieces of a checkpoint. The reply comes when the checkpoint is complete."""

    attempt: int
    rank: int
    shared: Stored | None
    part: Stored | None

    @property
    def pieces(self) -> list[Stored]:
        return [piece for piece in (self.shared, self.part) if piece is not None]


AttemptUpdate: TypeAlias = AttemptFailed | AttemptStalled | CallInterrupted | AttemptProgress
FromWorker: TypeAlias = (
    Ping | InputsReady | RebuildNeeded | HoldingsChanged | SaveCheckpoint | AttemptUpdate
)
