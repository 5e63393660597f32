"""The names of ``cugraph.dask.comms.comms``: one session for the process, and its getters."""

from __future__ import annotations

import functools
import math
from contextlib import ExitStack
from typing import Any

import dask
from distributed import Client, Worker, default_client

import ccl_session
from ccl_session.compat import _bridge, raft

__all__ = [
    "destroy",
    "get_2D_partition",
    "get_comms",
    "get_default_handle",
    "get_handle",
    "get_n_workers",
    "get_session_id",
    "get_worker_id",
    "get_workers",
    "initialize",
    "is_initialized",
    "rank_to_worker",
]

_comms: ccl_session.Comms | None = None
_partition_type = 1


def initialize(
    comms: ccl_session.Comms | None = None,
    p2p: bool = False,
    prows: int | None = None,
    pcols: int | None = None,
    partition_type: int = 1,
) -> None:
    """Start the process's session on the current client, or adopt a live one.

    Further settings come from ``dask.config``, or from the session that is adopted.

    Parameters
    ----------
    comms : ccl_session.Comms, optional
        A live session to adopt. By default a new ``compat.raft.Comms`` is started.
    p2p : bool, default False
        The ``comms_p2p`` setting of a new session.
    prows : int, optional
        The number of rows in the grid of ranks.
    pcols : int, optional
        The number of columns in the grid. If neither is given, the grid is the squarest possible.
    partition_type : int, default 1
        The orientation of that default grid: tall for 1, and wide for any other value.

    Raises
    ------
    CommsError
        If the process has a session already, or a new one cannot be started.
    TypeError
        If ``comms`` is not a session.
    ValueError
        If ``prows`` or ``pcols`` doesn't fit the number of workers, or the grid of ``comms``.

    Examples
    --------
    >>> import ccl_session.compat.cugraph as Comms
    >>> Comms.initialize(prows=2)
    >>> Comms.get_2D_partition()
    (2, 2, 1)
    >>> Comms.destroy()
    """
    global _comms, _partition_type
    if is_initialized():
        raise ccl_session.CommsError("the session is initialized already; call destroy() first")
    if not isinstance(comms, ccl_session.Comms | None):
        raise TypeError(f"comms must be a Comms of ccl_session or compat.raft, not {comms!r}")
    with ExitStack() as undo:
        if comms is None:
            if prows is None and pcols is None and partition_type != 1:
                prows = _short_side()
            comms = undo.enter_context(raft.Comms(p2p, prows=prows, pcols=pcols))
        if prows not in (None, comms.shape[0]) or pcols not in (None, comms.shape[1]):
            raise ValueError(f"{prows=} and {pcols=}, but comms has the grid {comms.shape}")
        comms.options(name="cugraph-subcomms").run(_add_subcommunicators)
        undo.pop_all()
    _comms, _partition_type = comms, partition_type


def destroy() -> None:
    """Destroy the process's session, even an adopted one. Without a session, do nothing."""
    global _comms
    comms, _comms = _comms, None
    if comms is not None:
        comms.destroy()


def is_initialized() -> bool:
    """Return whether the process has a session.

    Returns
    -------
    bool
        True between ``initialize`` and ``destroy``.
    """
    return _comms is not None


def get_comms() -> ccl_session.Comms | None:
    """Return the process's session, which ``ccl_session.graph`` and ``ccl_session.ml`` accept.

    Returns
    -------
    ccl_session.Comms or None
        The session, or None if there is none.
    """
    return _comms


def get_workers() -> list[str] | None:
    """Return the addresses of the session's workers.

    Returns
    -------
    list of str or None
        The addresses in rank order, or None if there is no session.
    """
    return None if _comms is None else _comms.worker_addresses


def get_session_id() -> bytes | None:
    """Return the ID by which tasks on the workers find the session.

    Returns
    -------
    bytes or None
        The session's ``sessionId``, or None if there is no session.
    """
    return None if _comms is None else _comms.sessionId


def get_2D_partition() -> tuple[int, int, int] | None:
    """Return the shape of the session's grid.

    Returns
    -------
    tuple of int or None
        ``(prows, pcols, partition_type)``, or None if there is no session.
    """
    return None if _comms is None else (*_comms.shape, _partition_type)


def rank_to_worker(client: Client | None = None) -> dict[int, str]:
    """Map each rank to its worker's address.

    Parameters
    ----------
    client : distributed.Client, optional
        Ignored, because the session knows its workers.

    Returns
    -------
    dict of int to str
        The address of each rank.

    Raises
    ------
    SessionClosedError
        If there is no session.
    """
    if (workers := get_workers()) is None:
        raise ccl_session.SessionClosedError("there is no session; call initialize() first")
    return dict(enumerate(workers))


def get_n_workers(sID: bytes | None = None, dask_worker: Worker | None = None) -> int:
    """Return the number of workers, on the client or on a worker.

    Parameters
    ----------
    sID : bytes, optional
        The session's ID. Give it on a worker, and leave it out on the client.
    dask_worker : distributed.Worker, optional
        The worker, as ``Client.run`` passes it. A task or a job may leave it out.

    Returns
    -------
    int
        The number of ranks. On a client without a session, the number of workers in the cluster.

    Raises
    ------
    SessionClosedError
        If ``sID`` is given, and this worker is not a member of such a session.
    """
    if sID is not None:
        return int(raft.get_raft_comm_state(sID, dask_worker)["nworkers"])
    return len(get_workers() or default_client().nthreads())


def get_handle(sID: bytes, dask_worker: Worker | None = None) -> Any:
    """Return this worker's handle for a session, as ``compat.raft.local_handle`` does.

    Parameters
    ----------
    sID : bytes
        The session's ID, from ``get_session_id``.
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
    return raft.local_handle(sID, dask_worker)


def get_worker_id(sID: bytes, dask_worker: Worker | None = None) -> int:
    """Return this worker's rank in a session.

    Parameters
    ----------
    sID : bytes
        The session's ID, from ``get_session_id``.
    dask_worker : distributed.Worker, optional
        The worker, as ``Client.run`` passes it. A task or a job may leave it out.

    Returns
    -------
    int
        The rank.

    Raises
    ------
    SessionClosedError
        If this worker is not a member of such a session.
    """
    return int(raft.get_raft_comm_state(sID, dask_worker)["wid"])


@functools.cache
def get_default_handle() -> Any:
    """Return a pylibraft handle for one GPU, without communicators.

    Returns
    -------
    pylibraft.common.handle.Handle
        The same handle on every call in this process.

    Raises
    ------
    BackendUnavailableError
        If pylibraft cannot be imported.
    """
    try:
        from pylibraft.common.handle import Handle
    except ImportError as error:
        raise ccl_session.BackendUnavailableError(f"{error}; install pylibraft") from None
    return Handle()


def _short_side() -> int:
    size = dask.config.get("ccl-session.n-workers") or get_n_workers()
    return max((side for side in range(1, math.isqrt(size) + 1) if size % side == 0), default=1)


def _add_subcommunicators(handle: ccl_session.Handle) -> None:
    if bridge := _bridge.state_of(handle).bridge:
        bridge.add_subcommunicators("pylibcugraph")
