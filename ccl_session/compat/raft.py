"""The names of ``raft_dask.common``, implemented on a ``ccl_session.Comms``."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any, Self

from distributed import Client, Worker

import ccl_session
from ccl_session._warnings import warn
from ccl_session.compat import _bridge

__all__ = ["Comms", "get_raft_comm_state", "local_handle"]


class Comms(ccl_session.Comms):
    """A ``ccl_session.Comms`` that takes raft-dask's arguments, in raft-dask's order.

    It also keeps each member's state where raft-dask's own functions look for it, so cuGraph's
    ``initialize(comms=...)`` accepts it.

    Parameters
    ----------
    comms_p2p : bool, default False
        Whether a GPU backend also connects the ranks by UCX, for tagged point-to-point messages.
    client : distributed.Client, optional
        A synchronous client of the cluster. By default, the current one.
    verbose : bool, default False
        Whether to log the session's events to standard error.
    streams_per_handle : int, default 0
        The number of extra streams in each rank's handle.
    nccl_root_location : {"worker", "client", "scheduler"}, default "worker"
        Where NCCL's unique ID is made. Unlike raft-dask's default, this one needs no NCCL on the
        scheduler.
    raft_handle : bool, optional
        Whether ``local_handle`` returns a pylibraft ``Handle`` instead of a ``ccl_session.Handle``.
        By default it does if the backend is NCCL and every worker has pylibraft and raft-dask. That
        takes a fourth, blocking communicator.
    **settings : dict
        Other arguments of ``ccl_session.Comms``.

    Attributes
    ----------
    valid_nccl_placements : tuple of str
        The values that ``nccl_root_location`` may have.

    Raises
    ------
    TypeError
        If the client is asynchronous, or ``raft_handle`` is not a bool or None.

    Examples
    --------
    >>> from ccl_session.compat import raft
    >>> def rank(handle, session_id):
    ...     return raft.get_raft_comm_state(session_id)["wid"]
    >>> with raft.Comms(client=client, backend="tcp") as session:
    ...     session.run(rank, session.sessionId)
    [0, 1, 2, 3]
    """

    valid_nccl_placements = ("client", "worker", "scheduler")

    def __init__(
        self,
        comms_p2p: bool = False,
        client: Client | None = None,
        verbose: bool = False,
        streams_per_handle: int = 0,
        nccl_root_location: str = "worker",
        *,
        raft_handle: bool | None = None,
        **settings: Any,
    ) -> None:
        if raft_handle not in (None, True, False):
            raise TypeError(f"raft_handle must be True, False or None, not {raft_handle!r}")
        super().__init__(
            client,
            comms_p2p=comms_p2p,
            verbose=verbose,
            streams_per_handle=streams_per_handle,
            nccl_root_location=nccl_root_location,
            **settings,
        )
        if self.client.asynchronous:
            raise TypeError("client is asynchronous; for that, use ccl_session.Comms")
        self.comms_p2p = comms_p2p
        self.verbose = verbose
        self.streams_per_handle = streams_per_handle
        self.nccl_root_location = nccl_root_location.lower()
        self._wants_bridge = raft_handle

    def init(self, workers: Iterable[Hashable] | None = None) -> Self:
        """Build the communicators, and the pylibraft handles if ``raft_handle`` calls for them.

        If either step fails, nothing is left behind.

        Parameters
        ----------
        workers : iterable of str, optional
            The addresses or names of the workers to use. A list gives the rank order. By default,
            the session uses the cluster's workers.

        Returns
        -------
        Comms
            This session.

        Raises
        ------
        BackendUnavailableError
            If a worker cannot run the backend, or ``raft_handle`` is True and no pylibraft handle
            can be made.
        CommsError
            If the session cannot be formed for another reason.

        Warns
        -----
        RuntimeWarning
            If ``raft_handle`` is None, and a worker has pylibraft but the handles cannot be made.
        """
        before = self.generation, self.status in ("live", "broken")
        super().init(workers)
        if before != (self.generation, True):
            try:
                self._open_bridge()
            except BaseException:
                self.destroy()
                raise
        return self

    def recover(self, workers: Iterable[Hashable] | None = None) -> Self:
        """Form the session again, as after the loss of a worker, with new pylibraft handles.

        Parameters
        ----------
        workers : iterable of str, optional
            The workers to use, as for ``ccl_session.Comms.recover``.

        Returns
        -------
        Comms
            This session.

        Raises
        ------
        BackendUnavailableError
            If a worker cannot run the backend, or ``raft_handle`` is True and no pylibraft handle
            can be made.
        CommsError
            If the session cannot be formed for another reason.

        Warns
        -----
        RuntimeWarning
            If ``raft_handle`` is None, and a worker has pylibraft but the handles cannot be made.
        """
        super().recover(workers)
        self._open_bridge()
        return self

    def _open_bridge(self) -> None:
        with_raft = self._wants_bridge in (None, True)
        if with_raft:
            obstacle, is_installed = _bridge.find_obstacle(self)
            if obstacle and self._wants_bridge:
                raise ccl_session.BackendUnavailableError(obstacle)
            if obstacle and is_installed:
                warn(obstacle, RuntimeWarning)
            with_raft = not obstacle
        _bridge.open_on_ranks(self, with_raft, self.verbose)


def get_raft_comm_state(
    sessionId: bytes | str, state_object: Worker | None = None, dask_worker: Worker | None = None
) -> MutableMapping[str, Any]:
    """Return this worker's state for a session, in the form that raft-dask uses.

    Parameters
    ----------
    sessionId : bytes or str
        The session's ``sessionId``.
    state_object : distributed.Worker, optional
        The worker, under raft-dask's name for the argument. A task or a job may leave it out.
    dask_worker : distributed.Worker, optional
        The worker, as ``Client.run`` passes it. It is used if ``state_object`` is not given.

    Returns
    -------
    MutableMapping
        It has "handle" as ``local_handle`` returns it, the rank as "wid", and the number of ranks
        as "nworkers". The caller may store other keys in it.

    Raises
    ------
    TypeError
        If ``sessionId`` is not bytes or a string, or the worker is not a ``Worker``.
    SessionClosedError
        If this worker is not a member of such a session.
    """
    if not isinstance(sessionId, bytes | str):
        raise TypeError(f"sessionId must be a session's sessionId, not {sessionId!r}")
    worker = dask_worker if state_object is None else state_object
    if not isinstance(worker, Worker | None):
        raise TypeError(f"only workers hold a session's state, not {worker!r}")
    return _bridge.state_of(ccl_session.local_handle(sessionId, worker))


def local_handle(sessionId: bytes | str, dask_worker: Worker | None = None) -> Any:
    """Return this worker's handle for a session.

    Don't keep a pylibraft handle between jobs. After a failed job, all ranks must call this again.

    Parameters
    ----------
    sessionId : bytes or str
        The session's ``sessionId``.
    dask_worker : distributed.Worker, optional
        The worker, as ``Client.run`` passes it. A task or a job may leave it out.

    Returns
    -------
    pylibraft.common.handle.Handle or ccl_session.Handle
        A pylibraft handle if the session has those, and else the rank's own handle.

    Raises
    ------
    SessionClosedError
        If this worker is not a member of such a session.
    """
    return get_raft_comm_state(sessionId, dask_worker)["handle"]
