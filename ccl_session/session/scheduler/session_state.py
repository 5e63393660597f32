"""The scheduler's record of one session."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import Any

from ccl_session.collectives.diagnosis import name_ranks
from ccl_session.errors import SessionClosedError, WorkerLostError
from ccl_session.session import messages
from ccl_session.session.failure import Failure, RemoteError, SessionRecoveredError
from ccl_session.session.holdings import Holdings
from ccl_session.session.messages import CheckpointKeys, SessionInfo
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.settings import Settings

CLOSED = "the session has been destroyed; call init() for a new one"
RECOVERED = "the session was recovered after this job was submitted; submit it again"
_MOST_CAUSES = 4


def worker_lost_error(workers: list[str], lost_ranks: list[int], advice: str) -> WorkerLostError:
    addresses = [workers[rank] for rank in lost_ranks]
    who = f"{name_ranks(lost_ranks)} ({', '.join(addresses)})"
    return WorkerLostError(f"{who} died or left the cluster; {advice}", lost_ranks, addresses)


@dataclass(eq=False)
class SessionState:
    """The authoritative state of a session, which clients copy. Used on the scheduler's loop."""

    id: str
    settings: Settings
    #: The client that called ``init``. The session ends with this connection.
    owner: RpcConnection
    #: The clients that are told of changes.
    subscribers: set[RpcConnection] = field(default_factory=set)
    #: None until the first rendezvous has succeeded.
    info: SessionInfo | None = None
    #: Why jobs cannot run until the session is recovered.
    error: Failure | None = None
    #: Whether some rank is broken, so that all must rebuild their communicators before a job.
    needs_rebuild: bool = False
    #: Whether the user listed the workers, so that a recovery takes no others.
    has_listed_workers: bool = False
    #: Whether a rendezvous is replacing the members, so that losing an old one does not matter.
    is_replacing_members: bool = False
    #: The outcomes of the calls of ``init`` and ``recover`` under way, which later jobs wait for.
    rendezvous: set[asyncio.Future[Any]] = field(default_factory=set)
    #: Workers that did not answer at a deadline. A recovery does not wait long for them.
    unresponsive: set[str] = field(default_factory=set)
    #: What the session holds in each member's memory.
    holdings: dict[str, Holdings] = field(default_factory=dict)
    #: The complete checkpoints of jobs that are running or may be retried, by name.
    checkpoints: dict[str, CheckpointKeys] = field(default_factory=dict)
    #: The ``repr`` of the keys in each member's ``Handle.state``, and of those lost in recoveries.
    state_keys: dict[str, frozenset[str]] = field(default_factory=dict)
    lost_keys: frozenset[str] = frozenset()
    #: Whether the last recovery was a retry's, not the user's.
    has_recovered_by_itself: bool = False
    #: For each lost member, a sentence on the cause or "", once that has been looked for.
    causes: dict[str, asyncio.Future[str]] = field(default_factory=dict)

    @property
    def workers(self) -> list[str]:
        return list(self.info.workers) if self.info else []

    def publish(self, info: SessionInfo) -> None:
        self.info = info
        for client in self.subscribers:
            client.tell(messages.SessionChanged(self.id, info))

    def record_lost_worker(self, worker: str) -> Failure:
        """Mark the session as broken, and return the error that its jobs now get."""
        assert self.info is not None
        rank = self.info.workers.index(worker)
        self.info = self.info.with_lost_rank(rank)
        self.error = error = self.loss_error()
        for client in self.subscribers:
            client.tell(messages.RankLost(self.id, rank))
        return error

    def loss_error(self) -> Failure:
        """Describe the lost members, with the causes that are known so far."""
        assert self.info is not None
        lost = list(self.info.lost_ranks)
        causes = [cause.result() for cause in self.causes.values() if cause.done()]
        advice = self.settings.advice_after_loss(len(self.workers) - len(lost))
        advice = ". ".join([advice, *filter(None, causes[:_MOST_CAUSES])])
        return Failure.of(worker_lost_error(self.workers, lost, advice))

    def record_state_keys(self, worker: str, keys: frozenset[str]) -> None:
        self.state_keys[worker] = keys
        self.lost_keys -= keys

    def forget_state_key(self, key: str) -> None:
        self.lost_keys -= {key}
        self.state_keys = {
            w: keys - {key} if key in keys else keys for w, keys in self.state_keys.items()
        }

    def lose_state(self, is_automatic: bool) -> None:
        """Note that a recovery empties ``Handle.state``."""
        earlier = self.lost_keys if self.has_recovered_by_itself else frozenset()
        self.lost_keys = earlier.union(*self.state_keys.values())
        self.state_keys, self.has_recovered_by_itself = {}, is_automatic

    def require_live(self, generation: int | None = None) -> SessionInfo:
        """Return the session's description, or raise why a job of that generation cannot run."""
        if self.info is None or self.info.status == "closed":
            raise SessionClosedError(CLOSED)
        if self.error is not None:
            raise RemoteError(self.error)
        if generation not in (None, self.info.generation):
            raise SessionRecoveredError(RECOVERED)
        return self.info
