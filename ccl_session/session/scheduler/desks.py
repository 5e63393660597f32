"""The requests that the scheduler takes from clients and from workers."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from ccl_session.collectives.diagnosis import name_ranks
from ccl_session.errors import CommsError, CommsTimeoutError
from ccl_session.session import dask_internals
from ccl_session.session.failure import Failure, Fault
from ccl_session.session.link import Link
from ccl_session.session.messages import Header, JobSpec, View
from ccl_session.session.scheduler.job import Job
from ccl_session.session.scheduler.lifecycle import Destruction, Formation, Release, Repair
from ccl_session.session.scheduler.state import Session, State
from ccl_session.session.settings import Settings
from ccl_session.version import __version__


class ClientDesk:
    link: Link

    def __init__(self, state: State) -> None:
        self._state = state

    def on_ping(self) -> str:
        return __version__

    def on_init(
        self, header: Header, settings: Settings, workers: Sequence[object] | None, generation: int
    ) -> asyncio.Future[Any]:
        if header.session in self._state.sessions:
            raise CommsError("this session is being initialized already")
        session = Session(header.session, settings, self.link, watchers={self.link})
        self._state.sessions[session.id] = session
        return Formation(self._state, session, self.link, header, workers, generation).outcome

    def on_recover(self, header: Header, workers: Sequence[object] | None) -> asyncio.Future[Any]:
        session = self._state.session(header.session)
        return Formation(self._state, session, self.link, header, workers, 0).outcome

    def on_watch(self, session_id: str) -> View | None:
        session = self._state.session(session_id)
        session.watchers.add(self.link)
        return session.view

    def on_job(self, header: Header, spec: JobSpec) -> asyncio.Future[Any]:
        dask_internals.keep_awake(self._state.scheduler)
        # A job for a session that is gone still has tasks, which must learn why they fail.
        session = self._state.sessions.get(header.session)
        session = session or Session(header.session, Settings.resolve(), self.link)
        job = Job(self._state, session, self.link, header, spec)
        if job.keys:
            self._state.submitted[job.id] = job
        return job.outcome

    def on_cancel(self, operation_id: str) -> None:
        if (operation := self._state.operations.get(operation_id)) is not None:
            operation.fail(Failure.cancellation())

    def on_end(self, job_id: str, failure: Failure | None) -> None:
        """The client has seen a task of the job end."""
        job = self._state.submitted.pop(job_id, None)
        if job is not None and failure is not None:
            job.fail(failure)
            job.fail_tasks()

    def on_release(self, header: Header, pickled_key: bytes) -> None:
        if (session := self._state.sessions.get(header.session)) is not None:
            Release(self._state, session, self.link, header, pickled_key)

    def on_destroy(self, header: Header, at_once: bool = False) -> asyncio.Future[Any] | None:
        session = self._state.sessions.get(header.session)
        if session is None:
            return None
        if at_once:
            self._state.close(session)
            return None
        return Destruction(self._state, session, self.link, header).outcome

    async def on_poll(self, header: Header, op: str, must_be_whole: bool) -> list[Any]:
        """Each rank's answer to a question that needs no turn, or None for a missing rank."""
        session = self._state.session(header.session)
        if must_be_whole:
            session.usable_view()
        workers = session.workers
        answers = await self._state.poll(workers, header.timeout, op, session.id)
        silent = [rank for rank, worker in enumerate(workers) if worker not in answers]
        if silent and must_be_whole:
            session.usable_view()
            message = f"{name_ranks(silent)} did not answer within {header.timeout:g} s"
            raise CommsTimeoutError(message, silent, [workers[rank] for rank in silent])
        return [answers.get(worker) for worker in workers]


class WorkerDesk:
    def __init__(self, state: State, worker: str) -> None:
        self._state = state
        self._worker = worker

    def on_ping(self) -> None:
        pass

    def on_ready(self, job_id: str) -> Any:
        job = self._state.submitted.get(job_id)
        if job is None:
            return self._offer_when_known(job_id)
        if job.outcome.done() and job.failure is None:
            raise _never_again()
        return job.offer(self._worker)

    def on_fault(self, step: str, fault: Fault, failure: Failure, calls_begun: int | None) -> None:
        if (operation := self._state.operations.get(step)) is not None:
            operation.report_fault(fault, failure, calls_begun)

    def on_stalled(self, step: str) -> None:
        if isinstance(job := self._state.operations.get(step), Job):
            job.note_stall()

    def on_interrupted(self, step: str) -> None:
        if isinstance(job := self._state.operations.get(step), Job):
            job.note_interruption()

    def on_progress(self, step: str, done: float, total: float | None) -> None:
        if (operation := self._state.operations.get(step)) is not None:
            operation.show_progress(None, done, total)

    def on_damaged(self, session_id: str) -> None:
        """A call outside any job was cut short."""
        session = self._state.sessions.get(session_id)
        if session is not None and session.view is not None and session.breakage is None:
            session.needs_rebuild = True
            Repair(self._state, session)

    async def _offer_when_known(self, job_id: str) -> Any:
        """A job and its tasks come by different connections, and the job may be the larger."""
        while job_id not in self._state.submitted:
            if not dask_internals.expects_job(self._state.scheduler, self._worker, job_id):
                raise _never_again()
            await asyncio.sleep(0.005)
        return await asyncio.shield(self.on_ready(job_id))


def _never_again() -> CommsError:
    return CommsError(
        "this result is gone, and one rank of a job is never run again alone; run the job again"
    )
