"""Carries a ``submit`` through its retries, on the client's event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextvars
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from distributed import Future

from ccl_session.session import dask_internals, messages
from ccl_session.session.client.connection import SchedulerSilentError
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.sync import FutureGenerator, run_async
from ccl_session.session.failure import Failure
from ccl_session.session.payload import GridShape
from ccl_session.session.worker.plugin import result_task


class Submission(NamedTuple):
    futures: list[Future[Any]]
    #: The grid of the attempt that succeeded, or None if none did.
    grid: concurrent.futures.Future[GridShape | None]


def submit_kept(
    proxy: SessionProxy,
    name: str,
    timeout: float | None,
    job: Callable[[messages.ExpectResults], FutureGenerator[GridShape]],
) -> Submission:
    """Return futures at once, and run ``job`` after this thread's earlier submissions."""
    connection, results_id = proxy.connection, uuid.uuid4().hex
    size, header = len(proxy.require_info().workers), proxy.new_header(timeout)
    keys = [messages.rank_key(name, results_id, rank) for rank in range(size)]
    expectation = messages.ExpectResults(header._replace(request_id=results_id), keys)
    grid: concurrent.futures.Future[GridShape | None] = concurrent.futures.Future()
    grid.set_running_or_notify_cancel()  # So that a waiter's Ctrl-C cannot cancel it.

    async def run_job(earlier: concurrent.futures.Future[Any] | None) -> GridShape:
        if earlier is not None:
            await asyncio.wrap_future(earlier)
        proxy.act_for(header.submitter)
        return await run_async(job(expectation))

    def finish(following: concurrent.futures.Future[GridShape | None]) -> None:
        def settle(_: object = None) -> None:
            grid.set_result(None if following.exception() else following.result())

        # A job that was cancelled in the queue must not let the next overtake an earlier one.
        earlier.add_done_callback(settle) if earlier else settle()

    connection.tell(expectation)
    try:
        futures = dask_internals.start_held_tasks(proxy.client, result_task, results_id, keys)
        copies = list(map(dask_internals.copy_future, futures))
    except BaseException:
        connection.tell(messages.ForgetResults(results_id))
        raise
    earlier = proxy.last_submission()
    # The job must not see the caller's context, with its Dask annotations or an enclosing Retry.
    following = contextvars.Context().run(
        connection.spawn, lambda: _follow(proxy, results_id, copies, run_job(earlier))
    )
    following.add_done_callback(finish)
    proxy.add_submission(grid)
    proxy.grids_of_futures[futures[0]] = grid
    return Submission(futures, grid)


async def _follow(
    proxy: SessionProxy, results_id: str, futures: list[Future[Any]], job: Any
) -> GridShape | None:
    """Run the job until it ends or a future is cancelled, and give its error to the futures."""
    connection = proxy.connection
    running: asyncio.Task[GridShape] = asyncio.create_task(job)
    first_done = connection.start_task(dask_internals.first_done(futures))
    first_done.add_done_callback(lambda _: connection.tell(messages.ForgetResults(results_id)))
    await asyncio.wait([running, first_done], return_when=asyncio.FIRST_COMPLETED)
    if first_done.done() and first_done.result().cancelled():
        running.cancel()
        await proxy.client.cancel(futures, force=True)
        return None
    try:
        return await running
    except concurrent.futures.CancelledError:
        failure = Failure.cancellation()
    except Exception as error:
        failure = Failure.of(error)
        if isinstance(error, SchedulerSilentError):
            dask_internals.fail_futures(futures, failure)
    connection.tell(messages.FailResults(results_id, failure))
    return None
