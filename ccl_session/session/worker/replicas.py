"""A worker's copies of checkpoints and results, and how it fetches one from another worker.

The scheduler's ``ReplicaDirectory`` knows who holds what. The data goes from worker to worker.
"""

from __future__ import annotations

import asyncio
import pickle
import random
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress

from distributed import Worker
from distributed.comm import Comm

from ccl_session.errors import CommsError
from ccl_session.session import dask_internals
from ccl_session.session.failure import RemoteError
from ccl_session.session.messages import (
    LOCATE_HANDLER,
    REPLICA_HANDLER,
    CheckpointKeys,
    GetReplica,
    Location,
    SaveCheckpoint,
    Stored,
)
from ccl_session.session.pickled import Pickled
from ccl_session.session.rpc import RpcConnection
from ccl_session.session.worker.memory import require_host_room

#: Up to this size, the scheduler keeps the value itself.
_INLINE_BYTES = 1 << 14
_RELOCATE_SECONDS = 0.25
_MOST_FAILURES = 8


class ReplicaLostError(CommsError):
    """No worker has a copy any more."""


class ReplicaStore:
    """Owns a worker's replicas. Any thread may store one, and the event loop does the rest."""

    def __init__(self) -> None:
        self.by_key: dict[str, Pickled] = {}

    def put(self, key: str, value: Pickled) -> Stored:
        """Keep a value, and return what to tell the scheduler, which then has it copied."""
        if value.nbytes <= _INLINE_BYTES:
            return Stored(key, value.nbytes, value)
        self.by_key[key] = value
        return Stored(key, value.nbytes, None)

    def nbytes(self) -> int:
        return sum(value.nbytes for value in list(self.by_key.values()))

    async def copy_here(self, worker: Worker, key: str, nbytes: int) -> None:
        require_host_room(worker, nbytes, "a second copy of a checkpoint or a result")
        self.by_key[key] = await fetch(worker, key, self)

    async def serve(self, comm: Comm) -> None:
        """Answer another worker's requests."""
        await comm.write(None)
        await RpcConnection(comm, self._get).serve()

    def _get(self, request: GetReplica) -> Pickled:
        return self.by_key[request.key]


class ReplicaClient:
    """Lets a job's threads store and fetch replicas. It is made on the worker's event loop."""

    def __init__(self, worker: Worker, store: ReplicaStore, scheduler: RpcConnection) -> None:
        self.put, self.nbytes = store.put, store.nbytes
        self._worker, self._store, self._scheduler = worker, store, scheduler
        self._loop = asyncio.get_running_loop()

    def fetch(self, key: str) -> Future[Pickled]:
        return asyncio.run_coroutine_threadsafe(fetch(self._worker, key, self._store), self._loop)

    def save_checkpoint(self, request: SaveCheckpoint) -> Future[CheckpointKeys]:
        async def ask() -> CheckpointKeys:
            try:
                return await self._scheduler.ask(request)
            except RemoteError as error:
                raise error.failure.unpack() from None

        return asyncio.run_coroutine_threadsafe(ask(), self._loop)


async def fetch(worker: Worker, key: str, store: ReplicaStore | None) -> Pickled:
    """Return a value from wherever it is. This worker need not be a member of any session."""
    if store is not None and (value := store.by_key.get(key)) is not None:
        return value
    failures = Counter[str]()
    while (location := await _locate(worker, key)) is not None:
        if location.inline is not None:
            return location.inline
        # Choosing at random spreads the ranks of a retry over both holders.
        holder = min(location.holders, key=lambda holder: (failures[holder], random.random()))
        if (value := await _fetch_while_listed(worker, holder, key)) is not None:
            value.require_received(f"worker {worker.address}", "a checkpoint or a result")
            return value
        failures[holder] += 1
        if failures[holder] == _MOST_FAILURES:
            raise CommsError(f"worker {worker.address} cannot fetch {key!r} from {holder}")
        await asyncio.sleep(_RELOCATE_SECONDS)
    raise ReplicaLostError(f"all workers that had a copy of {key!r} are gone")


async def _locate(worker: Worker, key: str) -> Location | None:
    reply = await dask_internals.ask_scheduler(worker, LOCATE_HANDLER, key=key)
    location: Location | None = pickle.loads(reply)
    return location


async def _fetch_while_listed(worker: Worker, holder: str, key: str) -> Pickled | None:
    """Return None if the transfer fails. One from a frozen holder ends when Dask drops that."""
    transfer, seconds = asyncio.create_task(_fetch_from(worker, holder, key)), _RELOCATE_SECONDS
    try:
        while not (await asyncio.wait([transfer], timeout=seconds))[0]:
            location, seconds = await _locate(worker, key), min(2 * seconds, 5)
            if location is None or holder not in location.holders:
                return None
        with suppress(OSError, RemoteError):
            return transfer.result()
        return None
    finally:
        transfer.cancel()


async def _fetch_from(worker: Worker, holder: str, key: str) -> Pickled:
    comm = await dask_internals.connect_to_worker(worker, holder)
    try:
        await dask_internals.call_stream_handler(comm, REPLICA_HANDLER)
        connection = RpcConnection(comm, lambda message: None)
        serving = asyncio.create_task(connection.serve())
        try:
            return await connection.ask(GetReplica(key))
        finally:
            serving.cancel()
    finally:
        comm.abort()
