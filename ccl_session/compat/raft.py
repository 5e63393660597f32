"""``raft_dask.common``'s names, on a session of ccl_session."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, MutableMapping
from typing import Any, Self

from distributed import Client, Worker

import ccl_session
from ccl_session.compat import _bridge

__all__ = ["Comms", "get_raft_comm_state", "local_handle"]


class Comms(ccl_session.Comms):
    """A ``ccl_session.Comms`` that takes raft-dask's arguments, in raft-dask's order.

    Parameters
    ----------
    raft_handle
        Whether ``local_handle`` gives a pylibraft ``Handle`` instead of ours. By default it does
        if the backend is NCCL and the workers have pylibraft and raft-dask. That takes a fourth,
        blocking communicator, in whose calls nothing bounds a wait.
    **settings
        Other arguments of ``ccl_session.Comms``.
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
        """Builds the communicators, and the pylibraft handles if they are due. All or nothing."""
        before = self.generation, self.nccl_initialized
        super().init(workers)
        if before != (self.generation, True):
            try:
                self._open_bridge()
            except BaseException:
                self.destroy()
                raise
        return self

    def recover(self, workers: Iterable[Hashable] | None = None) -> Self:
        """Forms the session again, with new pylibraft handles."""
        super().recover(workers)
        self._open_bridge()
        return self

    def _open_bridge(self) -> None:
        required = self._wants_bridge
        if self.backend != "nccl" and required:
            raise ccl_session.BackendUnavailableError(
                f"raft_handle=True needs the nccl backend, but this session has {self.backend}"
            )
        if self.backend != "nccl" or not (required or required is None):
            return
        installed, problems = zip(*self.run(_bridge.probe), strict=True)
        reasons = [
            f"on {worker}, {problem}"
            for worker, problem in zip(self.worker_addresses, problems, strict=True)
            if problem
        ]
        if not reasons:
            self.options(name="raft-handle").run(_bridge.open_bridge, self.verbose, self.comms_p2p)
            return
        message = "\n".join(["no pylibraft Handle can be made:", *reasons])
        if required:
            raise ccl_session.BackendUnavailableError(message)
        if any(installed):
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def get_raft_comm_state(
    sessionId: bytes | str, state_object: Worker | None = None, dask_worker: Worker | None = None
) -> MutableMapping[str, Any]:
    """This worker's "handle", its rank "wid" and "nworkers". Other keys are the caller's.

    In a task or a job, the worker may be left out. An unknown session is an error.
    """
    if not isinstance(sessionId, bytes | str):
        raise TypeError(f"sessionId must be a session's sessionId, not {sessionId!r}")
    worker = dask_worker if state_object is None else state_object
    if not isinstance(worker, Worker | None):
        raise TypeError(f"only workers hold a session's state, not {worker!r}")
    return _bridge.state_of(ccl_session.local_handle(sessionId, worker))


def local_handle(sessionId: bytes | str, dask_worker: Worker | None = None) -> Any:
    """This worker's pylibraft ``Handle`` if the session has them, or else its own ``Handle``."""
    return get_raft_comm_state(sessionId, dask_worker)["handle"]
