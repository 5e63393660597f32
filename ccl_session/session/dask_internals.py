"""Every use of Dask's private interfaces, and the check that they are still there.

Private names are looked up when they are used, not on import, so that a Dask without one of them
gives a clear error at ``init``. Whoever uses another one adds it to the tables below.
"""

from __future__ import annotations

import asyncio
import inspect
import pickle
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

import dask
import distributed
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, Scheduler, Worker, secede
from distributed.comm import Comm, connect, tcp

from ccl_session.session.failure import Failure

#: The oldest and the newest version of dask and distributed that the tests have passed on.
SUPPORTED_VERSIONS = "2026.7.1", "2026.11.0"

_NEEDED_IN_PACKAGE = (
    "comm.tcp.TCP",
    "core.Status.paused",
    "threadpoolexecutor.thread_state",
    "utils.thread_state",
    "worker._worker_cvar",
    "worker_state_machine.SecedeEvent",
    "client.FutureState.set_error",
    "client.FutureState.wait",
    *(
        f"scheduler.TaskState.{name}"
        for name in (
            "annotations",
            "exception_blame",
            "exception_text",
            "host_restrictions",
            "loose_restrictions",
            "nbytes",
            "processing_on",
            "waiters",
            "who_has",
            "who_wants",
            "worker_restrictions",
        )
    ),
    *(f"worker_state_machine.TaskState.{name}" for name in ("waiting_for_data", "who_has")),
)
_NEEDED_ON_INSTANCE = {
    Client: ("loop.asyncio_loop", "rpc.connect", "scheduler"),
    Scheduler: (
        "connection_args",
        "handlers",
        "idle_since",
        "running",
        "stimulus_cancel",
        "stimulus_queue_slots_maybe_opened",
        "tasks",
        "transition",
        "transitions",
        "unrunnable",
        "worker_send",
    ),
    Worker: (
        "active_threads",
        "active_threads_lock",
        "connection_args",
        "handle_stimulus",
        "handlers",
        "memory_manager.memory_limit",
        "rpc.available",
        "scheduler",
        "state.executing",
        "state.long_running",
        "state.nthreads",
        "state.tasks",
        "thread_id",
    ),
}
#: The parameters that we pass by name.
_NEEDED_PARAMETERS = {
    "Scheduler.stimulus_cancel": ("keys", "client", "force", "reason", "msg"),
    "Scheduler.stimulus_queue_slots_maybe_opened": ("stimulus_id",),
    "worker_state_machine.SecedeEvent": ("key", "compute_duration", "stimulus_id"),
}

#: The annotation that holds the job's ID, on each of its tasks.
_JOB = "ccl-session-job"
#: The annotation on the tasks of a job that has ended, which must never run again.
_ENDED = "ccl-session-ended"
#: The annotation on such a task if it succeeded with the result None, which it may give again.
_EMPTY = "ccl-session-empty"
#: The annotation of a task that loads a kept result, and the "worker" that it waits for until then.
_HELD = "ccl-session-results"


def describe_missing_interfaces(process: Client | Scheduler | Worker) -> str | None:
    """Return the end of a sentence that says what this Dask lacks, or None if it lacks nothing."""
    missing = [f"distributed.{path}" for path in _NEEDED_IN_PACKAGE if not _has(distributed, path)]
    for kind, paths in _NEEDED_ON_INSTANCE.items():
        if isinstance(process, kind):
            missing += [f"{kind.__name__}.{path}" for path in paths if not _has(process, path)]
    for path, names in _NEEDED_PARAMETERS.items():
        if _has(distributed, path):
            parameters = inspect.signature(attrgetter(path)(distributed)).parameters
            missing += [f"{path}({name}=)" for name in names if name not in parameters]
    if not missing:
        return None
    oldest, newest = SUPPORTED_VERSIONS
    return (
        f"has distributed {distributed.__version__}, which lacks {', '.join(missing)}; "
        f"ccl-session supports dask and distributed {oldest} to {newest}, so install one of those"
    )


def _has(root: object, path: str) -> bool:
    try:
        attrgetter(path)(root)
    except AttributeError:
        return False
    except RuntimeError:
        pass  # The property exists, and refuses because its client is closed.
    return True


def _stimulus() -> str:
    return f"ccl-session-{uuid.uuid4().hex}"


def stream_of(comm: Comm) -> Any:
    """Take over a connection, and return its tornado stream, or None unless it is TCP or TLS."""
    comm.deserialize = True
    return comm.stream if isinstance(comm, tcp.TCP) else None


async def call_stream_handler(comm: Comm, handler: str, **kwargs: object) -> Any:
    """Hand a connection over to one of the server's handlers, and return its first message."""
    await comm.write({"op": handler, "reply": False, **kwargs})
    return await comm.read()


def add_handler(server: Scheduler | Worker, name: str, handler: Callable[..., Any]) -> None:
    server.handlers[name] = handler


# On the client


async def connect_to_scheduler(client: Client) -> Comm:
    """Open a connection through the client's pool, which closes it with the client."""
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
    """Submit ``function(job_id, pickled input keys, *inputs)`` to each worker, as one graph."""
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


def start_held_tasks(
    client: Client, function: Callable[[str], Awaitable[Any]], results_id: str, keys: Sequence[str]
) -> list[Future[Any]]:
    """Submit ``function(key)`` for each key, to start only at ``release_held_task``."""
    graph = {key: Task(key, function, key) for key in keys}
    with dask.annotate(
        workers=_HELD, allow_other_workers=False, retries=0, priority=10**6, **{_HELD: results_id}
    ):
        futures: list[Future[Any]] = client.get(graph, list(keys), sync=False)
    return futures


def copy_future(future: Future[Any]) -> Future[Any]:
    """Return another reference to the task, which the user's ``release`` does not drop."""
    return Future(future.key, future.client)


async def first_done(futures: Sequence[Future[Any]]) -> Future[Any]:
    waits = {asyncio.ensure_future(f._state.wait()): f for f in futures if f._state}
    try:
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
    return waits[done.pop()]


def fail_futures(futures: Iterable[Future[Any]], failure: Failure) -> None:
    """Give unfinished futures an error on this client alone, as their scheduler does not answer."""
    for future in futures:
        if future._state is not None and not future.done():
            future._state.set_error(failure.exception, failure.traceback)


async def gather(client: Client, futures: Sequence[Future[Any]]) -> list[Any]:
    """Do as ``Client.gather``, which logs a traceback for every future if it is cancelled."""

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
    """Make a Dask frame of a graph's keys. Unlike ``from_delayed``, this converts no column."""
    from dask.dataframe import from_graph

    return from_graph(graph, meta, tuple(divisions), keys, "shards")


def persisted_partitions(client: Client, collection: Any) -> list[Future[Any]] | None:
    """Return a frame's partitions, if it is just what this client's ``persist`` returned."""
    expr = getattr(collection, "expr", None)
    if expr is None or type(expr).__name__ != "FromGraph":
        return None
    parts = [expr.operand("layer").get(key) for key in expr.operand("keys")]
    is_persisted = all(isinstance(part, Future) and part.client is client for part in parts)
    return parts if is_persisted else None


# On a worker


def secede_if_in_task() -> None:
    """Let other tasks run while the calling one waits for a job. Do nothing outside a task."""
    executor = getattr(distributed.threadpoolexecutor.thread_state, "executor", None)
    in_pool = executor is not None and threading.current_thread() in executor._threads
    if in_pool and getattr(distributed.utils.thread_state, "key", None) is not None:
        secede()


def secede_rank_task(worker: Worker, job_id: str) -> None:
    """Do the same for a job's own task, a coroutine, in which ``secede`` does not work."""
    for task in list(worker.state.executing):
        if (task.annotations or {}).get(_JOB) == job_id:
            event = distributed.worker_state_machine.SecedeEvent(
                key=task.key, compute_duration=0.0, stimulus_id=_stimulus()
            )
            worker.handle_stimulus(event)


async def wait_until_freed(worker: Worker, job_id: str) -> None:
    """Wait a moment for the scheduler to free a job's task, so that Dask logs no error for it."""
    tasks = [t for t in worker.state.long_running if (t.annotations or {}).get(_JOB) == job_id]
    for _ in range(100):
        if all(task.state == "cancelled" for task in tasks):
            return
        await asyncio.sleep(0.01)


def settle_failed_fetches(worker: Worker, key: str) -> dict[Any, BaseException]:
    """Return the errors of a task's inputs that did not pickle or unpickle, and clean up.

    Dask reports these to nobody, so the task would wait for ever. Dask also keeps the connection,
    whose other end still expects an acknowledgement, so the next fetch over it would fail.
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


async def ask_scheduler(worker: Worker, handler: str, **arguments: object) -> Any:
    return await getattr(worker.scheduler, handler)(**arguments)


async def connect_to_worker(worker: Worker, address: str) -> Comm:
    comm: Comm = await connect(address, **worker.connection_args)
    return comm


def bind_thread_to_worker(worker: Worker) -> None:
    """Make ``get_worker()`` work in the calling thread."""
    distributed.worker._worker_cvar.set(worker)


@contextmanager
def shown_as_task(worker: Worker, key: str) -> Iterator[None]:
    """Have Dask's profiler and ``Client.call_stack`` see the calling thread, under this key."""
    with worker.active_threads_lock:
        worker.active_threads[threading.get_ident()] = key
    try:
        yield
    finally:
        with worker.active_threads_lock:
            del worker.active_threads[threading.get_ident()]


def is_dask_thread(worker: Worker) -> bool:
    """Return whether the calling thread is the worker's event loop, or runs a task."""
    return threading.get_ident() == worker.thread_id or hasattr(
        distributed.utils.thread_state, "key"
    )


def memory_limit(worker: Worker) -> int:
    """Return the worker's memory limit in bytes, or 0 if it has none."""
    return worker.memory_manager.memory_limit or 0


def thread_count(worker: Worker) -> int:
    return worker.state.nthreads


# On the scheduler


async def run_and_connect(
    scheduler: Scheduler, worker: str, function: Callable[..., Any]
) -> tuple[Comm, dict[str, Any]]:
    """Run a function on a worker or a nanny, and return the open connection with the response."""
    comm = await connect(worker, **scheduler.connection_args)
    try:
        await comm.write({"op": "run", "function": pickle.dumps(function)})
        return comm, await comm.read()
    except BaseException:
        comm.abort()
        raise


def present_workers(scheduler: Scheduler) -> dict[str, Any]:
    """Return the workers' names by address, without those that are leaving."""
    status = distributed.core.Status
    staying = (status.init, status.running, status.paused)
    return {ws.address: ws.name for ws in scheduler.workers.values() if ws.status in staying}


def hosts_of_workers(scheduler: Scheduler) -> dict[str, str]:
    return {worker: scheduler.workers[worker].host for worker in present_workers(scheduler)}


class WorkerMemory(NamedTuple):
    """A worker's memory in bytes, as of its last heartbeat."""

    process: int
    managed: int
    limit: int
    nanny: str | None
    pid: int


def watch_memory(scheduler: Scheduler, worker: str) -> Callable[[], WorkerMemory | None]:
    """Return a function that reads a worker's memory, even after Dask has removed the worker."""
    state = scheduler.workers.get(worker)

    def read() -> WorkerMemory | None:
        if state is None:
            return None
        process, managed = state.metrics.get("memory", 0), state.metrics.get("managed_bytes", 0)
        return WorkerMemory(process, managed, state.memory_limit or 0, state.nanny, state.pid)

    return read


def worker_memory(scheduler: Scheduler, worker: str) -> WorkerMemory | None:
    return watch_memory(scheduler, worker)()


async def was_terminated_for_memory(scheduler: Scheduler, memory: WorkerMemory) -> bool:
    """Ask the worker's nanny. The event that it logs may reach the scheduler after the loss."""
    if not memory.nanny:
        return False
    comm, reply = await run_and_connect(scheduler, memory.nanny, _last_terminated_pid)
    comm.abort()
    return bool(reply["result"] == memory.pid)


def _last_terminated_pid(dask_worker: Any) -> int:
    pid: int = dask_worker.memory_manager._last_terminated_pid
    return pid


def paused_workers(scheduler: Scheduler) -> list[str]:
    """Return the paused workers, except those that still run a task, whose end may free memory."""
    if len(scheduler.running) == len(scheduler.workers):
        return []
    return [
        state.address
        for state in scheduler.workers.values()
        if state.status == distributed.core.Status.paused
        and all(_JOB in (task.annotations or {}) for task in state.executing)
    ]


def reset_idle_timeout(scheduler: Scheduler) -> None:
    """Keep the scheduler from closing as idle: Dask does not see a job that has no tasks."""
    scheduler.idle_since = None


def job_of(scheduler: Scheduler, key: Any) -> str | None:
    task = scheduler.tasks.get(key)
    return task.annotations.get(_JOB) if task is not None and task.annotations else None


def locate_result(scheduler: Scheduler, key: Any) -> tuple[str, int] | None:
    """Return a worker that has the task's result, and its size, or None if no worker has it."""
    task = scheduler.tasks.get(key)
    if task is None or not task.who_has:
        return None
    return min(worker.address for worker in task.who_has), task.nbytes


def has_task(scheduler: Scheduler, key: str) -> bool:
    return key in scheduler.tasks


def results_of(scheduler: Scheduler, key: Any) -> tuple[str, bool] | None:
    """If this is a task of ``start_held_tasks``, return its ID and whether its job has failed."""
    task = scheduler.tasks.get(key)
    notes = task.annotations or {} if task is not None else {}
    return (notes[_HELD], _ENDED in notes) if _HELD in notes else None


def release_held_task(scheduler: Scheduler, key: str, worker: str) -> None:
    """Let a held task run: on this worker if it can, and otherwise, or later again, on any."""
    task = scheduler.tasks.get(key)
    if task is not None and not task.loose_restrictions:
        task.worker_restrictions, task.loose_restrictions = {worker}, True
        if task.state == "no-worker":
            scheduler.transitions({key: "processing"}, _stimulus())


def waits_for_inputs(scheduler: Scheduler, key: str) -> bool:
    task = scheduler.tasks.get(key)
    return task is not None and task.state == "waiting"


def mark_job_ended(scheduler: Scheduler, keys: Iterable[str]) -> None:
    for key in keys:
        if (task := scheduler.tasks.get(key)) is not None and task.annotations:
            task.annotations[_ENDED] = True


def mark_empty(scheduler: Scheduler, keys: Iterable[str]) -> None:
    for key in keys:
        if (task := scheduler.tasks.get(key)) is not None and task.annotations:
            task.annotations[_EMPTY] = True


def repeats_empty_task(scheduler: Scheduler, worker: str, job_id: str) -> bool:
    """Return whether the worker is running a task of this job that ``mark_empty`` has marked."""
    return any(_EMPTY in note for note in _running_annotations(scheduler, worker, job_id))


def expects_job(scheduler: Scheduler, worker: str, job_id: str) -> bool:
    """Return whether the worker is running a task of this job for the first time."""
    return any(_ENDED not in note for note in _running_annotations(scheduler, worker, job_id))


def _running_annotations(scheduler: Scheduler, worker: str, job_id: str) -> list[dict[str, Any]]:
    state = scheduler.workers.get(worker)
    notes = (task.annotations or {} for task in state.processing) if state else ()
    return [note for note in notes if note.get(_JOB) == job_id]


def stranded_tasks(scheduler: Scheduler) -> Iterator[tuple[Any, str]]:
    """Yield the key and the worker of each job's task whose worker is gone."""
    for task in list(scheduler.unrunnable):
        if task.annotations and _JOB in task.annotations:
            worker = task.annotations["workers"]
            if worker not in scheduler.workers:
                yield task.key, worker


def stranded_input(
    scheduler: Scheduler, keys: Iterable[Any], seconds: float
) -> tuple[Any, list[str]] | None:
    """Find an input of these tasks that has waited so long for the workers that it is pinned to.

    Return its key and those workers, if none of them is in the cluster.
    """
    long_ago, wanted, seen = monotonic() - seconds, set(keys), set()
    present = {
        str(name) for w in scheduler.workers.values() for name in (w.address, w.name, w.host)
    }
    for task, since in scheduler.unrunnable.items():
        pins = task.worker_restrictions or (), task.host_restrictions or ()
        workers = sorted(str(name) for names in pins for name in names)
        if since > long_ago or not workers or not present.isdisjoint(workers):
            continue
        is_ours = not {_JOB, _HELD}.isdisjoint(task.annotations or ())
        if is_ours or task.loose_restrictions:
            continue
        downstream = list(task.waiters or ())
        while downstream:
            if (waiter := downstream.pop()).key in wanted:
                return task.key, workers
            if waiter not in seen:
                seen.add(waiter)
                downstream += waiter.waiters or ()
    return None


def fail_tasks(scheduler: Scheduler, keys: Iterable[Any], failure: Failure) -> None:
    """End the tasks wherever they are, even on a worker that is busy, frozen or gone."""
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
                scheduler.stimulus_cancel(
                    keys=[key], client=client, force=True, reason="job-cancelled", msg=failure.text
                )
            continue
        if task.state == "waiting":
            # Dask fails a waiting task only if a dependency is to blame, so it blames itself.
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
