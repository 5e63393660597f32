"""One rank's side of a job's checkpoints."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from ccl_session.session.messages import CheckpointKeys, RankJob, SaveCheckpoint, Stored
from ccl_session.session.pickled import Pickled


class Replicas(Protocol):
    """What a job's thread may ask of its worker's event loop."""

    def put(self, key: str, value: Pickled) -> Stored: ...
    def fetch(self, key: str) -> Future[Pickled]: ...
    def save_checkpoint(self, request: SaveCheckpoint) -> Future[CheckpointKeys]: ...
    def nbytes(self) -> int: ...


class RankCheckpoints:
    """The ``CheckpointStore`` of one attempt. It knows the keys of the last checkpoint."""

    def __init__(self, replicas: Replicas, job: RankJob, rank: int, size: int) -> None:
        self.can_retry = job.can_retry
        self._replicas = replicas
        self._attempt, self._keys = job.attempt, job.checkpoint
        self._rank, self._size = rank, size

    def prepare_save(self, obj: Any, part: Any) -> Callable[[], Future[None]]:
        shared = _snapshot(obj) if self._rank == 0 else None
        own = None if part is None else _snapshot(part)

        def remember(keys: CheckpointKeys) -> None:
            self._keys = keys

        def store(value: Pickled | None) -> Stored | None:
            key = f"checkpoint-{uuid.uuid4().hex}"
            return None if value is None else self._replicas.put(key, value)

        def begin() -> Future[None]:
            request = SaveCheckpoint(self._attempt, self._rank, store(shared), store(own))
            return _then(self._replicas.save_checkpoint(request), remember)

        return begin

    def fetch(self) -> Future[Callable[[], Any]]:
        if self._keys is not None:
            return self._fetch(self._keys.shared)
        nothing: Future[Callable[[], Any]] = Future()
        nothing.set_result(lambda: None)
        return nothing

    def fetch_parts(self) -> dict[int, Future[Callable[[], Any]]]:
        parts = self._keys.parts if self._keys else {}
        return {r: self._fetch(key) for r, key in parts.items() if r % self._size == self._rank}

    def _fetch(self, key: str) -> Future[Callable[[], Any]]:
        return _then(self._replicas.fetch(key), lambda value: partial(value.load, copy=True))


def _snapshot(obj: Any) -> Pickled:
    try:
        return Pickled.of(obj, copy=True)
    except Exception as error:
        error.add_note(f"The checkpoint, of type {type(obj).__name__}, cannot be pickled.")
        raise


def _then(first: Future[Any], function: Callable[[Any], Any]) -> Future[Any]:
    """Return a future of the function's value for the first one's result."""
    second: Future[Any] = Future()

    def settle(_: object) -> None:
        if not first.cancelled() and second.set_running_or_notify_cancel():
            if (error := first.exception()) is not None:
                second.set_exception(error)
            else:
                second.set_result(function(first.result()))

    first.add_done_callback(settle)
    return second
