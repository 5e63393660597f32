"""What the scheduler knows: its links to workers, the sessions, and the operations under way."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from distributed import Scheduler

from ccl_session.backends import GPU_BACKENDS
from ccl_session.collectives.diagnosis import name_ranks
from ccl_session.errors import CommsError, SessionClosedError, WorkerLostError
from ccl_session.session.failure import Failure, FailureError
from ccl_session.session.link import Link
from ccl_session.session.messages import View
from ccl_session.session.scheduler.turns import Turns
from ccl_session.session.settings import Settings

if TYPE_CHECKING:
    from ccl_session.session.scheduler.job import Job
    from ccl_session.session.scheduler.operation import Operation

CLOSED = "the session has been destroyed; call init() for a new one"
RECOVERED = "the session was recovered after this job was made; give it again"


def loss(workers: list[str], lost: list[int], advice: str) -> WorkerLostError:
    addresses = [workers[rank] for rank in lost]
    message = f"{name_ranks(lost)} ({', '.join(addresses)}) died or left the cluster; {advice}"
    return WorkerLostError(message, lost, addresses)


@dataclass(eq=False)
class Session:
    id: str
    settings: Settings
    owner: Link
    #: None until it is formed.
    view: View | None = None
    #: Whether the user listed the workers, so that recovery takes no others.
    on_chosen_workers: bool = False
    needs_rebuild: bool = False
    #: Whether it is moving to other workers, so that the view's no longer matter.
    is_moving: bool = False
    #: The outcomes of the recoveries under way, which later jobs wait for.
    recoveries: set[asyncio.Future[Any]] = field(default_factory=set)
    #: Why jobs cannot run until it is recovered.
    breakage: Failure | None = None
    #: Members that did not answer at a deadline, and that recovery need not wait long for.
    silent: set[str] = field(default_factory=set)
    watchers: set[Link] = field(default_factory=set)

    @property
    def workers(self) -> list[str]:
        return list(self.view.workers) if self.view else []

    def publish(self, view: View | None = None, **changes: Any) -> None:
        if (view := view or self.view) is not None:
            self.view = replace(view, **changes)
            for link in self.watchers:
                link.tell("view", self.id, self.view)

    def lose(self, worker: str) -> None:
        assert self.view is not None
        rank = self.view.workers.index(worker)
        self.view = self.view.without(rank)
        advice = "call recover() to go on with the workers that remain"
        self.breakage = Failure.of(loss(self.workers, list(self.view.lost), advice))
        # Not the whole view, as all members may be lost, one after another.
        for link in self.watchers:
            link.tell("lost", self.id, rank)

    def usable_view(self, generation: int | None = None) -> View:
        if self.view is None or self.view.state == "closed":
            raise SessionClosedError(CLOSED)
        if self.breakage is not None:
            raise FailureError(self.breakage)
        if generation not in (None, self.view.generation):
            raise CommsError(RECOVERED)
        return self.view


class State:
    def __init__(self, scheduler: Scheduler, open_link: Callable[[str], Any]) -> None:
        self.scheduler = scheduler
        self.sessions: dict[str, Session] = {}
        self.operations: dict[str, Operation] = {}
        #: Jobs with Dask tasks, until their client has seen one of the tasks end.
        self.submitted: dict[str, Job] = {}
        self.links: dict[str, Link] = {}
        self.turns = Turns()
        self._open_link = open_link
        self._opening: dict[str, asyncio.Task[None]] = {}

    def session(self, session_id: str) -> Session:
        if session_id not in self.sessions:
            raise SessionClosedError(CLOSED)
        return self.sessions[session_id]

    def operations_of(self, session: Session) -> list[Operation]:
        return [op for op in self.operations.values() if op.session is session]

    async def link(self, worker: str) -> Link:
        if worker not in self.links:
            if worker not in self._opening:
                task = self._opening[worker] = asyncio.create_task(self._open_link(worker))
                task.add_done_callback(lambda _: self._opened(worker))
            await asyncio.shield(self._opening[worker])
        return self.links[worker]

    def ask(self, worker: str, op: str, *args: object) -> asyncio.Future[Any] | None:
        return self.links[worker].ask(op, *args) if worker in self.links else None

    def tell(self, worker: str, op: str, *args: object) -> None:
        if worker in self.links:
            self.links[worker].tell(op, *args)

    async def poll(
        self, workers: list[str], seconds: float, op: str, *args: object
    ) -> dict[str, Any]:
        """The answers that come in time."""
        asked = {worker: self.ask(worker, op, *args) for worker in workers}
        futures = {worker: future for worker, future in asked.items() if future is not None}
        if futures:
            await asyncio.wait(futures.values(), timeout=seconds)
        return {w: f.result() for w, f in futures.items() if f.done() and not f.exception()}

    def lose(self, worker: str) -> None:
        if (link := self.links.pop(worker, None)) is not None:
            link.close()
        for session in self.sessions.values():
            if worker in session.workers and not session.is_moving:
                was_whole = session.breakage is None
                session.lose(worker)
                for survivor in session.workers if was_whole else ():
                    self.tell(survivor, "break", session.id, session.breakage)
                if was_whole:
                    self.abort_communicators(session, session.view)
        for operation in list(self.operations.values()):
            if worker in operation.workers:
                operation.lose(worker)

    def abort_communicators(self, session: Session, view: View | None) -> None:
        """NCCL's abort waits for the other ranks of its host, so if one rank aborts, all must."""
        if view is not None and view.backend in GPU_BACKENDS:
            for worker in view.workers:
                self.tell(worker, "abort_communicators", session.id)

    def close(self, session: Session, spare: Operation | None = None) -> dict[str, Any]:
        """Ends the session at once. Returns the members' promises to free it."""
        if self.sessions.get(session.id) is not session:
            return {}
        del self.sessions[session.id]
        session.publish(state="closed")
        for operation in self.operations_of(session):
            if operation is not spare:
                operation.fail(SessionClosedError(CLOSED))
        promises = {worker: self.ask(worker, "close", session.id) for worker in session.workers}
        return {worker: promise for worker, promise in promises.items() if promise is not None}

    def stuck_workers(self) -> dict[str, float]:
        """Those still in a failed operation, and when it failed."""
        failed = (op for op in self.operations.values() if op.failure is not None)
        return {worker: op.failed_at for op in failed for worker in op.pending}

    def close_idle_links(self) -> None:
        needed = {worker for session in self.sessions.values() for worker in session.workers}
        for operation in self.operations.values():
            needed.update(operation.needs_links())
        for worker in set(self.links) - needed:
            self.links.pop(worker).close()

    def _opened(self, worker: str) -> None:
        task = self._opening.pop(worker)
        if not task.cancelled():
            task.exception()  # Whoever asked may have given up.
