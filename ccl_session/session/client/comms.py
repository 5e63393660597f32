"""The public interface of a session. The work is done by the modules beside this one."""

from __future__ import annotations

import copy
import os
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar

from dask.utils import funcname
from distributed import Client, Future, get_client

from ccl_session.backends import GPU_BACKENDS
from ccl_session.errors import BackendUnavailableError
from ccl_session.session.client import live, placement, reprs
from ccl_session.session.client.collecting import collect
from ccl_session.session.client.history import replace_in_output_history
from ccl_session.session.client.launcher import JobLauncher
from ccl_session.session.client.layout import LayoutName
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.reference import SessionReference, parse_workers
from ccl_session.session.client.retries import retrying
from ccl_session.session.client.shards import Shards
from ccl_session.session.client.sync import FutureGenerator, hide_client_frames
from ccl_session.session.dask_internals import describe_missing_interfaces
from ccl_session.session.holdings import OWNERS
from ccl_session.session.settings import Settings, parse_count, parse_seconds

_T = TypeVar("_T")
_P = ParamSpec("_P")


class Comms:
    """A session: world, row and column communicators on Dask workers, built once for all jobs.

    Call `init`, or use the object as a context manager, and then run jobs with `run` and `submit`.
    A setting that is None comes from ``dask.config``, under ``ccl-session``; the defaults named
    below are those of the configuration.

    Parameters
    ----------
    client : distributed.Client, optional
        The client of the cluster to use. By default it is the current one.
    backend : {"auto", "nccl", "rccl", "ucx", "tcp"}, optional
        The default, ``"auto"``, takes the first of the others that every member can run.
    prows, pcols : int, optional
        The rows and columns of the process grid. Either implies the other. By default the grid is
        the squarest one, with no fewer rows than columns.
    mesh : dict, optional
        Named axes and their sizes, such as ``{"data": 2, "model": 4}``, in place of `prows` and
        `pcols`. Each is a communicator in `Handle.axes`. The last axis varies fastest and is the
        grid's row, and the others together are its column.
    n_workers : int, optional
        Make `init` and `recover` wait for this many workers, and take that many. By default they
        take the workers that are there.
    min_workers : int, optional
        The fewest workers to go on with, if `n_workers` are not there within `init_timeout`.
        Without `n_workers`, the number to wait for.
    retries : int, optional
        How often a job is run again after a worker was lost. The session then recovers by itself,
        and keeps a second copy of each result. The default is 0.
    comms_p2p : bool, optional
        On a GPU backend, also connect UCX, for ``isend`` and ``irecv``. False by default.
    nccl_root_location : {"worker", "scheduler", "client"}, optional
        The process that makes NCCL's unique ID. By default it is rank 0's worker.
    timeout : float or str, optional
        How long one call, or a silent member, is waited for: seconds, or a text such as
        ``"10 minutes"``. The default is 600 s.
    init_timeout : float or str, optional
        How long building the communicators may take. The default is 60 s.
    check : bool, optional
        On a GPU backend, compare each call across ranks before it runs. False by default.
    share_gpu : bool, optional
        Let several ranks use one GPU, for development. False by default.
    interface : str, optional
        The network interface. By default it is the one that Dask's worker uses.
    verbose : bool, optional
        Print what the session does to standard error. False by default.
    streams_per_handle : int, optional
        The length of `Handle.streams`. The default is 0.
    shared_memory : bool, optional
        On a host backend, let the ranks of one host use shared memory. True by default.

    Raises
    ------
    TypeError, ValueError
        If a setting is invalid, or there is no Dask client.

    Notes
    -----
    With an asynchronous client, the methods that wait return awaitables, and ``async with`` works.

    Any thread may use a session. It ends with `destroy`, when this object is dropped, or when its
    client closes. A pickled copy can run jobs, but it neither keeps the session alive nor can
    destroy it.

    Examples
    --------
    >>> from ccl_session import Comms
    >>> with Comms(client, prows=4) as session:
    ...     session.run(lambda handle: int(handle.world.allreduce(handle.rank)))
    [6, 6, 6, 6]
    """

    def __init__(
        self,
        client: Client | None = None,
        *,
        backend: str | None = None,
        prows: int | None = None,
        pcols: int | None = None,
        mesh: Mapping[str, int] | None = None,
        n_workers: int | None = None,
        min_workers: int | None = None,
        retries: int | None = None,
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
            mesh=mesh,
            n_workers=n_workers,
            min_workers=min_workers,
            retries=retries,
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
        proxy = SessionProxy(uuid.uuid4().hex, settings, client)
        self._session = SessionReference(proxy, is_owner=True)

    @property
    def client(self) -> Client:
        """The Dask client of the session's cluster."""
        return self._proxy.client

    @property
    def session_id(self) -> str:
        """The session's unique name, which `local_handle` takes."""
        return self._proxy.session_id

    @property
    def status(self) -> str:
        """One of ``"new"``, ``"live"``, ``"broken"`` (until `recover`) and ``"closed"``.

        It is what this process has heard last. No worker is asked.
        """
        return self._proxy.status

    @property
    def size(self) -> int:
        """The number of ranks. Before `init`, this raises `SessionClosedError`."""
        return len(self._proxy.require_info().workers)

    @property
    def shape(self) -> tuple[int, int]:
        """The grid, as ``(prows, pcols)``. Before `init`, this raises `SessionClosedError`."""
        return self._proxy.require_info().shape

    @property
    def backend(self) -> str:
        """The name of the backend in use, or before `init` of the one that was asked for."""
        return self._proxy.info.backend if self._proxy.info else self._proxy.settings.backend

    @property
    def generation(self) -> int:
        """A count from 0, which grows whenever the ranks' `Handle.state` starts empty again.

        That happens at each `recover`, and at an `init` after `destroy`.
        """
        return self._proxy.info.generation if self._proxy.info else 0

    @property
    def retries(self) -> int:
        """How often a job is run again after a worker was lost, unless `options` says otherwise."""
        return self._proxy.settings.retries

    @property
    def worker_addresses(self) -> list[str]:
        """The members' Dask addresses, in rank order. The list is empty before `init`."""
        return list(self._proxy.info.workers) if self._proxy.info else []

    @property
    def members(self) -> list[dict[str, Any]]:
        """A dict for each rank, of what it runs on.

        The keys are ``worker``, the communication library's ``version`` and ``path``, ``device``
        and ``interface``. A value that does not apply is ``""``.
        """
        info, facts = self._proxy.require_info(), ("version", "path", "device", "interface")
        return [
            {"worker": worker} | {fact: getattr(probe, fact) for fact in facts}
            for worker, probe in zip(info.workers, info.probes, strict=True)
        ]

    @hide_client_frames
    def init(self, workers: Iterable[Hashable] | None = None) -> Self:
        """Build and connect the world, row and column communicators.

        Either all of that succeeds, or nothing is left behind. On a session that is open already,
        this only warns.

        Parameters
        ----------
        workers : iterable of addresses or names, optional
            The members, in rank order. By default all workers join, or the first ``n_workers``,
            ordered by host, GPU and name.

        Returns
        -------
        Comms
            This session.

        Raises
        ------
        BackendUnavailableError
            If a process cannot run the backend, or has an unsupported version of Dask.
        CommsTimeoutError
            If the workers are not there, or not connected, within ``init_timeout``.
        WorkerLostError
            If a worker dies meanwhile.
        ValueError
            If a listed worker is not in the cluster, or the grid does not fit the workers.

        Examples
        --------
        >>> from ccl_session import Comms
        >>> pair = Comms(client).init(comms.worker_addresses[:2])
        >>> pair.shape
        (2, 1)
        >>> pair.destroy()
        """
        if problem := describe_missing_interfaces(self.client):
            raise BackendUnavailableError(f"the client {problem}")

        def before_forming() -> None:
            self._weaken_history()
            live.add(self)

        return self._then_self(self._session.init(parse_workers(workers), before_forming))

    @hide_client_frames
    def recover(self, workers: Iterable[Hashable] | None = None) -> Self:
        """Form the session again, after a worker was lost or in order to resize it.

        `Handle.state` starts empty. The backend is kept, and so is a ``prows``, ``pcols`` or
        ``mesh`` that was given. Workers may get other ranks than before. Shards and graphs are
        placed again at their next use if they were made of a Dask collection or a file, or if the
        session has ``retries``. Others are lost, and must be made again.

        Parameters
        ----------
        workers : iterable of addresses or names, optional
            The new members, in rank order. By default they are the workers that answer; a session
            that was formed on listed workers keeps to their survivors.

        Returns
        -------
        Comms
            This session.

        Raises
        ------
        SessionClosedError
            If the session is not open. The errors of `init` are raised too.

        Examples
        --------
        >>> from ccl_session import Comms
        >>> with Comms(client) as session:
        ...     session.recover(session.worker_addresses[:3]).size, session.generation
        (3, 1)
        """
        return self._then_self(self._session.recover(parse_workers(workers)))

    def destroy(self) -> Any:
        """Free the communicators and everything that the ranks hold for this session.

        It first waits up to ``timeout`` for the jobs that were submitted before it, and ends any
        that remain. Their results outlive the session. It may be repeated, and `init` may follow.

        Returns
        -------
        None or awaitable
            An awaitable if the client is asynchronous.
        """
        return self._proxy.sync(self._session.destroy())

    @hide_client_frames
    def run(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[_T]:
        """Run a job: call a function once on every rank, and wait for the results.

        The jobs of one thread run in the order given. Ctrl-C cancels the job.

        Parameters
        ----------
        fn : callable
            Called on each rank as ``fn(handle, *args, **kwargs)``, with the rank's `Handle`.
        *args, **kwargs
            Passed to `fn`. Anywhere inside them, a future becomes its value, and a `PerRank` or
            `Shards` becomes the rank's own part.

        Returns
        -------
        list
            What `fn` returned on each rank, in rank order. The results travel through the
            scheduler, so use `submit` for large ones.

        Raises
        ------
        Exception
            The first one that `fn` raised on any rank, with its traceback and a note of the rank.
        CollectiveMismatchError
            If the ranks do not make the same calls.
        CommsTimeoutError
            If a call waits longer than ``timeout``.
        WorkerLostError
            If a member has died or left, and ``retries`` allows no further attempt. Call `recover`,
            which empties `Handle.state`, and run the job again.
        SessionClosedError
            If the session is not open.

        See Also
        --------
        submit : Start a job without waiting for it.
        options : Give a job a name or its own deadlines.

        Examples
        --------
        >>> def row_total(handle, scale):
        ...     return int(handle.row.allreduce(handle.rank * scale))
        >>> comms.run(row_total, 10)
        [10, 10, 50, 50]
        """
        results: list[_T] = self._proxy.sync(JobLauncher(self._session)._run(fn, *args, **kwargs))
        return results

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> list[Future[_T]]:
        """Start a job as Dask tasks, without waiting for it.

        The results stay on the workers. If the job fails, every future has the error that `run`
        would raise. Cancelling any one future cancels the job, but dropping them does not.

        Parameters
        ----------
        fn : callable
            Called on each rank as ``fn(handle, *args, **kwargs)``, with the rank's `Handle`.
        *args, **kwargs
            Passed to `fn`, as in `run`.

        Returns
        -------
        list of distributed.Future
            One for each rank's result, in rank order. If a retry runs on fewer ranks, the last
            futures give None.

        Raises
        ------
        SessionClosedError
            If the session is not open.

        Examples
        --------
        >>> futures = comms.submit(lambda handle: handle.coords)
        >>> client.gather(futures)
        [(0, 0), (0, 1), (1, 0), (1, 1)]
        """
        return JobLauncher(self._session).submit(fn, *args, **kwargs)

    def options(
        self,
        *,
        timeout: float | str | None = None,
        job_timeout: float | str | None = None,
        name: str | None = None,
        retries: int | None = None,
    ) -> JobLauncher:
        """Choose options for jobs, whose own keyword arguments all go to their function.

        Parameters
        ----------
        timeout : float or str, optional
            Replaces the session's ``timeout``.
        job_timeout : float or str, optional
            A limit on the whole job, counted from its start. By default there is none.
        name : str, optional
            The job's name in progress bars, errors and Dask's dashboard. By default it is the
            function's.
        retries : int, optional
            Replaces the session's ``retries``.

        Returns
        -------
        JobLauncher
            An object whose ``run`` and ``submit`` use these options.

        Raises
        ------
        TypeError, ValueError
            If an option is invalid.

        Examples
        --------
        >>> comms.options(job_timeout="1 minute", name="ranks").run(lambda handle: handle.rank)
        [0, 1, 2, 3]
        """
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        return JobLauncher(
            self._session,
            None if timeout is None else parse_seconds("timeout", timeout),
            None if job_timeout is None else parse_seconds("job_timeout", job_timeout),
            name,
            None if retries is None else parse_count("retries", retries),
        )

    @hide_client_frames
    def with_retries(
        self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Call a function on the client, and if a worker is lost, recover and call it again.

        This is for an algorithm of several jobs that depend on each other through `Handle.state`.
        It makes up to the session's ``retries`` further attempts, and the jobs inside are not
        retried one by one. Each job gets the checkpoint of its counterpart in the last attempt: the
        one with the same name, and the same number among the jobs of that name.

        Parameters
        ----------
        function : callable
            It must wait for the jobs that it submits, and make the same ones in every attempt. The
            session may have another size each time.
        *args, **kwargs
            Passed to `function`.

        Returns
        -------
        object
            What `function` returned.

        Raises
        ------
        WorkerLostError
            If no retry is left. Other errors are raised at once.
        TypeError
            If the client is asynchronous.

        Examples
        --------
        >>> def two_jobs():
        ...     comms.run(lambda handle: handle.state.update(square=handle.rank**2))
        ...     return sum(comms.run(lambda handle: handle.state.pop("square")))
        >>> comms.with_retries(two_jobs)
        14
        """
        if self.client.asynchronous:
            raise TypeError("with_retries needs a synchronous client")
        if not self.retries:
            return function(*args, **kwargs)

        def attempt() -> FutureGenerator[_T]:
            yield from ()
            return function(*args, **kwargs)

        result: _T = self._proxy.sync(retrying(self._proxy, funcname(function), attempt))
        return result

    @hide_client_frames
    def distribute(
        self,
        data: Any,
        like: Shards | None = None,
        *,
        layout: LayoutName | None = None,
        join: bool = True,
        owner: str = "shards",
    ) -> Shards:
        """Spread an array or frame over the ranks, where it stays between jobs.

        **By default, the rows of a Dask collection are not in rank order.** Its partitions stay
        whole and are dealt out in turn, or left where they are, so that on two ranks rank 0 may
        get partitions 0, 2 and 4. A prefix sum or a stencil needs ``layout="contiguous"``.

        A Dask collection or Shards never pass through the client.

        Parameters
        ----------
        data : array, frame or Shards
            From NumPy, SciPy's sparse matrices, pandas or Dask. Shards of this session are returned
            as they are if their layout and `join` fit.
        like : Shards, optional
            Give each rank the same rows that it has of these. If they are blocks, `data` must be
            2D, and becomes blocks too.
        layout : {"contiguous", "blocks"}, optional
            ``"contiguous"`` gives the ranks consecutive rows, in rank order. ``"blocks"`` gives the
            rank at (i, j) in the grid block (i, j) of 2D data. Both split as evenly as
            ``numpy.array_split``, whatever the chunks. By default every rank gets whole rows, which
            are contiguous if `data` is on the client or in blocks.
        join : bool, default True
            With False, a job gets a list of one or more pieces, which in their order make up the
            rank's rows. That saves the copy that joins a Dask collection's partitions.
        owner : {"shards", "graphs", "models", "state"}, default "shards"
            Where `stats` lists the memory. This is for a library that keeps Shards of its own.

        Returns
        -------
        Shards
            The placed data. `Shards.positions` tells each rank which rows it has.

        Raises
        ------
        TypeError
            If `data` has no rows.
        ValueError
            If `like` has another number of rows, another layout or another session, or if blocks
            are asked of data that is not 2D.
        MemoryError
            If the data would take a worker past the mark at which Dask terminates it, or does not
            fit into a GPU's free memory. Nothing is placed.

        Examples
        --------
        >>> import dask.array as da
        >>> x = comms.distribute(da.arange(10, chunks=1), layout="contiguous")
        >>> comms.run(lambda handle, rows: rows.tolist(), x)
        [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]
        >>> a = comms.distribute([[1, 2, 3], [4, 5, 6]], layout="blocks")
        >>> comms.run(lambda handle, block: block.tolist(), a)
        [[[1, 2]], [[3]], [[4, 5]], [[6]]]
        """
        if owner not in OWNERS:
            raise ValueError(f"owner must be one of {', '.join(OWNERS)}, not {owner!r}")
        if not isinstance(join, bool):
            raise TypeError(f"join must be True or False, not {join!r}")
        new_shards = partial(self._new_shards, owner, join)
        attempt = partial(placement.distribute, new_shards, self._proxy, data, like, layout, join)
        shards: Shards = self._proxy.sync(retrying(self._proxy, "distribute", attempt))
        return shards

    @hide_client_frames
    def collect(self, futures: Sequence[Future[Any]], like: Shards | None = None) -> Shards:
        """Wait for a job, and take its results as Shards without moving them.

        Parameters
        ----------
        futures : list of distributed.Future
            What `submit` returned, in that order. Each result must be an array or a frame. The None
            of a rank that was gone in a retry is skipped.
        like : Shards, optional
            The results have one row for each row of these, and take their order. If these are
            blocks, so are the results, which may have other widths. By default the results are
            whole rows, in rank order.

        Returns
        -------
        Shards
            The results. With an asynchronous client, await them.

        Raises
        ------
        ValueError
            If the results differ in kind or columns, or do not match `like`. A failed job's own
            error is raised too.

        Examples
        --------
        >>> import numpy as np
        >>> x = comms.distribute(np.arange(6))
        >>> squares = comms.collect(comms.submit(lambda handle, rows: rows**2, x), like=x)
        >>> squares.to_dask().compute().tolist()
        [0, 1, 4, 9, 16, 25]
        """
        return collect(self._new_shards, self._proxy, futures, like)

    def release(self, key: Hashable) -> None:
        """Drop a key from every rank's `Handle.state`, after this thread's earlier jobs.

        This never blocks or raises, so a finalizer may call it.

        Parameters
        ----------
        key : hashable
            The key. A rank that does not have it is left as it is.
        """
        self._session.release(key)

    def stats(self) -> list[dict[str, Any]]:
        """Ask each rank what it has built, run and sent. This works during a job too.

        Returns
        -------
        list of dict
            For each rank: ``rank``, ``worker``, ``communicators_created``, ``rebuilds``, ``jobs``,
            ``bytes_sent`` (through shared memory, TCP or UCX), and ``calls``. The last holds, by
            communicator and then by the name of the call, ``calls``, ``bytes`` and ``seconds``.
            On a GPU the seconds are those of the host, which only queues the work. ``memory`` has
            the worker's ``process`` size and its ``limit``, the ``replicas`` of checkpoints and
            results on it, and what the session holds on the ``host`` and on the ``gpu``. Those two
            are estimates by owner: ``shards``, ``graphs``, ``models`` and ``state``. All are bytes.

        Raises
        ------
        CommsTimeoutError
            If a rank does not answer within ``timeout``.
        WorkerLostError
            If the session needs `recover`.

        Examples
        --------
        >>> [rank["rank"] for rank in comms.stats()]
        [0, 1, 2, 3]
        """
        stats: list[dict[str, Any]] = self._proxy.sync(self._session.stats())
        return stats

    def trace(self, path: str | os.PathLike[str]) -> Any:
        """Write each rank's last 2,048 calls as a timeline that Perfetto opens.

        This works during a hang too. A rank that does not answer within 5 s is shown as such.

        Parameters
        ----------
        path : str or path-like
            The JSON file to write, in the Trace Event Format.

        Returns
        -------
        None or awaitable
            An awaitable if the client is asynchronous.
        """
        return self._proxy.sync(self._session.trace(path))

    @property
    def sessionId(self) -> bytes:
        """The `session_id` as bytes, as in raft-dask."""
        return bytes.fromhex(self.session_id)

    @property
    def nccl_initialized(self) -> bool:
        """Whether the session is open on NCCL or RCCL, as in raft-dask."""
        return self._proxy.is_open and self.backend in GPU_BACKENDS

    @property
    def ucx_initialized(self) -> bool:
        """Whether the session is open and uses UCX, as in raft-dask."""
        beside_gpu = self.backend in GPU_BACKENDS and self._proxy.settings.comms_p2p
        return self._proxy.is_open and (self.backend == "ucx" or beside_gpu)

    def worker_info(self, workers: Iterable[str] | None = None) -> dict[str, dict[str, int]]:
        """Look up the ranks of members, as in raft-dask.

        Parameters
        ----------
        workers : iterable of str, optional
            The members' addresses. By default all members are listed.

        Returns
        -------
        dict
            ``{address: {"rank": rank}}``.

        Raises
        ------
        ValueError
            If one of the workers is not a member.
        """
        ranks = {worker: rank for rank, worker in enumerate(self._proxy.require_info().workers)}
        workers = list(ranks if workers is None else workers)
        if others := [worker for worker in workers if worker not in ranks]:
            raise ValueError(f"workers lists {others}, but the members are {list(ranks)}")
        return {worker: {"rank": ranks[worker]} for worker in workers}

    def __enter__(self) -> Self:
        if self.client.asynchronous:
            raise TypeError("with an asynchronous client, use 'async with'")
        return self if self._proxy.is_open else self.init()

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        self._proxy.sync(self._session.destroy(wait_for_jobs=kind is not KeyboardInterrupt))

    async def __aenter__(self) -> Self:
        if not self._proxy.is_open:
            initializing: Any = self.init()
            await initializing
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.destroy()

    def __getstate__(self) -> dict[str, Any]:
        # Users' pickles, such as a parameter search, name this class and hold only plain values.
        return self.__dict__ | {"_session": self._session.to_stored()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_tie" in state:  # Written by version 0.1.0.
            stored = {"proxy": state["_tie"].to_stored(), "parent_job": ""}
            obsolete = "_tie", "_is_owner", "_finalizer", "_parent_job"
            state = {k: v for k, v in state.items() if k not in obsolete} | {"_session": stored}
        self.__dict__.update(state, _session=SessionReference.from_stored(state["_session"]))

    def __deepcopy__(self, memo: object) -> Self:
        # scikit-learn's clone copies parameters deeply, and must get the one live session.
        return self

    def __dask_tokenize__(self) -> object:
        return "Comms", self.session_id, self.generation

    def __repr__(self) -> str:
        return reprs.comms_text(self._proxy)

    def _repr_html_(self) -> str:
        return reprs.comms_html(self._proxy)

    @property
    def _proxy(self) -> SessionProxy:
        return self._session.proxy

    def _new_shards(self, owner: str = "shards", join: bool = True) -> Shards:
        return Shards(self, self._session, owner, join)

    def _then_self(self, generator: FutureGenerator[None]) -> Self:
        def wait() -> FutureGenerator[Self]:
            yield from generator
            return self

        result: Self = self._proxy.sync(wait())
        return result

    def _weaken_history(self) -> None:
        """Keep IPython's ``Out`` from holding other sessions, which each rerun cell would leak."""

        def weaken(value: Any) -> object:
            if value is self or not issubclass(type(value), Comms):
                return value
            # The copy can do all that the original could, but does not keep the session alive.
            duplicate = copy.copy(value)
            duplicate._session.is_owner = value._session.is_owner
            return duplicate

        replace_in_output_history(weaken)
