"""Commits a job's checkpoints: each counts only once all of its pieces are safe."""

from __future__ import annotations

import asyncio

from ccl_session.session.messages import CheckpointKeys, SaveCheckpoint
from ccl_session.session.scheduler.replicas import ReplicaDirectory
from ccl_session.session.scheduler.session_state import SessionState


def drop_checkpoints(replicas: ReplicaDirectory, session: SessionState, prefix: str = "") -> None:
    """Drop the session's checkpoints whose names begin like this."""
    for name in [name for name in session.checkpoints if name.startswith(prefix)]:
        _drop_checkpoint(replicas, session, name)


def _drop_checkpoint(replicas: ReplicaDirectory, session: SessionState, name: str) -> None:
    if (checkpoint := session.checkpoints.pop(name, None)) is not None:
        for key in checkpoint.keys:
            replicas.drop(key)


class CheckpointWriter:
    """Owns the checkpoint that one attempt is saving. Used on the scheduler's loop.

    The complete one belongs to the session, under a name that all of the job's attempts share.
    """

    def __init__(
        self, replicas: ReplicaDirectory, session: SessionState, name: str, timeout: float
    ) -> None:
        self._replicas, self._session = replicas, session
        self._name, self._timeout = name, timeout
        self._size = len(session.workers)
        self._requests: list[SaveCheckpoint] = []
        self._all_arrived = asyncio.Event()
        self._commit: asyncio.Task[CheckpointKeys] | None = None

    def latest(self) -> CheckpointKeys | None:
        """Return the checkpoint to resume from. If a piece of it is lost, the job starts over."""
        latest = self._session.checkpoints.get(self._name)
        if latest is not None and not all(map(self._replicas.locate, latest.keys)):
            self._drop_latest()
        return self._session.checkpoints.get(self._name)

    def save(self, worker: str, request: SaveCheckpoint) -> asyncio.Future[CheckpointKeys]:
        """Take one rank's pieces, and return a future that is done when all ranks' are safe."""
        if not self._requests:
            self._commit = asyncio.create_task(self._commit_when_safe())
        assert self._commit is not None
        self._requests.append(request)
        for stored in request.pieces:
            self._replicas.add(stored, worker, self._timeout)
        if len(self._requests) == self._size:
            self._all_arrived.set()
        return self._commit

    def close(self, keep_latest: bool) -> None:
        if self._commit is not None:
            self._commit.cancel()
        for request in self._requests:
            for stored in request.pieces:
                self._replicas.drop(stored.key)
        self._requests = []
        if not keep_latest:
            self._drop_latest()

    async def _commit_when_safe(self) -> CheckpointKeys:
        await self._all_arrived.wait()
        (shared,) = (request.shared.key for request in self._requests if request.shared)
        parts = {request.rank: request.part.key for request in self._requests if request.part}
        checkpoint = CheckpointKeys(shared, dict(sorted(parts.items())))
        for key in checkpoint.keys:
            await self._replicas.wait_until_safe(key)
        if not all(map(self._replicas.locate, checkpoint.keys)):
            await asyncio.Future()  # A member is lost, which fails the job and cancels this.
        self._drop_latest()
        self._session.checkpoints[self._name] = checkpoint
        self._requests = []
        self._all_arrived.clear()
        return checkpoint

    def _drop_latest(self) -> None:
        _drop_checkpoint(self._replicas, self._session, self._name)
