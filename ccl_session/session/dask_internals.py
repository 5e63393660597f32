"""Every use of Dask's private interfaces. The session tests run on the oldest and newest Dask."""

from __future__ import annotations

import asyncio
import pickle
import struct
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import dask
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, Scheduler, Worker, secede
from distributed.comm import Comm, connect
from distributed.comm.tcp import TCP
from distributed.core import Status
from distributed.protocol import to_serialize
from distributed.threadpoolexecutor import thread_state as pool_state
from distributed.utils import thread_state
from distributed.worker import _worker_cvar
from distributed.worker_state_machine import SecedeEvent

from ccl_session.session.failure import Failure

#: Annotates a job's tasks with the job's ID.
_JOB = "ccl-session-job"
_SPENT = "ccl-session-spent"
_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 26


def _stimulus() -> str:
    return f"ccl-session-{uuid.uuid4().hex}"


class Pipe:
    """Messages of bytes over a Dask connection, in order, sent without waiting.

    On TCP and TLS they go straight onto the stream: Dask's framing would double a job's latency.
    """

    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._stream = comm.stream if isinstance(comm, TCP) else None
        self._last_write: asyncio.Future[None] | None = None
        comm.deserialize = True

    def write(self, data: bytes) -> None:
        if self._stream is None:
            self._last_write = asyncio.ensure_future(self._write_after(self._last_write, data))
            return
        with suppress(OSError):  # The reader finds the connection closed, too.
            if len(data) < 1 << 16:
                self._stream.write(_LENGTH.pack(len(data)) + data)
                return
            self._stream.write(_LENGTH.pack(len(data)))
            for start in range(0, len(data), _READ_BYTES):
                self._stream.write(memoryview(data)[start : start + _READ_BYTES])

    async def read(self) -> Any:
        if self._stream is None:
            return (await self._comm.read())[0]
        (length,) = _LENGTH.unpack(await self._stream.read_bytes(_LENGTH.size))
        if length < 1 << 16:
            return await self._stream.read_bytes(length)
        data = memoryview(bytearray(length))
        for start in range(0, length, _READ_BYTES):
            await self._stream.read_into(data[start : start + _READ_BYTES])  # type: ignore[arg-type]
        return data

    def close(self) -> None:
        self._comm.abort()

    async def _write_after(self, earlier: asyncio.Future[None] | None, data: bytes) -> None:
        if earlier is not None:
            await earlier
        with suppress(OSError):
            await self._comm.write([to_serialize(data)])


async def upgrade(comm: Comm, handler: str, **kwargs: object) -> None:
    """Hands a connection to the server's handler, which takes it out of Dask's protocol."""
    await comm.write({"op": handler, "reply": False, **kwargs})
    await comm.read()


def add_handler(server: Scheduler | Worker, name: str, handler: Callable[..., Any]) -> None:
    server.handlers[name] = handler


# On the client


async def connect_to_scheduler(client: Client) -> Comm:
    """Through the client's pool, which closes it with the client."""
    assert client.scheduler is not None
    return await client.rpc.connect(str(client.scheduler.address))


def call_on_loop(client: Client, callback: Callable[..., object], *args: object) -> None:
    client.loop.asyncio_loop.call_soon_threadsafe(callback, *args)  # type: ignore[union-attr]


def start_tasks(
    client: Client,
    function: Callable[..., Awaitable[Any]],
    job_id: str,
    keys: Sequence[str],
    workers: Sequence[str],
    inputs: Sequence[Iterable[Any]],
) -> list[Future[Any]]:
    """``function(job_id, input keys, *inputs)`` on each worker, as one graph."""
    graph = {
        key: Task(key, function, job_id, pickle.dumps(list(needs)), *map(TaskRef, needs))
        for key, needs in zip(keys, inputs, strict=True)
    }
    pins = dict(zip(keys, workers, strict=True))
    # Whatever the caller's own annotations say, a rank runs once, and in its place.
    with dask.annotate(
        workers=pins.get, allow_other_workers=False, retries=0, priority=10**6, **{_JOB: job_id}
    ):
        futures: list[Future[Any]] = client.get(graph, list(keys), sync=False)
    return futures


def hold(future: Future[Any]) -> Future[Any]:
    """A reference of our own, which the user's ``release`` does not drop."""
    return Future(future.key, future.client)


async def first_done(futures: Sequence[Future[Any]]) -> Future[Any]:
    waits = {asyncio.ensure_future(f._state.wait()): f for f in futures if f._state}
    try:
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
    return waits[done.pop()]


async def gather(client: Client, futures: Sequence[Future[Any]]) -> list[Any]:
    """Dask's own, if it is cancelled while it waits, logs a traceback for every future."""

    async def status_of(future: Future[Any]) -> str | None:
        assert future._state is not None
        await future._state.wait()
        return future.status

    waits = [asyncio.create_task(status_of(future)) for future in futures]
    try:
        for wait in asyncio.as_completed(waits):
            if await wait != "finished":
                break
    finally:
        for task in waits:
            task.cancel()
    results: list[Any] = await client.gather(futures)
    return results


def frame_of_tasks(
    graph: dict[Any, Any], keys: list[Any], meta: Any, divisions: Sequence[Any]
) -> Any:
    """Unlike ``from_delayed``, this converts no column."""
    from dask.dataframe import from_graph

    return from_graph(graph, meta, tuple(divisions), keys, "shards")


# On a worker


def give_up_slot() -> None:
    """Lets other tasks run while this one waits for a job. Does nothing outside a task."""
    executor = getattr(pool_state, "executor", None)
    in_pool = executor is not None and threading.current_thread() in executor._threads
    if in_pool and getattr(thread_state, "key", None) is not None:
        secede()


def give_up_async_slot(worker: Worker, job_id: str) -> None:
    """The same for a job's own task, which is a coroutine."""
    for task in list(worker.state.executing):
        if (task.annotations or {}).get(_JOB) == job_id:
            event = SecedeEvent(key=task.key, compute_duration=0.0, stimulus_id=_stimulus())
            worker.handle_stimulus(event)


async def until_freed(worker: Worker, job_id: str) -> None:
    """Waits a moment for the scheduler to free a job's task, whose error is then not logged."""
    tasks = [t for t in worker.state.long_running if (t.annotations or {}).get(_JOB) == job_id]
    for _ in range(100):
        if all(task.state == "cancelled" for task in tasks):
            return
        await asyncio.sleep(0.01)


def settle_failed_fetches(worker: Worker, key: str) -> dict[Any, BaseException]:
    """The errors of a task's inputs that did not pickle or unpickle.

    Dask tells nobody, so the task waits for ever. It also keeps the connection, whose other end
    still expects a receipt, and would fail the next fetch over it.
    """
    errors = {}
    task = worker.state.tasks.get(key)
    for needed in task.waiting_for_data if task else ():
        if needed.state == "error" and needed.exception is not None:
            errors[needed.key] = pickle.loads(needed.exception.data)
            for holder in needed.who_has:
                for idle in list(worker.rpc.available.get(holder, ())):
                    idle.abort()
    return errors


def adopt_thread(worker: Worker) -> None:
    """Makes ``get_worker()`` work in this thread."""
    _worker_cvar.set(worker)


def is_dask_thread(worker: Worker) -> bool:
    """Whether this thread is the worker's event loop, or runs a task."""
    return threading.get_ident() == worker.thread_id or hasattr(thread_state, "key")


def thread_count(worker: Worker) -> int:
    return worker.state.nthreads


# On the scheduler


async def run_and_connect(
    scheduler: Scheduler, worker: str, function: Callable[..., Any]
) -> tuple[Comm, dict[str, Any]]:
    """Runs a function on the worker, and returns the open connection with the response."""
    comm = await connect(worker, **scheduler.connection_args)
    try:
        await comm.write({"op": "run", "function": pickle.dumps(function)})
        return comm, await comm.read()
    except BaseException:
        comm.abort()
        raise


def present_workers(scheduler: Scheduler) -> dict[str, Any]:
    """Names by address, without the workers that are leaving."""
    staying = (Status.init, Status.running, Status.paused)
    return {ws.address: ws.name for ws in scheduler.workers.values() if ws.status in staying}


def keep_awake(scheduler: Scheduler) -> None:
    """Jobs without tasks are work too, for the scheduler's idle timeout."""
    scheduler.idle_since = None


def job_of(scheduler: Scheduler, key: Any) -> str | None:
    task = scheduler.tasks.get(key)
    return task.annotations.get(_JOB) if task is not None and task.annotations else None


def waits_for_inputs(scheduler: Scheduler, key: str) -> bool:
    task = scheduler.tasks.get(key)
    return task is not None and task.state == "waiting"


def mark_spent(scheduler: Scheduler, keys: Iterable[str]) -> None:
    for key in keys:
        if (task := scheduler.tasks.get(key)) is not None and task.annotations:
            task.annotations[_SPENT] = True


def expects_job(scheduler: Scheduler, worker: str, job_id: str) -> bool:
    """Whether the worker runs a task of this job, for the first time."""
    state = scheduler.workers.get(worker)
    notes = (task.annotations or {} for task in state.processing) if state else ()
    return any(note.get(_JOB) == job_id and _SPENT not in note for note in notes)


def stranded_tasks(scheduler: Scheduler) -> Iterator[tuple[Any, str]]:
    """Key and worker of the jobs' tasks that would wait for ever, as their worker is gone."""
    for task in list(scheduler.unrunnable):
        if task.annotations and _JOB in task.annotations:
            worker = task.annotations["workers"]
            if worker not in scheduler.workers:
                yield task.key, worker


def fail_tasks(scheduler: Scheduler, keys: Iterable[Any], failure: Failure) -> None:
    """Ends the tasks wherever they are, even on a worker that is busy, frozen or gone."""
    error: dict[str, Any] = {
        "exception": failure.exception,
        "traceback": failure.traceback,
        "exception_text": failure.text,
        "traceback_text": "",
    }
    for key in keys:
        task = scheduler.tasks.get(key)
        if task is None or task.state not in ("waiting", "queued", "no-worker", "processing"):
            continue
        stimulus = _stimulus()
        if failure.is_cancellation:
            if task.who_wants:
                client = next(iter(task.who_wants)).client_key
                scheduler.stimulus_cancel([key], client, True, "job-cancelled", failure.text)
            continue
        if task.state == "waiting":
            # Dask errs a waiting task only for another one's fault, so it takes its own blame.
            for name, value in error.items():
                setattr(task, name, value)
            task.exception_blame = task
            further: Any = {key: "erred"}
        else:
            where = {"worker": task.processing_on.address} if task.processing_on else {}
            further = scheduler.transition(key, "erred", stimulus, cause=key, **where, **error)
            for worker in where.values():
                message = {"op": "free-keys", "keys": [key], "stimulus_id": stimulus}
                scheduler.worker_send(worker, message)
        scheduler.transitions(further, stimulus)
        scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus)
