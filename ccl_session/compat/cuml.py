"""Makes cuML's Dask estimators use a live session, instead of building one for each fit."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import ccl_session
from ccl_session._common.validation import check_comms, check_synchronous
from ccl_session._warnings import warn
from ccl_session.compat import _bridge

__all__ = ["use_session"]


@contextlib.contextmanager
def use_session(comms: ccl_session.Comms) -> Iterator[None]:
    """Within this context, the ``cuml.dask`` estimators that this thread fits use a session.

    A fit can use it only if its data is on exactly the session's workers, and if the session has
    the ``comms_p2p`` and ``streams_per_handle`` that the estimator asks for. Any other fit builds
    raft-dask's own communicator, as it would outside the context.

    Parameters
    ----------
    comms : ccl_session.Comms
        A live session on NCCL. It gets pylibraft handles if it has none, and it stays open.

    Yields
    ------
    None
        Nothing.

    Raises
    ------
    BackendUnavailableError
        If the backend is not NCCL, or a worker lacks pylibraft or raft-dask.
    ImportError
        If this process cannot import ``cuml.dask``.
    TypeError
        If ``comms`` is not a session, or its client is asynchronous.

    Warns
    -----
    RuntimeWarning
        If a fit cannot use the session. The message says why.
    """
    check_synchronous(check_comms(comms), "use_session")
    importlib.import_module("cuml.dask")
    lender = _Lender(comms)
    # Each of these modules has imported raft-dask's class under its own name for it.
    originals = {
        module: vars(module)["Comms"]
        for name, module in list(sys.modules.items())
        if name.startswith("cuml.dask.") and "Comms" in getattr(module, "__dict__", ())
    }
    replacements = {module: partial(lender.new_comms, kind) for module, kind in originals.items()}
    for module, replacement in replacements.items():
        vars(module)["Comms"] = replacement
    try:
        yield
    except KeyboardInterrupt:
        lender.is_in_use = False  # A job would wait for the tasks of the interrupted fit.
        raise
    finally:
        lender.thread = None
        for module, replacement in replacements.items():
            if vars(module)["Comms"] is replacement:
                vars(module)["Comms"] = originals[module]
        lender.clean_up()


class _FitFailedError(Exception):
    pass


def _fail(handle: ccl_session.Handle) -> None:
    raise _FitFailedError


class _Lender:
    """Hands one session to one fit after another, for the thread that entered the context."""

    def __init__(self, comms: ccl_session.Comms) -> None:
        self.comms = comms
        self.thread: threading.Thread | None = threading.current_thread()
        #: Whether a fit has begun and not succeeded. Most estimators skip ``destroy`` on an error.
        self.is_in_use = False
        if obstacle := _bridge.find_obstacle(comms)[0]:
            raise ccl_session.BackendUnavailableError(obstacle)
        self.streams = self.prepare()

    def new_comms(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not self.thread:
            return original(*args, **kwargs)
        return _BorrowedComms(self, original(*args, **kwargs))

    def prepare(self) -> int:
        """Wait for earlier jobs, and renew any handles that a rebuild or ``recover`` has ended."""
        self.clean_up()
        return _bridge.open_on_ranks(self.comms, with_raft=True)

    def clean_up(self) -> None:
        """After a failed fit the ranks may be out of step. A failed job has them rebuild."""
        if self.is_in_use:
            self.is_in_use = False
            with contextlib.suppress(_FitFailedError, ccl_session.CommsError):
                self.comms.options(name="cuml-rebuild").run(_fail)

    def obstacle(self, own: Any, workers: set[str]) -> str | None:
        """Return why the session cannot replace raft-dask's object ``own``, if it cannot."""
        members = set(self.comms.worker_addresses)
        if workers != members:
            return (
                f"its data must be on exactly the session's workers, but {len(members - workers)} "
                f"member(s) have none and {len(workers - members)} other worker(s) have some"
            )
        if own.comms_p2p and not self.comms.ucx_initialized:
            return "it needs a session with comms_p2p=True"
        if own.streams_per_handle > self.streams:
            return f"it needs a session with streams_per_handle={own.streams_per_handle}"
        return None


class _BorrowedComms:
    """What cuML gets for ``Comms(...)``. Only ``init`` can tell whether the session fits."""

    def __init__(self, lender: _Lender, own: Any) -> None:
        self._lender, self._own, self._chosen = lender, own, own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen, name)

    def init(self, workers: Iterable[str] | None = None) -> None:
        lender, listed = self._lender, None if workers is None else list(workers)
        wanted = lender.comms.client.nthreads() if listed is None else listed
        if obstacle := lender.obstacle(self._own, set(wanted)):
            warn(f"cuML builds its own communicator for this fit: {obstacle}", RuntimeWarning)
            self._own.init(workers=listed)
            return
        lender.prepare()
        self._chosen, lender.is_in_use = lender.comms, True
        self._earlier_error = sys.exception()

    def destroy(self) -> None:
        if self._chosen is not self._own:
            # Some estimators call this in a finally clause.
            self._lender.is_in_use = sys.exception() is not self._earlier_error
        elif hasattr(self._own, "worker_addresses"):  # It has that from the start of its init.
            self._own.destroy()
