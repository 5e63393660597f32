"""The worker plugin, and the ways into it from Dask tasks."""

from __future__ import annotations

import asyncio
import pickle
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker
from distributed.comm import Comm

from ccl_session.collectives.handle import Handle
from ccl_session.errors import CommsError, SessionClosedError, WorkerLostError
from ccl_session.session import dask_internals
from ccl_session.session.failure import RemoteError
from ccl_session.session.handshake import accept_connection
from ccl_session.session.messages import PLUGIN_NAME, REPLICA_HANDLER, RPC_HANDLER, InputsReady
from ccl_session.session.rpc import ConnectionClosedError
from ccl_session.session.worker import replicas
from ccl_session.session.worker.agent import TaskData, WorkerAgent
from ccl_session.session.worker.job_thread import JobThread
from ccl_session.session.worker.signals import InterruptGuard

_TEARDOWN_SECONDS = 2


class SessionWorkerPlugin(WorkerPlugin):
    """Installed only on workers that join a session. It runs on the worker's event loop.

    It owns the job thread, and a ``WorkerAgent`` for as long as the scheduler stays connected.
    """

    name = PLUGIN_NAME

    def setup(self, worker: Worker) -> None:
        self.agent: WorkerAgent | None = None
        self._worker = worker
        self._thread = JobThread(worker, is_needed=lambda: self.agent is not None)
        self._interrupts = InterruptGuard(worker)
        dask_internals.add_handler(worker, RPC_HANDLER, self._serve)
        dask_internals.add_handler(worker, REPLICA_HANDLER, self._serve_replicas)

    async def teardown(self, worker: Worker) -> None:
        if self.agent is not None:
            self.agent.connection.close()
            for _ in range(100 * _TEARDOWN_SECONDS):
                await asyncio.sleep(0.01)
                if not self._thread.unfinished:
                    break

    async def _serve_replicas(self, comm: Comm) -> None:
        await (self.agent.store if self.agent else replicas.ReplicaStore()).serve(comm)

    async def _serve(self, comm: Comm) -> None:
        if self.agent is not None:
            self.agent.connection.close()
        if not await accept_connection(comm, self._worker):
            return
        self.agent = agent = WorkerAgent(self._worker, comm, self._thread, self._interrupts)
        try:
            await agent.serve()
        finally:
            if self.agent is agent:
                self.agent = None
                self._interrupts.restore()
            self._thread.stop_if_idle()


async def install(dask_worker: Worker) -> None:
    """Add the plugin to a worker, unless it is there. The scheduler has the worker run this."""
    if PLUGIN_NAME not in dask_worker.plugins:
        await dask_worker.plugin_add(plugin=SessionWorkerPlugin(), catch_errors=False)


def _agent_of(worker: Worker) -> WorkerAgent | None:
    plugin = worker.plugins.get(PLUGIN_NAME)
    return plugin.agent if isinstance(plugin, SessionWorkerPlugin) else None


async def rank_task(job_id: str, pickled_keys: bytes, *inputs: Any) -> Any:
    """Be one rank's Dask task: hand over the inputs, and return the result once all succeeded."""
    worker = get_worker()
    agent = _agent_of(worker)
    closed = SessionClosedError("the job's session has ended, so it cannot run, or run again")
    if agent is None:
        raise closed
    if job_id in agent.task_data:
        raise CommsError("one rank of a job is never run a second time")
    dask_internals.secede_rank_task(worker, job_id)
    data = TaskData(dict(zip(pickle.loads(pickled_keys), inputs, strict=True)))
    agent.task_data[job_id] = data
    try:
        succeeded = await agent.connection.ask(InputsReady(job_id))
    except RemoteError as error:
        raise error.failure.unpack() from None
    except ConnectionClosedError:
        raise closed from None
    finally:
        del agent.task_data[job_id]
    if not succeeded:
        await dask_internals.wait_until_freed(worker, job_id)
        raise CommsError("the job failed; the scheduler has given its tasks the cause")
    return data.result


async def result_task(key: str) -> Any:
    """Load one rank's result of a job that was submitted with retries. Dask may repeat this."""
    worker = get_worker()
    agent = _agent_of(worker)
    try:
        value = await replicas.fetch(worker, key, agent.store if agent else None)
    except replicas.ReplicaLostError:
        raise WorkerLostError(
            "this result is gone: its job failed, or both workers that had a copy were lost before "
            "another was made. Run the job again"
        ) from None
    # Unpickling a GPU array could block the event loop.
    return await asyncio.to_thread(value.load)


def local_handle(session_id: str | bytes, dask_worker: Worker | None = None) -> Handle:
    """Return this worker's handle in a session, from any Dask task.

    Calls made with it outside a job have the session's ``timeout``, but nothing orders them or
    compares them across ranks, and they are refused while a job runs. Prefer `Comms.run` and
    `Comms.submit`, which do both.

    Parameters
    ----------
    session_id : str or bytes
        `Comms.session_id`, or `Comms.sessionId`.
    dask_worker : distributed.Worker, optional
        The worker to look on. By default it is the one that runs the calling task. Under
        ``Client.run``, pass the ``dask_worker`` that Dask gives.

    Returns
    -------
    Handle
        The same object that the session's jobs receive on this worker.

    Raises
    ------
    SessionClosedError
        If the worker is not a member of that session, or the session has ended.
    ValueError
        If it is called outside a task and without `dask_worker`.

    Examples
    --------
    >>> from ccl_session import local_handle
    >>> def rank_here(session_id):
    ...     return local_handle(session_id).rank
    >>> client.submit(rank_here, comms.session_id, workers=[comms.worker_addresses[2]]).result()
    2
    """
    if isinstance(session_id, bytes):
        session_id = session_id.hex()
    try:
        worker = dask_worker or get_worker()
    except ValueError:
        raise ValueError(
            "local_handle works in a task or a job; under Client.run, pass dask_worker"
        ) from None
    agent = _agent_of(worker)
    member = agent.members.get(session_id) if agent else None
    if member is None or member.handle is None:
        raise SessionClosedError(
            f"worker {worker.address} is not a member of a live session {session_id!r}; "
            "pin the task to one of comms.worker_addresses, between init and destroy"
        )
    member.context.threads.note_local_handle()
    return member.handle
