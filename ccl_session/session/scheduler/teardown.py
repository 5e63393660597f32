"""Frees what a session holds: one key of its state, or everything."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from ccl_session.errors import SessionClosedError
from ccl_session.session import messages
from ccl_session.session.failure import Failure
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.scheduler.checkpoints import drop_checkpoints
from ccl_session.session.scheduler.operation import Coordinator, Operation
from ccl_session.session.scheduler.session_state import CLOSED, SessionState


def close_session(
    coordinator: Coordinator, session: SessionState, spare: Operation | None = None
) -> dict[str, asyncio.Future[None]]:
    """End a session at once, and fail its operations except ``spare``.

    Return a future for each member, which is done when that member has freed the session.
    """
    if coordinator.sessions.get(session.id) is not session:
        return {}
    del coordinator.sessions[session.id]
    if session.info is not None:
        session.publish(replace(session.info, status="closed"))
    for operation in coordinator.operations_of(session):
        if operation is not spare:
            operation.fail(SessionClosedError(CLOSED))
    drop_checkpoints(coordinator.replicas, session)
    return coordinator.connections.ask(session.workers, messages.CloseSession(session.id))


class DestroyOperation(Operation):
    """``Comms.destroy``: waits for earlier jobs, closes the session, and sees it freed."""

    async def work(self) -> None:
        coordinator, session = self.coordinator, self.session
        with suppress(TimeoutError):
            async with asyncio.timeout(self.timeout):
                await self.wait_for_earlier_operations()
        freed = close_session(coordinator, session, spare=self)
        deadline = coordinator.clock.now() + min(self.timeout, session.settings.init_timeout)
        while coordinator.clock.now() < deadline:
            # A rank that goes on computing in a failed job frees the session when it returns.
            excused = {*coordinator.stuck_workers(), *session.unresponsive}
            waiting = [f for worker, f in freed.items() if not f.done() and worker not in excused]
            if not waiting:
                break
            await asyncio.wait(waiting, timeout=0.1)

    def needed_workers(self) -> Iterable[str]:
        return self.session.workers

    def _on_failure(self, failure: Failure) -> None:
        close_session(self.coordinator, self.session)


class ReleaseOperation(Operation):
    """``Comms.release``: drops a key after the submitter's earlier jobs, on each worker alone."""

    def __init__(
        self,
        coordinator: Coordinator,
        session: SessionState,
        client: RpcConnection,
        request: messages.Release,
    ) -> None:
        super().__init__(coordinator, session, client, request.header)
        self._message = messages.ReleaseKey(session.id, request.pickled_key)
        self._key_repr = request.key_repr

    async def work(self) -> None:
        await self.submitter_reservation.granted.wait()
        queue = self.coordinator.queue
        reservations = {worker: queue.reserve([worker]) for worker in self.session.workers}
        queue.release(self.submitter_reservation)

        async def release_on(worker: str) -> None:
            await reservations[worker].granted.wait()
            self.coordinator.connections.tell([worker], self._message)
            queue.release(reservations[worker])

        try:
            await asyncio.gather(*map(release_on, reservations))
            self.session.forget_state_key(self._key_repr)
        finally:
            for reservation in reservations.values():
                queue.release(reservation)
