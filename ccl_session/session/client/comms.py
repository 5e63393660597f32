"""The session."""

from __future__ import annotations

import copy
import os
import uuid
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, Self, TypeVar

import cloudpickle
from distributed import Client, Future, get_client

from ccl_session.backends import GPU_BACKENDS
from ccl_session.errors import SessionClosedError
from ccl_session.session.client import placement, views
from ccl_session.session.client.history import replace_in_output_history
from ccl_session.session.client.launcher import Launcher
from ccl_session.session.client.progress_bars import is_interactive
from ccl_session.session.client.shards import Shards
from ccl_session.session.client.tie import Steps, Tie
from ccl_session.session.client.trace import write_trace
from ccl_session.session.failure import FailureError
from ccl_session.session.logs import announce
from ccl_session.session.settings import Settings, parse_seconds
from ccl_session.session.worker.plugin import running_job

_T = TypeVar("_T")
#: A trace is most wanted when a rank hangs, so it does not wait long for one.
_TRACE_SECONDS = 5


class Comms:
    """World, row and column communicators on a Dask cluster's workers, built once for all jobs.

    An argument that is None comes from ``dask.config``, under ``ccl-session``. With an asynchronous
    client, the methods that wait return awaitables.

    Parameters
    ----------
    client
        By default the current one.
    backend
        "nccl", "rccl", "ucx", "tcp", or "auto" for the first of these that every member can run.
    prows, pcols
        The grid. Either implies the other; by default it is the squarest, and tall.
    n_workers
        Wait for this many workers, and take that many.
    comms_p2p
        On a GPU backend, also connect UCX for ``isend`` and ``irecv``.
    nccl_root_location
        Where the unique ID is made: "worker", "scheduler" or "client".
    timeout, init_timeout
        Seconds that one call, or a silent member, is waited for; and that ``init`` may take.
    check
        On a GPU backend, compare each call across ranks before it runs.
    share_gpu
        Let several ranks use one GPU, for development.
    interface
        The network interface; by default the one that Dask's worker uses.
    verbose
        Print what the session does.
    streams_per_handle
        The length of ``handle.streams``.
    shared_memory
        On a host backend, let ranks of one host talk through shared memory.
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        backend: str | None = None,
        prows: int | None = None,
        pcols: int | None = None,
        n_workers: int | None = None,
        comms_p2p: bool | None = None,
        nccl_root_location: str | None = None,
        timeout: float | str | None = None,
        init_timeout: float | str | None = None,
        check: bool | None = None,
        share_gpu: bool | None = None,
        interface: str | None = None,
        verbose: bool | None = None,
        streams_per_handle: int | None = None,
        shared_memory: bool | None = None,
    ) -> None:
        settings = Settings.resolve(
            backend=backend,
            prows=prows,
            pcols=pcols,
            n_workers=n_workers,
            comms_p2p=comms_p2p,
            nccl_root_location=nccl_root_location,
            timeout=timeout,
            init_timeout=init_timeout,
            check=check,
            share_gpu=share_gpu,
            interface=interface,
            verbose=verbose,
            streams_per_handle=streams_per_handle,
            shared_memory=shared_memory,
        )
        if client is None:
            try:
                client = get_client()
            except ValueError:
                raise ValueError("client is None and there is no Dask client; start one") from None
        elif not isinstance(client, Client):
            raise TypeError(f"client must be a distributed.Client, not {client!r}")
        self._tie = Tie(uuid.uuid4().hex, settings, client)
        self._is_owner = True
        #: The job that a copy has passed through, whose threads and tasks may be the ones using it.
        self._parent_job = ""
        self._finalizer: weakref.finalize[Any, Any] | None = None

    @property
    def client(self) -> Client:
        return self._tie.client

    @property
    def session_id(self) -> str:
        return self._tie.session_id

    @property
    def status(self) -> str:
        """One of "new", "live", "broken" (until ``recover``) and "closed". Asks no worker."""
        return self._tie.state

    @property
    def size(self) -> int:
        return len(self._tie.formed_view().workers)

    @property
    def shape(self) -> tuple[int, int]:
        """``(prows, pcols)``"""
        return self._tie.formed_view().shape

    @property
    def backend(self) -> str:
        """The one in use, or before ``init`` the one asked for."""
        return self._tie.view.backend if self._tie.view else self._tie.settings.backend

    @property
    def generation(self) -> int:
        """Grows whenever the ranks' ``state`` starts empty again."""
        return self._tie.view.generation if self._tie.view else 0

    @property
    def worker_addresses(self) -> list[str]:
        """In rank order."""
        return list(self._tie.view.workers) if self._tie.view else []

    @property
    def members(self) -> list[dict[str, Any]]:
        """For each rank: its worker, library version and path, device and network interface."""
        view, facts = self._tie.formed_view(), ("version", "path", "device", "interface")
        return [
            {"worker": worker} | {fact: getattr(findings, fact) for fact in facts}
            for worker, findings in zip(view.workers, view.findings, strict=True)
        ]

    def init(self, workers: Iterable[Hashable] | None = None) -> Self:
        """Builds the communicators, on all workers or on those listed in rank order."""
        return self._drive(self._init(_listed(workers)))

    def recover(self, workers: Iterable[Hashable] | None = None) -> Self:
        """Forms the session again, on the workers that answer or those listed. Empties state."""
        return self._drive(self._recover(_listed(workers)))

    def destroy(self) -> Any:
        """Waits for the jobs given so far, up to ``timeout``, and frees everything. Repeatable."""
        return self._tie.drive(self._destroy())

    def run(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[_T]:
        """Calls ``fn(handle, *args, **kwargs)`` on each rank, and returns the list of results."""
        return Launcher(self).run(fn, *args, **kwargs)

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[Future[_T]]:
        """The same job as Dask tasks. Returns at once, with a future for each rank."""
        return Launcher(self).submit(fn, *args, **kwargs)

    def options(
        self,
        *,
        timeout: float | str | None = None,
        job_timeout: float | str | None = None,
        name: str | None = None,
    ) -> Launcher:
        """``run`` and ``submit`` with these settings. ``job_timeout`` counts from a job's start."""
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        return Launcher(
            self,
            None if timeout is None else parse_seconds("timeout", timeout),
            None if job_timeout is None else parse_seconds("job_timeout", job_timeout),
            name,
        )

    def distribute(self, data: Any, like: Shards | None = None) -> Shards:
        """Spreads the rows of an array or frame over the ranks, as ``like`` has its own."""
        shards: Shards = self._tie.drive(placement.distribute(self, data, like))
        return shards

    def collect(self, futures: Sequence[Future[Any]], like: Shards | None = None) -> Shards:
        """Waits for a job, and takes its results as Shards, in the row order of ``like``."""
        return placement.collect(self, futures, like)

    def release(self, key: Hashable) -> None:
        """Drops ``key`` from every rank's ``state``. Never blocks or raises."""
        with suppress(Exception):
            self._tie.notify("release", cloudpickle.dumps(key))

    def stats(self) -> list[dict[str, Any]]:
        """For each rank, a dict of what it has built, run and sent."""
        stats: list[dict[str, Any]] = self._tie.drive(self._stats())
        return stats

    def trace(self, path: str | os.PathLike[str]) -> Any:
        """Writes the ranks' recent calls as a timeline that Perfetto opens."""
        return self._tie.drive(self._trace(path))

    @property
    def sessionId(self) -> bytes:
        """``session_id``, as raft-dask has it."""
        return bytes.fromhex(self.session_id)

    @property
    def nccl_initialized(self) -> bool:
        return self._is_open() and self.backend in GPU_BACKENDS

    @property
    def ucx_initialized(self) -> bool:
        beside_gpu = self.backend in GPU_BACKENDS and self._tie.settings.comms_p2p
        return self._is_open() and (self.backend == "ucx" or beside_gpu)

    def worker_info(self, workers: Iterable[str] | None = None) -> dict[str, dict[str, int]]:
        """``{address: {"rank": rank}}`` for these members, as raft-dask has it."""
        ranks = {worker: rank for rank, worker in enumerate(self._tie.formed_view().workers)}
        workers = list(ranks if workers is None else workers)
        if strangers := [worker for worker in workers if worker not in ranks]:
            raise ValueError(f"workers lists {strangers}, but the members are {list(ranks)}")
        return {worker: {"rank": ranks[worker]} for worker in workers}

    def __enter__(self) -> Self:
        if self.client.asynchronous:
            raise TypeError("with an asynchronous client, use 'async with'")
        return self if self._is_open() else self.init()

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        self._tie.drive(self._destroy(at_once=kind is KeyboardInterrupt))

    async def __aenter__(self) -> Self:
        if not self._is_open():
            await self._tie.drive(self._init(None))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.destroy()

    def __getstate__(self) -> dict[str, Any]:
        """A copy refers to the session, and neither keeps it alive nor can destroy it."""
        parent = running_job() or self._parent_job
        return self.__dict__ | {"_is_owner": False, "_finalizer": None, "_parent_job": parent}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _parent_job=running_job() or state.get("_parent_job", ""))

    def __deepcopy__(self, memo: object) -> Self:
        # scikit-learn's clone copies parameters deeply, and must get the one live session.
        return self

    def __dask_tokenize__(self) -> object:
        return "Comms", self.session_id, self.generation

    def __repr__(self) -> str:
        return views.comms_text(self._tie)

    def _repr_html_(self) -> str:
        return views.comms_html(self._tie)

    def _is_open(self) -> bool:
        return self._tie.state in ("live", "broken")

    def _drive(self, steps: Steps[Self]) -> Self:
        result: Self = self._tie.drive(steps)
        return result

    def _init(self, workers: list[Hashable] | None) -> Steps[Self]:
        tie, settings = self._tie, self._tie.settings
        if self._is_open():
            warnings.warn("this session is initialized already; nothing changes", stacklevel=6)
            return self
        if not self._is_owner:
            raise SessionClosedError("a pickled Comms only refers to a session; make a new Comms")
        if workers is not None and settings.n_workers not in (None, len(workers)):
            raise ValueError(f"workers lists {len(workers)}, but n_workers={settings.n_workers}")
        generation = 0 if tie.view is None else tie.view.generation + 1
        # Or each rerun of a cell that ends in ``comms`` would leave a session behind.
        replace_in_output_history(self._as_reference)
        tie.reconnect()
        if self._finalizer is None:
            self._finalizer = weakref.finalize(self, tie.notify, "destroy")
            self._finalizer.atexit = False
        return (yield from self._form("init", settings, workers, generation))

    def _as_reference(self, value: Any) -> object:
        """A session that can do all that it could, but does not keep itself alive."""
        if value is self or not issubclass(type(value), Comms):
            return value
        reference = copy.copy(value)
        reference._is_owner = value._is_owner
        return reference

    def _recover(self, workers: list[Hashable] | None) -> Steps[Self]:
        self._tie.open_view()
        return (yield from self._form("recover", workers))

    def _form(self, op: str, *args: object) -> Steps[Self]:
        tie = self._tie
        header = tie.header(show_progress=is_interactive())
        try:
            _, notes = yield from tie.request(op, op, header, *args)
        except BaseException as error:
            if op == "init" and not isinstance(error, FailureError):
                # An interrupt may have come just as the session was formed.
                tie.notify("destroy")
                tie.update(None)
            raise
        tie.traffic.clear()
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=7)
        announce(tie.settings, f"{op} gave {self!r}")
        return self

    def _destroy(self, at_once: bool = False) -> Steps[None]:
        tie = self._tie
        if self._is_owner and self._is_open():
            try:
                with suppress(SessionClosedError):
                    yield from tie.request("destroy", "destroy", tie.header(), at_once)
            finally:
                tie.update(None)
            announce(tie.settings, f"session {self.session_id} is destroyed")

    def _stats(self) -> Steps[Any]:
        self._tie.open_view()
        return (yield from self._tie.request("stats", "poll", self._tie.header(), "stats", True))

    def _trace(self, path: str | os.PathLike[str]) -> Steps[None]:
        tie = self._tie
        workers, header = tie.open_view().workers, tie.header(_TRACE_SECONDS)
        timelines = yield from tie.request("trace", "poll", header, "timeline", False)
        write_trace(path, workers, timelines)


def _listed(workers: Iterable[Hashable] | None) -> list[Hashable] | None:
    if workers is None:
        return None
    if isinstance(workers, str):
        return [workers]
    if not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of addresses or names, not {workers!r}")
    if not (listed := list(workers)):
        raise ValueError("workers is empty; list at least one, or leave it out for all")
    for entry in listed:
        if not isinstance(entry, str | Integral | tuple):
            raise TypeError(f"workers must list addresses or names, not {entry!r}")
    return listed
