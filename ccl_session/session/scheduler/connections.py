"""The scheduler's connections to the workers that are in a session, or about to be."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from distributed import Scheduler

from ccl_session.errors import BackendUnavailableError
from ccl_session.session import dask_internals
from ccl_session.session.dask_internals import WorkerMemory
from ccl_session.session.handshake import request_connection
from ccl_session.session.messages import FromWorker
from ccl_session.session.rpc import Reply, Rpc, RpcConnection
from ccl_session.session.worker.plugin import install
from ccl_session.version import __version__


class WorkerConnections:
    """Owns at most one connection to each worker, shared by all sessions. Used on the loop.

    ``handle(worker, message)`` receives the workers' messages, and ``on_lost(worker)`` is called
    when a connection ends although it was not closed from here.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        handle: Callable[[str, FromWorker], object],
        on_lost: Callable[[str], None],
    ) -> None:
        self.by_worker: dict[str, RpcConnection] = {}
        #: For each connected worker, a function that reads its memory.
        self.memory_of: dict[str, Callable[[], WorkerMemory | None]] = {}
        self._scheduler = scheduler
        self._handle = handle
        self._on_lost = on_lost
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._serving: set[asyncio.Task[None]] = set()

    async def connect(self, worker: str) -> RpcConnection:
        """Return the connection to a worker. The first call installs our plugin there."""
        if worker not in self.by_worker:
            if worker not in self._opening:
                task = self._opening[worker] = asyncio.create_task(self._open(worker))
                task.add_done_callback(lambda _: self._on_opened(worker))
            await asyncio.shield(self._opening[worker])
        return self.by_worker[worker]

    def tell(self, workers: Iterable[str], message: Rpc[Any]) -> None:
        """Send a message to those of the workers that are connected."""
        for worker in workers:
            if worker in self.by_worker:
                self.by_worker[worker].tell(message)

    def ask(self, workers: Iterable[str], message: Rpc[Reply]) -> dict[str, asyncio.Future[Reply]]:
        """Do the same, and return futures of their replies."""
        return {w: self.by_worker[w].ask(message) for w in workers if w in self.by_worker}

    async def poll(
        self, workers: Iterable[str], message: Rpc[Reply], seconds: float
    ) -> dict[str, Reply]:
        """Ask the workers, and return the replies that come in time."""
        futures = self.ask(workers, message)
        if futures:
            await asyncio.wait(futures.values(), timeout=seconds)
        return {w: f.result() for w, f in futures.items() if f.done() and not f.exception()}

    def close(self, workers: Iterable[str]) -> None:
        for worker in list(workers):
            if (connection := self.by_worker.pop(worker, None)) is not None:
                connection.close()
                del self.memory_of[worker]

    async def _open(self, worker: str) -> None:
        comm, response = await dask_internals.run_and_connect(self._scheduler, worker, install)
        if response["status"] != "OK":
            comm.abort()
            raise BackendUnavailableError(
                f"worker {worker} cannot run ccl_session ({response.get('exception_text')}); "
                f"install ccl-session {__version__} there"
            )
        await request_connection(comm, f"worker {worker}")
        connection = self.by_worker[worker] = RpcConnection(comm, partial(self._handle, worker))
        self.memory_of[worker] = dask_internals.watch_memory(self._scheduler, worker)
        task = asyncio.create_task(self._serve(worker, connection))
        self._serving.add(task)
        task.add_done_callback(self._serving.discard)

    async def _serve(self, worker: str, connection: RpcConnection) -> None:
        await connection.serve()
        if self.by_worker.get(worker) is connection:
            self._on_lost(worker)

    def _on_opened(self, worker: str) -> None:
        task = self._opening.pop(worker)
        if not task.cancelled():
            task.exception()  # Or asyncio would log it, if whoever asked has given up.
