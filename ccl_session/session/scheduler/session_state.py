"""The scheduler's record of one session."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from typing import Any

from ccl_session.collectives.diagnosis import name_ranks
from ccl_session.errors import CommsError, SessionClosedError, WorkerLostError
from ccl_session.session import messages
from ccl_session.session.failure import Failure, RemoteError
from ccl_session.session.messages import SessionInfo
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.settings import Settings

CLOSED = "the session has been destroyed; call init() for a new one"
RECOVERED = "the session was recovered after this job was submitted; submit it again"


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
        advice = "call recover() to go on with the workers that remain"
        self.error = Failure.of(worker_lost_error(self.workers, list(self.info.lost_ranks), advice))
        for client in self.subscribers:
            client.tell(messages.RankLost(self.id, rank))
        return self.error

    def require_live(self, generation: int | None = None) -> SessionInfo:
        """Return the session's description, or raise why a job of that generation cannot run."""
        if self.info is None or self.info.status == "closed":
            raise SessionClosedError(CLOSED)
        if self.error is not None:
            raise RemoteError(self.error)
        if generation not in (None, self.info.generation):
            raise CommsError(RECOVERED)
        return self.info
