"""Starts XGBoost's own communicator on the ranks of a job."""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from distributed import get_worker
from distributed.comm import get_address_host

from ccl_session import CommsError, Handle

__all__ = ["communicator"]

#: How long a rank waits for the others to report a failure, or to leave the tracker.
_GRACE_SECONDS = 2
#: XGBoost has one type of error. Those of its communicator name this source file.
_COMMUNICATION_ERROR = "collective/result.cc"


@contextlib.contextmanager
def communicator(handle: Handle, *, timeout: int = 600) -> Iterator[None]:
    """Within this context, XGBoost trains one model on the data of all ranks.

    All ranks of a job must enter it. XGBoost communicates through sockets of its own, with the same
    rank numbers as the session. If a rank raises or dies, the others leave XGBoost's calls too.

    Parameters
    ----------
    handle : Handle
        The job's handle. XGBoost must be called from the thread that enters the context.
    timeout : int, default 600
        The seconds for which one of XGBoost's calls waits for a silent rank.

    Yields
    ------
    None
        Nothing.

    Raises
    ------
    ImportError
        If XGBoost is not installed.
    ValueError
        If ``timeout`` is not a positive integer.
    CommsError
        If no job is running, or this thread is in such a context already.

    Examples
    --------
    >>> from ccl_session.compat.xgboost import communicator
    >>> def job(handle):
    ...     import xgboost
    ...     with communicator(handle):
    ...         return xgboost.collective.get_rank()
    >>> comms.run(job)
    [0, 1, 2, 3]
    """
    from xgboost import collective
    from xgboost.core import XGBoostError
    from xgboost.tracker import RabitTracker

    if not isinstance(timeout, numbers.Integral) or timeout < 1:
        raise ValueError(f"timeout must be a positive number of whole seconds, not {timeout!r}")
    if collective.is_distributed():
        raise CommsError("XGBoost has a communicator in this thread already")
    # Whichever thread takes the tracker from here is the one that stops it.
    trackers: deque[Any] = deque()
    aborted = threading.Event()

    def stop_tracker() -> None:
        with contextlib.suppress(IndexError, XGBoostError):
            tracker = trackers.pop()
            with contextlib.suppress(XGBoostError):
                tracker.wait_for(_GRACE_SECONDS)
            tracker.free()

    handle.on_abort(aborted.set)
    handle.on_abort(stop_tracker)  # This ends the wait for a rank that never joins.
    address = None
    if handle.rank == 0:
        host = get_address_host(get_worker().address)
        tracker = RabitTracker(handle.size, host, sortby="task", timeout=int(timeout))
        tracker.start()
        address = tracker.worker_args()
        trackers.append(tracker)
    # Unlike a broadcast, this waits for all ranks, and does so where an abort can end the wait.
    address = handle.world.allgather_object(address)[0]
    # The tracker sorts the IDs as text. It is listening by now, so a retry would only delay errors.
    options = {"dmlc_task_id": f"{handle.rank:09}", "dmlc_timeout": int(timeout), "dmlc_retry": 1}
    try:
        collective.CommunicatorContext(**address, **options).__enter__()
        yield
    except BaseException as error:
        # This closes the rank's sockets, which frees the others.
        with contextlib.suppress(XGBoostError):
            collective.finalize()
        if isinstance(error, XGBoostError) and _COMMUNICATION_ERROR in str(error):
            aborted.wait(_GRACE_SECONDS)  # The job's first error should be the cause of this one.
        raise
    collective.finalize()
    handle.world.barrier()
    stop_tracker()
