"""Builds the three communicators on a session's workers, at first and after a failure."""

from __future__ import annotations

import asyncio
import secrets

from ccl_session.backends import GPU_BACKENDS, make_unique_id
from ccl_session.backends.bootstrap import make_bootstrap_infos
from ccl_session.session.backend_options import backend_options
from ccl_session.session.logs import logger
from ccl_session.session.messages import Seat, View
from ccl_session.session.scheduler.operation import Operation


async def build(operation: Operation, view: View) -> None:
    session = operation.session
    seats = {
        worker: (
            session.id,
            Seat(session.settings, view.backend, view.shape, view.generation, rank),
        )
        for rank, worker in enumerate(view.workers)
    }
    peer_infos = await operation.step("prepare", seats)
    bootstrap_infos = make_bootstrap_infos(peer_infos, await _make_secret(operation, view))
    pairs = zip(view.workers, bootstrap_infos, strict=True)
    try:
        await operation.step("connect", {worker: (session.id, its) for worker, its in pairs})
    except BaseException:
        operation.state.abort_communicators(session, view)
        raise
    session.needs_rebuild = False


async def rebuild_if_needed(operation: Operation, view: View) -> None:
    if operation.session.needs_rebuild:
        seconds = operation.session.settings.init_timeout
        reason = f"the communicators were not rebuilt within init_timeout={seconds:g} s"
        operation.set_deadline(seconds, reason)
        await build(operation, view)
        logger.info("the communicators of session %s were rebuilt", operation.session.id)
        operation.set_deadline(None)


async def _make_secret(operation: Operation, view: View) -> bytes:
    session, backend = operation.session, view.backend
    settings = session.settings
    secret: bytes
    if backend not in GPU_BACKENDS:
        secret = secrets.token_bytes(32)
    elif settings.nccl_root_location == "worker":
        (secret,) = await operation.step("make_id", {view.workers[0]: (backend, settings)})
    elif settings.nccl_root_location == "client":
        secret = await asyncio.shield(session.owner.ask("make_id", backend, settings))
    else:
        options = backend_options(operation.state.scheduler.address, settings)
        secret = await asyncio.to_thread(make_unique_id, backend, options)
    return secret
