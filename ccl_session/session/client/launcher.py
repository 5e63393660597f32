"""Sends jobs to the scheduler, for ``run`` and ``submit``."""

from __future__ import annotations

import concurrent.futures
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dask.utils import funcname
from distributed import Future

from ccl_session.session import dask_internals, messages
from ccl_session.session.client.connection import SchedulerConnection, SchedulerSilentError
from ccl_session.session.client.progress_bars import is_interactive
from ccl_session.session.client.reference import SessionReference
from ccl_session.session.client.retries import CannotRetryError, Retry
from ccl_session.session.client.submissions import Submission, submit_kept
from ccl_session.session.client.sync import FutureGenerator, hide_client_frames
from ccl_session.session.failure import Failure
from ccl_session.session.messages import (
    ExpectResults,
    JobSpec,
    RetrySpec,
    SessionInfo,
    SubmitJob,
    rank_key,
)
from ccl_session.session.payload import GridShape, Payload, pack
from ccl_session.session.pickled import Pickled
from ccl_session.session.worker.plugin import rank_task

_T = TypeVar("_T")


class _PackedJob(NamedTuple):
    request: SubmitJob
    payload: Payload
    info: SessionInfo
    #: The futures that each rank waits for, by key.
    inputs: list[dict[Any, Future[Any]]]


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
    _retries: int | None = None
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
        if self._keeps_results():
            return self._submit_kept(fn, *args, **kwargs).futures
        return self._submit_once(fn, *args, **kwargs)

    def _own_retries(self) -> int:
        return self._session.proxy.settings.retries if self._retries is None else self._retries

    def _may_be_retried(self) -> bool:
        return bool(self._own_retries() or Retry.enclosing(self._session.proxy))

    def _keeps_results(self) -> bool:
        """Return whether a ``submit`` may be retried, or must wait behind one that may."""
        return self._may_be_retried() or self._session.proxy.last_submission() is not None

    def _run(
        self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any
    ) -> FutureGenerator[list[_T]]:
        name, payload = self._pack(fn, args, kwargs)
        attempts = self._attempts(name, payload, is_interactive())
        yield from self._session.proxy.wait_for_submissions()
        pickled, _ = yield from attempts(None)
        return [value.load() for value in pickled]

    def _submit_kept(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Submission:
        """Submit a job that may be retried, and whose results outlive a worker."""
        name, payload = self._pack(fn, args, kwargs)
        attempts = self._attempts(name, payload, is_interactive())
        dask_internals.secede_if_in_task()  # The calling task may well wait for the futures next.

        def job(expectation: ExpectResults) -> FutureGenerator[GridShape]:
            _, grid = yield from attempts(expectation)
            return grid

        return submit_kept(self._session.proxy, name, self._timeout, job)

    def _submit_once(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[Future[_T]]:
        """Submit a job whose own Dask tasks take its results. It is never retried."""
        name, payload = self._pack(fn, args, kwargs, once=True)
        job = self._new_request(name, payload, is_interactive(), results_in_tasks=True)
        header = job.request.header
        dask_internals.secede_if_in_task()
        connection = self._session.proxy.connection
        try:
            if header.show_progress:
                connection.bars.expect(header.request_id, name)
            return self._start_tasks(job, connection.ask(job.request, header.timeout))
        except BaseException:
            # Otherwise, after a Ctrl-C, this thread's next job would wait behind one without tasks.
            _report_end(connection, header.request_id, Failure.cancellation())
            raise

    def _pack(
        self, fn: Callable[..., Any], args: object, kwargs: object, once: bool = False
    ) -> tuple[str, Payload]:
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {fn!r}")
        proxy = self._session.proxy
        size, may_be_retried = (
            len(proxy.require_open().workers),
            not once and self._may_be_retried(),
        )
        payload = pack(proxy.session_id, size, (fn, args, kwargs), may_be_retried)
        return self._name or funcname(fn), payload

    def _attempts(
        self, name: str, payload: Payload, show_progress: bool
    ) -> Callable[[ExpectResults | None], FutureGenerator[tuple[list[Pickled], GridShape]]]:
        """Return a function that runs the job, with its retries, in any thread or coroutine."""
        proxy, retries = self._session.proxy, self._own_retries()

        def attempt(
            retry: RetrySpec | None, expectation: ExpectResults | None
        ) -> FutureGenerator[tuple[list[Pickled], GridShape]]:
            job = self._new_request(name, payload, show_progress, retry, expectation)
            request = job.request
            start_tasks = partial(self._start_tasks, job) if request.spec.task_keys else None
            pickled = yield from proxy.request(request.header, request, name, start_tasks)
            return pickled, job.info.shape

        if (enclosing := Retry.enclosing(proxy)) is not None:
            return partial(attempt, enclosing.spec_for(name))
        if not retries:
            return partial(attempt, None)
        retry = Retry(proxy, retries, f"job {name!r}")
        return lambda expectation: retry.run(lambda: attempt(retry.spec_for(name), expectation))

    def _new_request(
        self,
        name: str,
        payload: Payload,
        show_progress: bool,
        retry: RetrySpec | None = None,
        expectation: ExpectResults | None = None,
        results_in_tasks: bool = False,
    ) -> _PackedJob:
        proxy = self._session.proxy
        info, header = proxy.require_open(), proxy.new_header(self._timeout, show_progress)
        size = len(info.workers)
        if payload.by_rank is not None and size != payload.size:
            raise CannotRetryError(f"PerRank has {payload.size} values for {size} ranks")
        if expectation is not None and size > len(expectation.keys):
            count = len(expectation.keys)
            raise CannotRetryError(
                f"submit gave {count} futures, but the session now has {size} ranks"
            )
        inputs, task_keys = payload.inputs(size), None
        for first, second in itertools.permutations(payload.distributed.values(), 2):
            if conflict := first._conflict_with(second):
                raise CannotRetryError(conflict)
        if results_in_tasks or any(inputs):
            task_keys = [rank_key(name, header.request_id, rank) for rank in range(size)]
        spec = JobSpec(
            name,
            info.generation,
            self._job_timeout,
            payload.shared,
            payload.by_rank,
            task_keys,
            not results_in_tasks and expectation is None,
            self._is_counted,
            self._session.parent_job,
            retry,
            None if expectation is None else expectation.header.request_id,
        )
        return _PackedJob(SubmitJob(header, spec), payload, info, inputs)

    def _start_tasks(
        self, job: _PackedJob, reply: concurrent.futures.Future[Any] | None = None
    ) -> list[Future[Any]]:
        proxy, job_id = self._session.proxy, job.request.header.request_id
        keys, connection = job.request.spec.task_keys, proxy.connection
        assert keys is not None
        try:
            futures = dask_internals.start_tasks(
                proxy.client, rank_task, job_id, keys, job.info.workers, job.inputs
            )
            copies = list(map(dask_internals.copy_future, futures))
            needed = self._session, job.inputs, job.payload.distributed
            connection.spawn(lambda: _follow_tasks(connection, job_id, copies, needed, reply))
        except BaseException:
            _report_end(connection, job_id, Failure.cancellation())
            raise
        return futures


async def _follow_tasks(
    connection: SchedulerConnection,
    job_id: str,
    futures: list[Future[Any]],
    keep_alive: object,
    reply: concurrent.futures.Future[Any] | None,
) -> None:
    """Keep a job's tasks, arguments and session alive until it ends, whatever the user drops.

    Results appear only when the whole job has succeeded, so the first task to end tells how it did.
    """

    def fail_if_unanswered(reply: concurrent.futures.Future[Any]) -> None:
        if isinstance(error := reply.exception(), SchedulerSilentError):
            dask_internals.fail_futures(futures, Failure.of(error))

    if reply is not None:
        reply.add_done_callback(fail_if_unanswered)
    first = await dask_internals.first_done(futures)
    failure = None
    if first.status == "error":
        failure = Failure.of(await first.exception())
    elif first.cancelled():
        failure = Failure.cancellation()
        # Through Dask, since a message on our own connection could overtake the tasks.
        await first.client.cancel(futures, force=True)
    futures.clear()  # The reply's callback would keep them.
    _report_end(connection, job_id, failure)


def _report_end(connection: SchedulerConnection, job_id: str, failure: Failure | None) -> None:
    connection.tell(messages.JobTasksEnded(job_id, failure))
    connection.bars.close(job_id)
