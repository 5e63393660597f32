"""The scheduler plugin, through which Dask's events and new clients reach the sessions."""

from __future__ import annotations

import asyncio
import pickle
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm
from tornado.ioloop import PeriodicCallback

from ccl_session.session import dask_internals
from ccl_session.session.handshake import accept_connection
from ccl_session.session.messages import LOCATE_HANDLER, PLUGIN_NAME, RPC_HANDLER
from ccl_session.session.scheduler.connections import WorkerConnections
from ccl_session.session.scheduler.handlers import ClientHandlers, WorkerHandlers
from ccl_session.session.scheduler.job import Job
from ccl_session.session.scheduler.operation import Coordinator
from ccl_session.session.scheduler.teardown import close_session
from ccl_session.session.scheduler.worker_loss import fail_lost_results, handle_lost_worker

_TICK_MILLISECONDS = 100


class SessionSchedulerPlugin(SchedulerPlugin):
    """Installed by the first client that needs it. It runs on the scheduler's event loop.

    It owns the coordinator, the handlers, and the timer that checks all deadlines.
    """

    name = PLUGIN_NAME
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        connections = WorkerConnections(
            scheduler,
            handle=lambda worker, message: self._worker_handlers.handle(worker, message),
            on_lost=lambda worker: handle_lost_worker(self.coordinator, worker),
        )
        self.coordinator = Coordinator(scheduler, connections)
        #: By ID, until their client has seen one of the tasks end. A failed job stays here, as
        #: its tasks may reach the scheduler later and must then get its error.
        self.jobs_with_tasks: dict[str, Job] = {}
        self._worker_handlers: WorkerHandlers = WorkerHandlers(
            self.coordinator, self.jobs_with_tasks
        )
        #: The Dask client ID of each.
        self._clients: dict[ClientHandlers, str] = {}
        self._timer = PeriodicCallback(self._tick, _TICK_MILLISECONDS)
        self._timer.start()
        dask_internals.add_handler(scheduler, RPC_HANDLER, self._serve_client)
        dask_internals.add_handler(scheduler, LOCATE_HANDLER, self._locate)

    async def close(self) -> None:
        self._timer.stop()
        self.restart(self.coordinator.scheduler)
        for handlers in list(self._clients):
            handlers.connection.close()
        self.coordinator.connections.close(self.coordinator.connections.by_worker)

    def restart(self, scheduler: Scheduler) -> None:
        for session in list(self.coordinator.sessions.values()):
            close_session(self.coordinator, session)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.coordinator.replicas.on_worker_added()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        handle_lost_worker(self.coordinator, worker)
        fail_lost_results(self.coordinator)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for handlers, client_id in list(self._clients.items()):
            if client_id == client:
                handlers.connection.close()

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[Any]) -> list[Any]:
        """Keep adaptive scaling from retiring members, and workers that are about to join."""
        in_use = {w for session in self.coordinator.sessions.values() for w in session.workers}
        in_use.update(self.coordinator.connections.by_worker)
        return [worker for worker in workers if worker.address not in in_use]

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        """End a task's wait if its job has ended or its worker is gone, and free its replica."""
        if finish == "forgotten":
            self.coordinator.replicas.drop(key)
        if finish not in ("waiting", "no-worker"):
            return
        # Dask is in the middle of its transitions, so ours come afterwards.
        scheduler, later = self.coordinator.scheduler, asyncio.get_running_loop().call_soon
        if finish == "no-worker" and (held := dask_internals.results_of(scheduler, key)):
            later(self.coordinator.results.on_task_held, key, *held)
        if (job_id := dask_internals.job_of(scheduler, key)) is None:
            return
        job = self.jobs_with_tasks.get(job_id)
        if job is not None and job.failure is not None:
            later(job.fail_tasks, [key])
        elif finish == "no-worker":
            later(fail_lost_results, self.coordinator)

    def _tick(self) -> None:
        coordinator, now = self.coordinator, self.coordinator.clock.tick()
        coordinator.memory.tick(coordinator.busy_workers)
        coordinator.results.tick(now, coordinator.memory)
        stuck_workers = coordinator.stuck_workers()
        for operation in list(coordinator.operations.values()):
            if not operation.outcome.done():
                dask_internals.reset_idle_timeout(coordinator.scheduler)
                operation.tick(now, stuck_workers)
        coordinator.close_idle_connections()

    def _locate(self, key: str) -> bytes:
        return pickle.dumps(self.coordinator.replicas.locate(key), protocol=5)

    async def _serve_client(self, comm: Comm, client: str) -> None:
        if await accept_connection(comm, self.coordinator.scheduler):
            handlers = ClientHandlers(self.coordinator, self.jobs_with_tasks, comm)
            self._clients[handlers] = client
            try:
                await handlers.serve()
            finally:
                del self._clients[handlers]
