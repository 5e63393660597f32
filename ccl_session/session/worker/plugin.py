"""The worker plugin, which only members get, and the two ways into it from Dask tasks."""

from __future__ import annotations

import asyncio
import pickle
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker
from distributed.comm import Comm

from ccl_session.collectives.handle import Handle
from ccl_session.errors import CommsError, SessionClosedError
from ccl_session.session.dask_internals import add_handler, give_up_async_slot, until_freed
from ccl_session.session.failure import FailureError
from ccl_session.session.link import LinkClosedError
from ccl_session.session.messages import LINK_HANDLER, PLUGIN_NAME
from ccl_session.session.worker.agent import Agent, Slot
from ccl_session.session.worker.job_thread import JobThread
from ccl_session.session.worker.member import running_member
from ccl_session.session.worker.signals import ignore_interrupts_while
from ccl_session.version import __version__

_TEARDOWN_SECONDS = 2


class SessionWorkerPlugin(WorkerPlugin):
    name = PLUGIN_NAME

    def setup(self, worker: Worker) -> None:
        self.agent: Agent | None = None
        self._worker = worker
        self._thread = JobThread(worker, lambda: self.agent is not None)
        ignore_interrupts_while(lambda: self.agent is not None, worker)
        add_handler(worker, LINK_HANDLER, self._serve)

    async def teardown(self, worker: Worker) -> None:
        if self.agent is not None:
            self.agent.link.close()
            for _ in range(100 * _TEARDOWN_SECONDS):
                await asyncio.sleep(0.01)
                if not self._thread.unfinished:
                    break

    async def _serve(self, comm: Comm) -> None:
        if self.agent is not None:
            self.agent.link.close()
        await comm.write("linked")
        self.agent = agent = Agent(self._worker, comm, self._thread)
        try:
            await agent.serve()
        finally:
            if self.agent is agent:
                self.agent = None
            self._thread.retire_if_idle()


async def install(dask_worker: Worker) -> str:
    if PLUGIN_NAME not in dask_worker.plugins:
        await dask_worker.plugin_add(plugin=SessionWorkerPlugin(), catch_errors=False)
    return __version__


def _agent_of(worker: Worker) -> Agent | None:
    plugin = worker.plugins.get(PLUGIN_NAME)
    return plugin.agent if isinstance(plugin, SessionWorkerPlugin) else None


async def rank_task(job_id: str, pickled_keys: bytes, *inputs: Any) -> Any:
    """The Dask task of one rank. It offers its inputs, and waits until all ranks have succeeded."""
    worker = get_worker()
    agent = _agent_of(worker)
    closed = SessionClosedError("the job's session has ended, so it cannot run, or run again")
    if agent is None:
        raise closed
    if job_id in agent.slots:
        raise CommsError("one rank of a job is never run a second time")
    give_up_async_slot(worker, job_id)
    slot = agent.slots[job_id] = Slot(dict(zip(pickle.loads(pickled_keys), inputs, strict=True)))
    try:
        succeeded = await agent.link.ask("ready", job_id)
    except FailureError as error:
        raise error.failure.unpack() from None
    except LinkClosedError:
        raise closed from None
    finally:
        del agent.slots[job_id]
    if not succeeded:
        await until_freed(worker, job_id)
        raise CommsError("the job failed; the scheduler has given its tasks the cause")
    return slot.result


def local_handle(session_id: str | bytes, dask_worker: Worker | None = None) -> Handle:
    """This worker's handle in a session, from any task.

    Calls made with it outside a job have the session's deadline, but their order is the caller's
    concern, and they are refused while a job runs.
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
    return member.handle


def running_job() -> str:
    """The ID of the job that this thread runs, or an empty string."""
    member = running_member.get()
    return "" if member is None else member.recording or ""
