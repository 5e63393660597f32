"""Operations, which are the scheduler's units of work, and the coordinator that they run in."""

from __future__ import annotations

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any

from distributed import Scheduler

from ccl_session.errors import CollectiveMismatchError, CommsError, SessionClosedError
from ccl_session.session import messages
from ccl_session.session.clock import LoopClock
from ccl_session.session.failure import Failure, FailureKind, RemoteError
from ccl_session.session.messages import RequestHeader
from ccl_session.session.rpc import ConnectionClosedError, Reply, Rpc, RpcConnection
from ccl_session.session.scheduler.connections import WorkerConnections
from ccl_session.session.scheduler.diagnosis import StallReport
from ccl_session.session.scheduler.gang_queue import GangQueue, Reservation
from ccl_session.session.scheduler.memory import MemoryWatch
from ccl_session.session.scheduler.replicas import ReplicaDirectory
from ccl_session.session.scheduler.results import KeptResults
from ccl_session.session.scheduler.session_state import CLOSED, SessionState, worker_lost_error

#: How long a worker's event loop may take to answer a question.
ANSWER_SECONDS = 1.0
#: A broken connection is usually a dying worker, of which the scheduler hears within this time.
_LOSS_SECONDS = 2.0
_NO_ATTEMPT = 0


class Coordinator:
    """Owns a scheduler's sessions, operations, gang queue and replicas. Used on its event loop."""

    def __init__(self, scheduler: Scheduler, connections: WorkerConnections) -> None:
        self.scheduler = scheduler
        self.connections = connections
        self.queue = GangQueue()
        self.sessions: dict[str, SessionState] = {}
        #: By request ID, oldest first. One that failed stays until all its workers have replied.
        self.operations: dict[str, Operation] = {}
        #: The same operations, by the number of their current attempt.
        self.attempts: dict[int, Operation] = {}
        self.attempt_numbers = itertools.count(_NO_ATTEMPT + 1)
        #: A local cluster's scheduler stands still whenever its client does.
        self.clock = LoopClock(longest_gap=0.5)
        self.memory = MemoryWatch(scheduler, self.sessions, self.clock)
        self.replicas = ReplicaDirectory(scheduler, connections)
        self.results = KeptResults(scheduler, self.replicas)

    def session(self, session_id: str) -> SessionState:
        if session_id not in self.sessions:
            raise SessionClosedError(CLOSED)
        return self.sessions[session_id]

    def operations_of(self, session: SessionState) -> list[Operation]:
        return [op for op in self.operations.values() if op.session is session]

    def stuck_workers(self) -> dict[str, float]:
        """Return the workers that are still in a failed operation, and when it failed."""
        failed = (op for op in self.operations.values() if op.failure is not None)
        return {worker: op.failed_at for op in failed for worker in op.pending}

    def busy_workers(self) -> set[str]:
        running = (op for op in self.operations.values() if op.failure is None)
        return {worker for op in running for worker in op.pending}

    def close_idle_connections(self) -> None:
        needed = {worker for session in self.sessions.values() for worker in session.workers}
        needed.update(self.replicas.needed_workers())
        for operation in self.operations.values():
            needed.update(operation.needed_workers())
        self.connections.close(self.connections.by_worker.keys() - needed)


class Operation(ABC):
    """One request on a session, such as a job or a rendezvous. Used on the scheduler's loop.

    It owns the asyncio task that runs ``work``, its places in the gang queue, its deadline, and
    its one ``outcome``. It first waits in its submitter's queue, behind that thread's earlier
    requests, and then in its workers' queues. What it has the workers do together is a numbered
    attempt: a job that must first rebuild the communicators makes two.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        session: SessionState,
        client: RpcConnection,
        header: RequestHeader,
    ) -> None:
        self.coordinator, self.session, self.client = coordinator, session, client
        self.id, self.timeout = header.request_id, header.timeout
        self.header = header
        self.attempt = _NO_ATTEMPT
        #: In rank order. The loss of any of them fails the operation.
        self.workers: list[str] = []
        #: The workers that have yet to reply to ``ask_all``.
        self.pending: set[str] = set()
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.failure: Failure | None = None
        self.failed_at = 0.0
        self.submitter_reservation = coordinator.queue.reserve(
            [(session.id, client, header.submitter)]
        )
        self.worker_reservation: Reservation | None = None
        self._waiting_since = self.coordinator.clock.now()
        self._deadline: tuple[float, str] | None = None
        self._is_diagnosing = False
        self._background_tasks: set[asyncio.Task[Any]] = set()
        self._task = asyncio.create_task(self.work())
        self._task.add_done_callback(self._on_work_done)
        coordinator.operations[self.id] = self

    @abstractmethod
    async def work(self) -> Any:
        """Do the operation and return its result. A failure cancels this coroutine."""

    # For ``work``

    async def reserve_workers(self) -> None:
        """Join the queues of all the workers, and wait until this is first in all of them."""
        # The session is a resource too, as a recovery may share no worker with the jobs around it.
        self.worker_reservation = self.coordinator.queue.reserve([self.session, *self.workers])
        self.coordinator.queue.release(self.submitter_reservation)
        self._waiting_since = self.coordinator.clock.now()
        await self.worker_reservation.granted.wait()

    async def wait_for_earlier_operations(self) -> None:
        await self.submitter_reservation.granted.wait()
        earlier = self.coordinator.operations_of(self.session)
        earlier = earlier[: earlier.index(self)]
        while any(operation.is_under_way() for operation in earlier):
            await asyncio.sleep(0.002)

    def begin_attempt(self) -> int:
        """Return a new attempt number. From now on, messages about the last one are dropped."""
        self.coordinator.attempts.pop(self.attempt, None)
        self.attempt = next(self.coordinator.attempt_numbers)
        self.coordinator.attempts[self.attempt] = self
        return self.attempt

    async def ask_all(self, requests: Mapping[str, Rpc[Reply]]) -> list[Reply]:
        """Send each worker its request, and return all replies. One error fails the operation."""
        self._waiting_since = self.coordinator.clock.now()
        replies = []
        for worker, request in requests.items():
            reply = self.coordinator.connections.by_worker[worker].ask(request)
            reply.add_done_callback(partial(self._on_reply, worker))
            self.pending.add(worker)
            replies.append(reply)
        await asyncio.wait(replies)
        if any(reply.exception() for reply in replies):
            await self.wait_for_failure()
        return [reply.result() for reply in replies]

    async def wait_for_failure(self) -> None:
        """Wait to be cancelled, when a rank has failed and the cause is still being found."""
        await asyncio.sleep(2 * _LOSS_SECONDS + ANSWER_SECONDS)
        raise CommsError("a rank failed, and the cause did not reach the scheduler")

    def set_deadline(self, seconds: float | None, reason: str = "") -> None:
        self._deadline = (
            None if seconds is None else (self.coordinator.clock.now() + seconds, reason)
        )

    def show_progress(
        self, stage: str | None, done: float, total: float | None, metrics: str = ""
    ) -> None:
        if self.header.show_progress:
            self.client.tell(messages.ShowProgress(self.id, stage, done, total, metrics))

    # For the coordinator and other operations

    def needed_workers(self) -> Iterable[str]:
        """Return the workers whose connections must stay open for this operation."""
        return self.pending if self.outcome.done() else self.workers

    def is_under_way(self) -> bool:
        """Return whether it is queued or running, rather than waiting for inputs or workers."""
        return self.worker_reservation is not None and not self.outcome.done()

    def tick(self, now: float, stuck_workers: Mapping[str, float]) -> None:
        """Check the deadlines. The plugin calls this ten times a second."""
        reservation = self.worker_reservation
        if self._deadline is not None and now > self._deadline[0]:
            self.time_out(self._deadline[1])
        elif stuck_workers and reservation is not None and not reservation.granted.is_set():
            expired = [
                worker
                for worker in self.workers
                if worker in stuck_workers
                and now - max(stuck_workers[worker], self._waiting_since) > self.timeout
            ]
            if expired:
                reason = f"an earlier job failed, but still runs after timeout={self.timeout:g} s"
                self.time_out(reason, expired)

    def on_update(self, update: messages.AttemptUpdate) -> None:
        """Take a rank's news of the current attempt."""
        match update:
            case messages.AttemptFailed(_, kind, failure, collectives_begun):
                self.on_rank_failed(kind, failure, collectives_begun)
            case messages.AttemptProgress(_, done, total, metrics):
                self.show_progress(None, done, total, metrics)

    def on_rank_failed(
        self, kind: FailureKind, failure: Failure, collectives_begun: int | None
    ) -> None:
        """Fail with a rank's own error, or find the cause if that error is only a symptom."""
        if kind in (FailureKind.RAISED, FailureKind.SESSION_CHANGED):
            self.fail(failure, collectives_begun)
        elif kind is FailureKind.DISCONNECTED:
            self._in_background(self._fail_unless_worker_is_lost(failure))
        elif kind is FailureKind.TIMED_OUT:
            self.time_out(f"a call did not complete within timeout={self.timeout:g} s")
        else:
            self._fail_after(self.mismatch_or(CollectiveMismatchError(failure.text)))

    def on_worker_lost(self, worker: str) -> None:
        self.fail(worker_lost_error(self.workers, [self.workers.index(worker)], "try again"))

    def on_session_recovered(self) -> None:  # noqa: B027
        """Give up, if a recovery makes this operation pointless."""

    def fail(self, error: BaseException | Failure, collectives_begun: int | None = None) -> None:
        """Make this the outcome, unless there is one. Each worker stays reserved until it replies.

        ``collectives_begun`` is as in ``messages.AbortAttempt``.
        """
        if self.outcome.done():
            return
        if isinstance(error, CommsError | ValueError | MemoryError):
            error.__traceback__ = None  # The scheduler's frames would only distract the user.
        self.failure = error if isinstance(error, Failure) else Failure.of(error)
        self.failed_at = self.coordinator.clock.now()
        self.outcome.set_exception(RemoteError(self.failure))
        self.outcome.exception()  # Or asyncio would log it, where no client waits.
        self._task.cancel()
        abort = messages.AbortAttempt(self.session.id, self.attempt, collectives_begun)
        self.coordinator.connections.tell(self.pending, abort)
        self._on_failure(self.failure)

    def time_out(self, reason: str, known_absent: Collection[str] = ()) -> None:
        """Fail with a timeout that says who waited for whom, or with the mismatch behind it."""
        self._fail_after(self._diagnose_timeout(reason, known_absent))

    # Diagnosis

    async def find_mismatch(self) -> CollectiveMismatchError | None:
        return (await self._stall_report()).mismatch()

    async def mismatch_or(self, otherwise: BaseException | Failure) -> BaseException | Failure:
        return await self.find_mismatch() or otherwise

    async def _stall_report(self) -> StallReport:
        workers, question = self.workers, messages.GetActivity(self.session.id, self.attempt)
        replies = await self.coordinator.connections.poll(workers, question, ANSWER_SECONDS)
        return StallReport(workers, replies)

    async def _diagnose_timeout(self, reason: str, known_absent: Collection[str]) -> BaseException:
        unfinished = set(self.pending)
        report = await self._stall_report()
        if (mismatch := report.mismatch()) is not None:
            return mismatch
        self.session.unresponsive.update(report.unresponsive)
        return report.timeout(reason, known_absent, unfinished)

    def _fail_after(self, diagnosis: Coroutine[Any, Any, BaseException | Failure]) -> None:
        """Fail with the error that the diagnosis returns. Only the first diagnosis runs."""

        def conclude(task: asyncio.Task[BaseException | Failure]) -> None:
            if not task.cancelled():
                self.fail(task.exception() or task.result())

        if self._is_diagnosing or self.outcome.done():
            diagnosis.close()
            return
        self._is_diagnosing = True
        task = asyncio.create_task(diagnosis)
        task.add_done_callback(conclude)
        self._background_tasks.add(task)

    async def _fail_unless_worker_is_lost(self, failure: Failure) -> None:
        await asyncio.sleep(_LOSS_SECONDS)
        self.fail(failure)

    # Hooks for subclasses

    def _on_failure(self, failure: Failure) -> None:  # noqa: B027
        """Clean up after ``fail``."""

    def _on_result(self, worker: str, result: Any) -> None:  # noqa: B027
        """Take one worker's reply to ``ask_all``, even if the operation has failed meanwhile."""

    # Bookkeeping

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine for at most as long as the operation has no outcome."""
        if self.outcome.done():
            work.close()
            return
        task = asyncio.create_task(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    def _on_reply(self, worker: str, reply: asyncio.Future[Any]) -> None:
        self.pending.discard(worker)
        error = reply.exception()
        if error is None:
            self._on_result(worker, reply.result())
        elif isinstance(error, ConnectionClosedError):
            self.on_worker_lost(worker)
        else:
            failure = Failure.of(error)
            self.on_rank_failed(failure.kind, failure, None)
        if self._task.done():
            if self.worker_reservation is not None:
                self.coordinator.queue.release_one(self.worker_reservation, worker)
            self._forget_if_all_replied()

    def _on_work_done(self, task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            self.fail(Failure.cancellation())
        elif (error := task.exception()) is not None:
            self.fail(error)
        elif not self.outcome.done():
            self.outcome.set_result(task.result())
        for background_task in self._background_tasks:
            background_task.cancel()
        self.coordinator.queue.release(self.submitter_reservation)
        if self.worker_reservation is not None:
            self.coordinator.queue.release(self.worker_reservation, keep=self.pending)
        self._forget_if_all_replied()

    def _forget_if_all_replied(self) -> None:
        if not self.pending:
            self.coordinator.operations.pop(self.id, None)
            self.coordinator.attempts.pop(self.attempt, None)
