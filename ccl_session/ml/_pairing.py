"""Keeps the rows of X, y and weights paired when they come from the same Dask tasks.

A shuffle or merge orders its rows anew each time that it is computed, so it must run only once.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import pandas as pd

from ccl_session import Comms
from ccl_session.ml._input import computed


def started_together(comms: Comms | None, *data: Any) -> list[Any]:
    """``data``, with the collections that share tasks persisted, if there is a session to use."""
    if not isinstance(comms, Comms) or comms.status != "live" or comms.client.asynchronous:
        return list(data)
    return _together(comms.client.persist, data)


def computed_together(*data: Any) -> list[Any]:
    """``data`` in this process."""
    return list(map(computed, _together(lambda group: dask.compute(*group), data)))


def _together(start: Callable[[list[Any]], Sequence[Any]], data: Sequence[Any]) -> list[Any]:
    results = dict(enumerate(data))
    # Dask optimises arrays and frames apart, even in one call.
    for kind in ("array", "frame"):
        group = {place: each for place, each in enumerate(data) if _kind_of(each) == kind}
        if len(group) > 1 and _share_tasks(*group.values()):
            results.update(zip(group, start(list(map(_renamed, group.values()))), strict=True))
    return list(results.values())


def _kind_of(data: Any) -> str | None:
    if isinstance(data, da.Array):
        return "array"
    has_rows = isinstance(getattr(data, "_meta", None), pd.DataFrame | pd.Series | pd.Index)
    return "frame" if has_rows else None


def _share_tasks(*collections: Any) -> bool:
    keys = [set(each.__dask_graph__()) for each in collections]
    return len(set().union(*keys)) < sum(map(len, keys))


def _renamed(collection: Any) -> Any:
    """Under its own keys, one of them could be taken from an earlier call that is being freed."""
    token = uuid.uuid4().hex
    if isinstance(collection, da.Array):
        return collection.map_blocks(_paired, token, meta=collection._meta)
    return collection.map_partitions(_paired, token, meta=collection._meta, enforce_metadata=False)


def _paired(part: Any, token: str) -> Any:
    return part
