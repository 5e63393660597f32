"""Names the inputs that Dask would wait for without end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from distributed import Scheduler

from ccl_session.errors import CommsTimeoutError
from ccl_session.session import dask_internals
from ccl_session.session.scheduler.worker_order import MOST_LISTED


def stranded_error(
    scheduler: Scheduler, keys: Iterable[Any], waited: float, timeout: float
) -> CommsTimeoutError | None:
    """Return an error if, while these tasks have waited, an input's workers stayed absent."""
    if waited <= timeout or not (found := dask_internals.stranded_input(scheduler, keys, timeout)):
        return None
    key, workers = found
    return CommsTimeoutError(
        f"the input {key!r} may be computed only on {', '.join(workers[:MOST_LISTED])}, and for "
        f"timeout={timeout:g} s the cluster has had no such worker. Persist or submit it with "
        "allow_other_workers=True, so that Dask can compute it elsewhere",
        [],
        [],
    )
