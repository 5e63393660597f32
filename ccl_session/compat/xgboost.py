"""Starts XGBoost's own communicator on the ranks of a job."""

from __future__ import annotations

import contextlib
import contextvars
import numbers
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

import numpy as np
from distributed import get_worker
from distributed.comm import get_address_host

from ccl_session import CommsError, Handle

__all__ = ["with_communicator"]

_T = TypeVar("_T")
#: How long a rank waits for the others to report a failure, or to leave the tracker.
_GRACE_SECONDS = 2
#: How long a failed job waits for its thread to leave XGBoost. Peers wait longer for its report.
_LEAVE_SECONDS = _GRACE_SECONDS / 2
#: XGBoost has one type of error. Those of its communicator name this source file.
_COMMUNICATION_ERROR = "collective/result.cc"
#: Unlike the others of those, this one does not follow from another rank's error.
_TIMEOUT_ERROR = "Poll timeout"


def with_communicator(handle: Handle, function: Callable[[], _T], *, timeout: int = 600) -> _T:
    """Call a function in which XGBoost trains one model on the data of all ranks.

    All ranks of a job must make this call. XGBoost communicates through sockets of its own, with
    the same rank numbers as the session. The function runs in a new thread, because a call of
    XGBoost may never return once a peer has gone. If the job fails, it ends without that thread.

    Parameters
    ----------
    handle : Handle
        The job's handle.
    function : callable
        Takes no arguments. It must call XGBoost from the thread in which it runs.
    timeout : int, default 600
        The seconds for which one of XGBoost's calls waits for a silent rank.

    Returns
    -------
    object
        What the function returns.

    Raises
    ------
    ImportError
        If XGBoost is not installed.
    ValueError
        If ``timeout`` is not a positive integer.
    CommsError
        If no job is running, or this thread has a communicator of XGBoost already.

    Examples
    --------
    >>> from ccl_session.compat.xgboost import with_communicator
    >>> def job(handle):
    ...     import xgboost
    ...     return with_communicator(handle, xgboost.collective.get_rank)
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
    aborted: Future[None] = Future()

    def stop_tracker() -> None:
        with contextlib.suppress(IndexError, XGBoostError):
            tracker = trackers.pop()
            with contextlib.suppress(XGBoostError):
                tracker.wait_for(_GRACE_SECONDS)
            tracker.free()

    handle.on_abort(lambda: aborted.set_result(None))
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
    # The current GPU is a property of each thread.
    device = contextlib.nullcontext() if handle.xp is np else handle.xp.cuda.Device()
    outcome: Future[_T] = Future()

    def join_and_call() -> None:
        try:
            with device:
                collective.CommunicatorContext(**address, **options).__enter__()
                result = function()
                collective.finalize()
        except BaseException as error:
            outcome.set_exception(error)
            # This closes the rank's sockets, which frees the others.
            with contextlib.suppress(XGBoostError):
                collective.finalize()
        else:
            outcome.set_result(result)

    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=(join_and_call,), name="XGBoost", daemon=True)
    thread.start()
    wait([outcome, aborted], return_when=FIRST_COMPLETED)
    thread.join(_LEAVE_SECONDS)
    if not aborted.done() and (error := outcome.exception()) is not None:
        text = str(error) if isinstance(error, XGBoostError) else ""
        if _COMMUNICATION_ERROR in text and _TIMEOUT_ERROR not in text:
            wait([aborted], _GRACE_SECONDS)  # The job's first error should be the cause of this.
        raise error
    handle.world.barrier()  # Raises if the job was aborted.
    stop_tracker()
    return outcome.result()
