"""Communicators for tightly coupled work on Dask: built once, and reused by every job."""

from __future__ import annotations

import importlib
from types import ModuleType

from ccl_session.collectives.channels import ANY_SOURCE, ANY_TAG
from ccl_session.collectives.checkpoint import Checkpoint
from ccl_session.collectives.communicator import Communicator
from ccl_session.collectives.handle import Handle
from ccl_session.collectives.mailbox import Status
from ccl_session.collectives.ops import ReduceOp
from ccl_session.collectives.progress import progress
from ccl_session.collectives.requests import Request, wait_all, wait_any
from ccl_session.errors import (
    BackendUnavailableError,
    CollectiveMismatchError,
    CommsError,
    CommsTimeoutError,
    SessionClosedError,
    StaleCommunicatorError,
    UnsupportedOpError,
    WorkerLostError,
)
from ccl_session.session.client.comms import Comms
from ccl_session.session.client.shards import Shards
from ccl_session.session.payload import PerRank
from ccl_session.session.worker.plugin import local_handle
from ccl_session.version import __version__

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "BackendUnavailableError",
    "Checkpoint",
    "CollectiveMismatchError",
    "Comms",
    "CommsError",
    "CommsTimeoutError",
    "Communicator",
    "Handle",
    "PerRank",
    "ReduceOp",
    "Request",
    "SessionClosedError",
    "Shards",
    "StaleCommunicatorError",
    "Status",
    "UnsupportedOpError",
    "WorkerLostError",
    "__version__",
    "local_handle",
    "progress",
    "wait_all",
    "wait_any",
]


def __getattr__(name: str) -> ModuleType:
    # These wait until they are asked for, as graph and ml load SciPy, pandas and scikit-learn.
    if name in ("graph", "ml", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
