"""Sends jobs to the scheduler, for ``run`` and ``submit``."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dask.utils import funcname
from distributed import Future

from ccl_session.session import dask_internals, messages
from ccl_session.session.client.connection import SchedulerConnection
from ccl_session.session.client.progress_bars import is_interactive
from ccl_session.session.client.reference import SessionReference
from ccl_session.session.client.sync import FutureGenerator, hide_client_frames
from ccl_session.session.failure import Failure
from ccl_session.session.messages import JobSpec, SubmitJob, rank_key
from ccl_session.session.payload import Payload, pack
from ccl_session.session.worker.plugin import rank_task

_T = TypeVar("_T")


class _PackedJob(NamedTuple):
    request: SubmitJob
    payload: Payload
    workers: tuple[str, ...]


@dataclass(frozen=True)
class JobLauncher:
    """Runs jobs on a session with certain options.

    Get one from `Comms.options`. It may be kept, and used for any number of jobs and from any
    thread.
    """

    _session: SessionReference
    _timeout: float | None = None
    _job_timeout: float | None = None
    _name: str | None = None
    _is_counted: bool = True

    @hide_client_frames
    def run(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[_T]:
        """Run a job with these options, and wait for its results. See `Comms.run`.

        Parameters
        ----------
        fn : callable
            Called on each rank as ``fn(handle, *args, **kwargs)``.
        *args, **kwargs
            Passed to `fn`.

        Returns
        -------
        list
            What `fn` returned on each rank, in rank order.
        """
        results: list[_T] = self._session.proxy.sync(self._run(fn, *args, **kwargs))
        return results

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[Future[_T]]:
        """Start a job with these options, without waiting for it. See `Comms.submit`.

        Parameters
        ----------
        fn : callable
            Called on each rank as ``fn(handle, *args, **kwargs)``.
        *args, **kwargs
            Passed to `fn`.

        Returns
        -------
        list of distributed.Future
            One for each rank's result, in rank order.
        """
        job = self._pack(fn, args, kwargs, returns_results=False)
        header = job.request.header
        dask_internals.secede_if_in_task()  # The calling task may well wait for the futures next.
        connection = self._session.proxy.connection
        try:
            if header.show_progress:
                connection.bars.expect(header.request_id, job.request.spec.name)
            connection.tell(job.request)
            return self._start_tasks(job)
        except BaseException:
            # Otherwise, after a Ctrl-C, this thread's next job would wait behind one without tasks.
            _report_end(connection, header.request_id, Failure.cancellation())
            raise

    def _run(
        self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any
    ) -> FutureGenerator[list[_T]]:
        job = self._pack(fn, args, kwargs, returns_results=True)
        request = job.request
        start_tasks = partial(self._start_tasks, job) if request.spec.task_keys else None
        pickled = yield from self._session.proxy.request(
            request.header, request, request.spec.name, after_sending=start_tasks
        )
        return list(map(pickle.loads, pickled))

    def _pack(
        self, fn: Callable[..., Any], args: object, kwargs: object, returns_results: bool
    ) -> _PackedJob:
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {fn!r}")
        proxy = self._session.proxy
        info = proxy.require_open()
        payload = pack(proxy.session_id, len(info.workers), (fn, args, kwargs))
        header = proxy.new_header(self._timeout, is_interactive())
        name = self._name or funcname(fn)
        task_keys = None
        if not returns_results or any(payload.inputs):
            task_keys = [rank_key(name, header.request_id, r) for r in range(len(info.workers))]
        spec = JobSpec(
            name,
            info.generation,
            self._job_timeout,
            payload.shared,
            payload.by_rank,
            task_keys,
            returns_results,
            self._is_counted,
            self._session.parent_job,
        )
        return _PackedJob(SubmitJob(header, spec), payload, info.workers)

    def _start_tasks(self, job: _PackedJob) -> list[Future[Any]]:
        proxy, job_id = self._session.proxy, job.request.header.request_id
        keys, inputs = job.request.spec.task_keys, job.payload.inputs
        assert keys is not None
        try:
            futures = dask_internals.start_tasks(
                proxy.client, rank_task, job_id, keys, job.workers, inputs
            )
            copies = list(map(dask_internals.copy_future, futures))
            needed = self._session, inputs, job.payload.distributed
            proxy.connection.spawn(lambda: _follow_tasks(proxy.connection, job_id, copies, needed))
        except BaseException:
            _report_end(proxy.connection, job_id, Failure.cancellation())
            raise
        return futures


async def _follow_tasks(
    connection: SchedulerConnection, job_id: str, futures: list[Future[Any]], keep_alive: object
) -> None:
    """Keep a job's tasks, arguments and session alive until it ends, whatever the user drops.

    Results appear only when the whole job has succeeded, so the first task to end tells how it did.
    """
    first = await dask_internals.first_done(futures)
    failure = None
    if first.status == "error":
        failure = Failure.of(await first.exception())
    elif first.cancelled():
        failure = Failure.cancellation()
        # Through Dask, since a message on our own connection could overtake the tasks.
        await first.client.cancel(futures, force=True)
    _report_end(connection, job_id, failure)


def _report_end(connection: SchedulerConnection, job_id: str, failure: Failure | None) -> None:
    connection.tell(messages.JobTasksEnded(job_id, failure))
    connection.bars.close(job_id)
