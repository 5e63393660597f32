"""A message about an attempt that is over must not touch the next one."""

import asyncio

import pytest
from distributed import get_worker

from ccl_session.session import messages
from ccl_session.session.failure import Failure, FailureKind
from ccl_session.session.worker.member import running_member


def attempt_number(handle):
    return running_member.get().attempt.number


def report_failure(number, dask_worker):
    update = messages.AttemptFailed(number, FailureKind.RAISED, Failure.of(KeyError("late")), 0)
    connection = dask_worker.plugins[messages.PLUGIN_NAME].agent.connection
    connection.tell(update)
    return connection.ask(messages.Ping())  # Its reply shows that the update has been handled.


async def _await(function, *args):
    return await function(*args)


def fail_attempt(handle, number):
    worker, number = get_worker(), number or attempt_number(handle)
    sending = _await(report_failure, number, worker)
    asyncio.run_coroutine_threadsafe(sending, worker.loop.asyncio_loop).result()
    return handle.world.allreduce(1)


def test_the_scheduler_drops_a_late_failure(start):
    comms = start()
    (old,) = set(comms.run(attempt_number))
    assert comms.run(fail_attempt, old) == [4] * 4
    with pytest.raises(KeyError, match="late"):
        comms.run(fail_attempt, None)


def test_a_worker_drops_a_late_abort(start, flag):
    comms, running, go = start(), flag("running"), flag("go")

    def job(handle):
        handle.world.barrier()
        running.set()
        go.wait()
        return handle.world.allreduce(1)

    async def abort(session_id, number, dask_scheduler):
        connections = dask_scheduler.plugins[messages.PLUGIN_NAME].coordinator.connections
        workers = list(connections.by_worker)
        connections.tell(workers, messages.AbortAttempt(session_id, number, None))
        await connections.poll(workers, messages.Ping(), 10)

    (old,) = set(comms.run(attempt_number))
    futures = comms.submit(job)
    running.wait()
    comms.client.run_on_scheduler(abort, comms.session_id, old)
    go.set()
    assert comms.client.gather(futures) == [4] * 4
