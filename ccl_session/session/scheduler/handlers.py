"""The scheduler's handlers for the messages of clients and of workers."""

from __future__ import annotations

import asyncio
from typing import Any, assert_never

from distributed.comm import Comm

from ccl_session.collectives.context import JobAbortedError
from ccl_session.collectives.diagnosis import name_ranks
from ccl_session.errors import CommsError, CommsTimeoutError
from ccl_session.session import dask_internals, messages
from ccl_session.session.dask_internals import repeats_empty_task
from ccl_session.session.failure import Failure, RemoteError
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.scheduler.building import Rebuild
from ccl_session.session.scheduler.checkpoints import drop_checkpoints
from ccl_session.session.scheduler.inputs import stranded_error
from ccl_session.session.scheduler.job import Job
from ccl_session.session.scheduler.operation import Coordinator
from ccl_session.session.scheduler.rendezvous import Rendezvous
from ccl_session.session.scheduler.results import Expectation
from ccl_session.session.scheduler.session_state import SessionState
from ccl_session.session.scheduler.teardown import DestroyOperation, ReleaseOperation, close_session
from ccl_session.session.settings import Settings

_NEVER_AGAIN = (
    "this result is gone, and one rank of a job is never run again alone; run the job again"
)


class ClientHandlers:
    """Owns the connection to one client, and turns its requests into operations.

    ``jobs_with_tasks`` is shared with all other handlers; ``SessionSchedulerPlugin`` describes it.
    """

    def __init__(
        self, coordinator: Coordinator, jobs_with_tasks: dict[str, Job], comm: Comm
    ) -> None:
        self.connection = RpcConnection(comm, self._handle)
        self._coordinator = coordinator
        self._jobs_with_tasks = jobs_with_tasks

    async def serve(self) -> None:
        """Serve until the connection ends, and then end the client's sessions and requests."""
        coordinator, connection = self._coordinator, self.connection
        try:
            await connection.serve()
        finally:
            for session in list(coordinator.sessions.values()):
                session.subscribers.discard(connection)
                if session.owner is connection:
                    close_session(coordinator, session)
            for operation in [*coordinator.operations.values(), *self._jobs_with_tasks.values()]:
                if operation.client is connection:
                    operation.fail(Failure.cancellation())
                    self._forget_job(operation.id, Failure.cancellation())
            for results_id, expectation in list(coordinator.results.expected.items()):
                if expectation.client is connection:
                    coordinator.results.forget(results_id)

    def _handle(self, message: messages.FromClient) -> object:
        coordinator, client = self._coordinator, self.connection
        match message:
            case messages.SubmitJob():
                return self._submit(message)
            case messages.JobTasksEnded(job_id, failure):
                self._forget_job(job_id, failure)
            case messages.Init():
                return self._init(message)
            case messages.Recover():
                return self._recover(message)
            case messages.ExpectResults(header, keys):
                expectation = Expectation(header.session_id, client, keys, header.timeout)
                coordinator.results.expected[header.request_id] = expectation
            case messages.FailResults(results_id, failure):
                coordinator.results.fail(results_id, failure)
            case messages.ForgetResults(results_id):
                coordinator.results.forget(results_id)
            case messages.DropCheckpoints(session_id, prefix):
                if (found := coordinator.sessions.get(session_id)) is not None:
                    drop_checkpoints(coordinator.replicas, found, prefix)
            case messages.Subscribe(session_id):
                session = coordinator.session(session_id)
                session.subscribers.add(client)
                return session.info
            case messages.Cancel(request_id):
                if (operation := coordinator.operations.get(request_id)) is not None:
                    operation.fail(Failure.cancellation())
            case messages.Release(header):
                if (found := coordinator.sessions.get(header.session_id)) is not None:
                    ReleaseOperation(coordinator, found, client, message)
            case messages.Destroy(header, wait_for_jobs):
                if (found := coordinator.sessions.get(header.session_id)) is not None:
                    if wait_for_jobs:
                        return DestroyOperation(coordinator, found, client, header).outcome
                    close_session(coordinator, found)
            case messages.QueryRanks():
                return self._query_ranks(message)
            case messages.LocateResults(keys):
                return [dask_internals.locate_result(coordinator.scheduler, key) for key in keys]
            case messages.CheckMembers(header, waited, keys):
                workers = coordinator.session(header.session_id).require_live().workers
                if paused := coordinator.memory.pause_error(list(workers), waited, header.timeout):
                    raise RemoteError(Failure.of(paused))
                if stranded := stranded_error(coordinator.scheduler, keys, waited, header.timeout):
                    raise RemoteError(Failure.of(stranded))
                return self._query_ranks(messages.QueryRanks(header, messages.Ping()))
            case messages.Ping():
                pass
            case _:
                assert_never(message)
        return None

    def _init(self, request: messages.Init) -> asyncio.Future[Any]:
        coordinator, client, header = self._coordinator, self.connection, request.header
        if header.session_id in coordinator.sessions:
            raise CommsError("this session is being initialized already")
        session = SessionState(header.session_id, request.settings, client, subscribers={client})
        coordinator.sessions[session.id] = session
        rendezvous = Rendezvous(
            coordinator, session, client, header, request.workers, request.generation
        )
        return rendezvous.outcome

    def _recover(self, request: messages.Recover) -> object:
        session = self._coordinator.session(request.header.session_id)
        if request.is_automatic and (session.rendezvous or session.error is None):
            return _share_outcome(*session.rendezvous)
        return Rendezvous(
            self._coordinator,
            session,
            self.connection,
            request.header,
            request.workers,
            is_automatic=request.is_automatic,
        ).outcome

    def _submit(self, request: messages.SubmitJob) -> asyncio.Future[Any]:
        coordinator, session_id = self._coordinator, request.header.session_id
        dask_internals.reset_idle_timeout(coordinator.scheduler)
        # A job for a session that is gone still has tasks, which must learn why they fail.
        session = coordinator.sessions.get(session_id)
        session = session or SessionState(session_id, Settings.resolve(), self.connection)
        job = Job(coordinator, session, self.connection, request)
        if job.task_keys:
            self._jobs_with_tasks[job.id] = job
        return job.outcome

    def _forget_job(self, job_id: str, failure: Failure | None) -> None:
        job = self._jobs_with_tasks.pop(job_id, None)
        if job is not None and failure is not None:
            job.fail(failure)
            job.fail_tasks()

    async def _query_ranks(self, query: messages.QueryRanks[Any]) -> list[Any]:
        session, timeout = self._coordinator.session(query.header.session_id), query.header.timeout
        if query.require_all:
            session.require_live()
        workers = session.workers
        replies = await self._coordinator.connections.poll(workers, query.question, timeout)
        silent = [rank for rank, worker in enumerate(workers) if worker not in replies]
        if silent and query.require_all:
            session.require_live()
            message = f"{name_ranks(silent)} did not answer within {timeout:g} s"
            raise CommsTimeoutError(message, silent, [workers[rank] for rank in silent])
        return [replies.get(worker) for worker in workers]


async def _share_outcome(*rendezvous: asyncio.Future[Any]) -> list[str]:
    """Wait for other threads' recoveries, and raise their errors, unless they were cancelled."""
    for outcome in rendezvous:
        try:
            await asyncio.shield(outcome)
        except RemoteError as error:
            if not error.failure.is_cancellation:
                raise
    return []


class WorkerHandlers:
    """Passes all workers' messages to what they concern. Used on the scheduler's loop."""

    def __init__(self, coordinator: Coordinator, jobs_with_tasks: dict[str, Job]) -> None:
        self._coordinator = coordinator
        self._jobs_with_tasks = jobs_with_tasks

    def handle(self, worker: str, message: messages.FromWorker) -> object:
        match message:
            case messages.InputsReady(job_id):
                return self._on_inputs_ready(worker, job_id)
            case messages.RebuildNeeded(session_id):
                session = self._coordinator.sessions.get(session_id)
                if session is not None and session.info is not None and session.error is None:
                    session.needs_rebuild = True
                    Rebuild(self._coordinator, session)
            case messages.SaveCheckpoint(attempt):
                job = self._coordinator.attempts.get(attempt)
                if isinstance(job, Job) and not job.outcome.done():
                    return job.save_checkpoint(worker, message)
                for stored in message.pieces:
                    self._coordinator.replicas.discard(stored, worker)
                raise JobAbortedError("the job failed on another rank")
            case messages.HoldingsChanged(session_id, generation, _, holdings):
                session = self._coordinator.sessions.get(session_id)
                if session and session.info and session.info.generation == generation:
                    session.holdings[worker] = holdings
                    for client in session.subscribers:
                        client.tell(message)
            case messages.Ping():
                pass
            case _:
                # This is where news of an attempt that is over is dropped.
                if (operation := self._coordinator.attempts.get(message.attempt)) is not None:
                    operation.on_update(message)
        return None

    def _on_inputs_ready(self, worker: str, job_id: str) -> Any:
        job = self._jobs_with_tasks.get(job_id)
        has_succeeded = job is not None and job.outcome.done() and job.failure is None
        scheduler = self._coordinator.scheduler
        # Dask starts a task again if the worker that sent its input dies at the wrong moment.
        if (job is None or has_succeeded) and repeats_empty_task(scheduler, worker, job_id):
            return True
        if job is None:
            return self._when_job_arrives(worker, job_id)
        if has_succeeded:
            raise CommsError(_NEVER_AGAIN)
        return job.on_inputs_ready(worker)

    async def _when_job_arrives(self, worker: str, job_id: str) -> Any:
        """Wait for a job that its tasks have overtaken. They come by different connections."""
        while job_id not in self._jobs_with_tasks:
            if not dask_internals.expects_job(self._coordinator.scheduler, worker, job_id):
                raise CommsError(_NEVER_AGAIN)
            await asyncio.sleep(0.005)
        return await asyncio.shield(self._on_inputs_ready(worker, job_id))
