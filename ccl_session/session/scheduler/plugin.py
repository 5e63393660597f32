"""The scheduler plugin: Dask's events, and the links to clients and workers."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm
from tornado.ioloop import PeriodicCallback

from ccl_session.errors import BackendUnavailableError, WorkerLostError
from ccl_session.session import dask_internals
from ccl_session.session.failure import Failure
from ccl_session.session.link import Link
from ccl_session.session.messages import LINK_HANDLER, PLUGIN_NAME
from ccl_session.session.scheduler.desks import ClientDesk, WorkerDesk
from ccl_session.session.scheduler.state import State
from ccl_session.session.worker.plugin import install
from ccl_session.version import __version__

_TICK_MILLISECONDS = 100


class SessionSchedulerPlugin(SchedulerPlugin):
    name = PLUGIN_NAME
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self.state = State(scheduler, self._open_link)
        self._clients: dict[Link, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._ticker = PeriodicCallback(self._tick, _TICK_MILLISECONDS)
        self._ticker.start()
        dask_internals.add_handler(scheduler, LINK_HANDLER, self._serve_client)

    async def close(self) -> None:
        self._ticker.stop()
        self.restart(self.state.scheduler)
        for link in [*self._clients, *self.state.links.values()]:
            link.close()

    def restart(self, scheduler: Scheduler) -> None:
        for session in list(self.state.sessions.values()):
            self.state.close(session)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self.state.lose(worker)
        self._fail_stranded_tasks()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        for link, owner in list(self._clients.items()):
            if owner == client:
                link.close()

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[Any]) -> list[Any]:
        members = {worker for session in self.state.sessions.values() for worker in session.workers}
        return [
            w for w in workers if w.address not in members and w.address not in self.state.links
        ]

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish not in ("waiting", "no-worker"):
            return
        job_id = dask_internals.job_of(self.state.scheduler, key)
        if job_id is None:
            return
        # Dask is in the middle of its transitions, so ours come afterwards.
        job, later = self.state.submitted.get(job_id), asyncio.get_running_loop().call_soon
        if job is not None and job.failure is not None:
            later(job.fail_tasks, [key])
        elif finish == "no-worker":
            later(self._fail_stranded_tasks)

    def _fail_stranded_tasks(self) -> None:
        scheduler = self.state.scheduler
        for key, worker in dask_internals.stranded_tasks(scheduler):
            rank = int(key.rpartition("-")[2])
            message = (
                f"rank {rank} ({worker}) died or left the cluster, and its result with it. "
                "One rank is never run again alone: call recover(), and run the job again"
            )
            failure = Failure.of(WorkerLostError(message, [rank], [worker]))
            dask_internals.fail_tasks(scheduler, [key], failure)

    def _tick(self) -> None:
        state, now = self.state, monotonic()
        stuck = state.stuck_workers()
        for operation in list(state.operations.values()):
            if not operation.outcome.done():
                dask_internals.keep_awake(state.scheduler)
                operation.tick(now, stuck)
        state.close_idle_links()

    async def _serve_client(self, comm: Comm, client: str) -> None:
        await comm.write("linked")
        desk = ClientDesk(self.state)
        link = desk.link = Link(comm, desk)
        self._clients[link] = client
        try:
            await link.serve()
        finally:
            del self._clients[link]
            for session in list(self.state.sessions.values()):
                session.watchers.discard(link)
                if session.owner is link:
                    self.state.close(session)
            for operation in [*self.state.operations.values(), *self.state.submitted.values()]:
                if operation.client is link:
                    desk.on_cancel(operation.id)
                    desk.on_end(operation.id, Failure.cancellation())

    async def _open_link(self, worker: str) -> None:
        comm, answer = await dask_internals.run_and_connect(self.state.scheduler, worker, install)
        try:
            if answer.get("result") != __version__:
                found = answer.get("exception_text") or f"it has version {answer.get('result')}"
                raise BackendUnavailableError(
                    f"worker {worker} cannot run ccl_session ({found}); install ccl-session "
                    f"{__version__} there"
                )
            await dask_internals.upgrade(comm, LINK_HANDLER)
        except BaseException:
            comm.abort()
            raise
        link = self.state.links[worker] = Link(comm, WorkerDesk(self.state, worker))
        task = asyncio.create_task(self._serve_worker(worker, link))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve_worker(self, worker: str, link: Link) -> None:
        await link.serve()
        if self.state.links.get(worker) is link:
            self.state.lose(worker)
