"""What the scheduler does when a worker dies or leaves."""

from __future__ import annotations

import asyncio
from functools import partial

from ccl_session.errors import WorkerLostError
from ccl_session.session import dask_internals, messages
from ccl_session.session.failure import Failure
from ccl_session.session.scheduler.building import abort_communicators
from ccl_session.session.scheduler.operation import Coordinator
from ccl_session.session.scheduler.session_state import SessionState


def handle_lost_worker(coordinator: Coordinator, worker: str) -> None:
    """Break the worker's sessions, stop their other ranks, and fail what needed the worker.

    Dask's notice and the end of our own connection both lead here, in either order.
    """
    memory = coordinator.connections.memory_of.get(worker, lambda: None)()
    coordinator.connections.close([worker])
    coordinator.replicas.on_worker_lost(worker)
    for session in coordinator.sessions.values():
        if (info := session.info) and worker in info.workers and not session.is_replacing_members:
            is_first_loss = session.error is None
            if worker not in session.causes:
                cause = asyncio.ensure_future(coordinator.memory.explain_loss(worker, memory))
                cause.add_done_callback(partial(_add_cause, session, info.generation))
                session.causes[worker] = cause
            error = session.record_lost_worker(worker)
            if is_first_loss:
                coordinator.connections.tell(info.workers, messages.FailSession(session.id, error))
                abort_communicators(coordinator, session.id, info)
    for operation in list(coordinator.operations.values()):
        if worker in operation.workers:
            operation.on_worker_lost(worker)


def _add_cause(session: SessionState, generation: int, cause: asyncio.Future[str]) -> None:
    info = session.info
    if not cause.cancelled() and cause.result() and info and info.generation == generation:
        session.error = session.loss_error()


def fail_lost_results(coordinator: Coordinator) -> None:
    """Fail the tasks whose results went with a worker. Dask would wait for it to come back."""
    scheduler, sessions = coordinator.scheduler, coordinator.sessions.values()
    for cause in (cause for session in sessions for cause in session.causes.values()):
        if not cause.done():
            # A job that is still running is about to give its tasks an error that says more.
            cause.add_done_callback(lambda _: fail_lost_results(coordinator))
            return
    for key, worker in dask_internals.stranded_tasks(scheduler):
        rank = int(key.rpartition("-")[2])
        message = (
            f"rank {rank} ({worker}) died or left the cluster, and its result with it. "
            "One rank is never run again alone: call recover(), and run the whole job or "
            "algorithm again. With Comms(retries=1), results outlive a worker"
        )
        failure = Failure.of(WorkerLostError(message, [rank], [worker]))
        dask_internals.fail_tasks(scheduler, [key], failure)
