"""``cugraph.dask.comms.comms``'s names: one session for the whole process, and its getters."""

from __future__ import annotations

import functools
import importlib
import importlib.util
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
    """Makes the process's session on the current client, or adopts the live ``comms``.

    Without ``prows`` and ``pcols``, the grid is the squarest: tall for ``partition_type`` 1, and
    wide for any other. Further settings come from ``dask.config``, or with ``comms``.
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
    """Frees the session, if there is one."""
    global _comms
    comms, _comms = _comms, None
    if comms is not None:
        comms.destroy()


def is_initialized() -> bool:
    return _comms is not None


def get_comms() -> ccl_session.Comms | None:
    """The session, which ``ccl_session.graph`` and ``ccl_session.ml`` take too."""
    return _comms


def get_workers() -> list[str] | None:
    """The members' addresses, in rank order."""
    return None if _comms is None else _comms.worker_addresses


def get_session_id() -> bytes | None:
    return None if _comms is None else _comms.sessionId


def get_2D_partition() -> tuple[int, int, int] | None:
    """``(prows, pcols, partition_type)``"""
    return None if _comms is None else (*_comms.shape, _partition_type)


def rank_to_worker(client: Client | None = None) -> dict[int, str]:
    """Each rank's address. The session knows them, so ``client`` is not asked."""
    if (workers := get_workers()) is None:
        raise ccl_session.SessionClosedError("there is no session; call initialize() first")
    return dict(enumerate(workers))


def get_n_workers(sID: bytes | None = None, dask_worker: Worker | None = None) -> int:
    """On a worker, the ranks of session ``sID``. On the client, its members or else all workers."""
    if sID is not None:
        return int(raft.get_raft_comm_state(sID, dask_worker)["nworkers"])
    return len(get_workers() or default_client().nthreads())


def get_handle(sID: bytes, dask_worker: Worker | None = None) -> Any:
    """On a worker: as ``compat.raft.local_handle``."""
    return raft.local_handle(sID, dask_worker)


def get_worker_id(sID: bytes, dask_worker: Worker | None = None) -> int:
    """On a worker: its rank."""
    return int(raft.get_raft_comm_state(sID, dask_worker)["wid"])


@functools.cache
def get_default_handle() -> Any:
    """A pylibraft ``Handle`` for one GPU, without communicators."""
    try:
        from pylibraft.common.handle import Handle
    except ImportError as error:
        raise ccl_session.BackendUnavailableError(f"{error}; install pylibraft") from None
    return Handle()


def _short_side() -> int:
    size = dask.config.get("ccl-session.n-workers") or get_n_workers()
    return max((side for side in range(1, math.isqrt(size) + 1) if size % side == 0), default=1)


def _add_subcommunicators(handle: ccl_session.Handle) -> None:
    bridge = _bridge.state_of(handle).bridge
    # Splitting is collective, so it is for all ranks or none.
    if bridge and handle.world.allreduce(
        int(bool(importlib.util.find_spec("pylibcugraph"))), "min"
    ):
        bridge.add_hook(_split_as_cugraph_does)


def _split_as_cugraph_does(raft_handle: Any, handle: ccl_session.Handle) -> None:
    importlib.import_module("pylibcugraph.comms").init_subcomms(raft_handle, handle.shape[1])
