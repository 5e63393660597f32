"""Builds the communicators on a session's workers, and rebuilds them after a failure."""

from __future__ import annotations

import asyncio
import secrets
import uuid

from ccl_session.backends import GPU_BACKENDS, make_unique_id
from ccl_session.backends.bootstrap import make_bootstrap_infos
from ccl_session.session import messages
from ccl_session.session.backend_options import backend_options
from ccl_session.session.failure import Failure
from ccl_session.session.logs import logger
from ccl_session.session.messages import RankSpec, RequestHeader, SessionInfo
from ccl_session.session.scheduler.operation import Coordinator, Operation
from ccl_session.session.scheduler.session_state import SessionState

#: The submitter of what the scheduler starts by itself. Clients count theirs from 0.
_SCHEDULER = -1


async def build(operation: Operation, info: SessionInfo) -> None:
    """Have every rank prepare a fabric, tell each about its peers, and have all connect."""
    session, attempt = operation.session, operation.begin_attempt()
    spec = RankSpec(
        session.settings,
        info.backend,
        info.shape,
        info.generation,
        0,
        session.lost_keys,
        session.has_recovered_by_itself,
    )
    peer_infos = await operation.ask_all(
        {
            worker: messages.Prepare(session.id, attempt, spec._replace(rank=rank))
            for rank, worker in enumerate(info.workers)
        }
    )
    bootstrap_infos = make_bootstrap_infos(peer_infos, await _make_secret(operation, info))
    requests = {
        worker: messages.Connect(session.id, attempt, bootstrap_info)
        for worker, bootstrap_info in zip(info.workers, bootstrap_infos, strict=True)
    }
    try:
        await operation.ask_all(requests)
    except BaseException:
        abort_communicators(operation.coordinator, session.id, info)
        raise
    session.needs_rebuild = False


async def rebuild_if_needed(operation: Operation, info: SessionInfo) -> None:
    if operation.session.needs_rebuild:
        seconds = operation.session.settings.init_timeout
        reason = f"the communicators were not rebuilt within init_timeout={seconds:g} s"
        operation.set_deadline(seconds, reason)
        await build(operation, info)
        logger.info("the communicators of session %s were rebuilt", operation.session.id)
        operation.set_deadline(None)


def abort_communicators(coordinator: Coordinator, session_id: str, info: SessionInfo) -> None:
    """Have all ranks abort. NCCL's abort waits for the host's other ranks, so one alone hangs."""
    if info.backend in GPU_BACKENDS:
        coordinator.connections.tell(info.workers, messages.AbortCommunicators(session_id))


class Rebuild(Operation):
    """Rebuilds the communicators without waiting for a job, since tasks may use them meanwhile."""

    def __init__(self, coordinator: Coordinator, session: SessionState) -> None:
        header = RequestHeader(session.id, uuid.uuid4().hex, _SCHEDULER, session.settings.timeout)
        super().__init__(coordinator, session, session.owner, header)

    async def work(self) -> None:
        self.workers = self.session.workers
        generation = self.session.require_live().generation
        await self.reserve_workers()
        await rebuild_if_needed(self, self.session.require_live(generation))

    def on_session_recovered(self) -> None:
        self.fail(Failure.cancellation())


async def _make_secret(operation: Operation, info: SessionInfo) -> bytes:
    """Return NCCL's unique ID, or for a host backend the random bytes that admit a connection."""
    session, settings = operation.session, operation.session.settings
    if info.backend not in GPU_BACKENDS:
        return secrets.token_bytes(32)
    request = messages.MakeUniqueId(info.backend, settings)
    if settings.nccl_root_location == "worker":
        return (await operation.ask_all({info.workers[0]: request}))[0]
    if settings.nccl_root_location == "client":
        return await asyncio.shield(session.owner.ask(request))
    options = backend_options(operation.coordinator.scheduler.address, settings)
    return await asyncio.to_thread(make_unique_id, info.backend, options)
