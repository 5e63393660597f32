"""Persisting Dask collections in the partitions that they declare."""

from __future__ import annotations

import threading
from typing import Any

import dask
from distributed import Client

_CONFIG_LOCK = threading.Lock()


def persist_untuned(client: Client, collections: Any) -> Any:
    """Do as ``Client.persist``, but merge no small files of a Parquet read.

    After such a merge, the partitions and divisions that a frame declares no longer hold.
    """
    # Without the lock, two threads could leave the setting turned off.
    with _CONFIG_LOCK, dask.config.set({"optimization.tune.active": False}):
        return client.persist(collections)
