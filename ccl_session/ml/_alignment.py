"""Keeps the rows of X, y and weights aligned when they come from the same Dask tasks.

A shuffle or merge may order its rows differently each time, so it must be computed only once.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import pandas as pd

from ccl_session import Comms
from ccl_session._tuning import persist_untuned
from ccl_session.ml._input import materialize


def persist_together(comms: Comms | None, *data: Any) -> list[Any]:
    """Return ``data``, with collections that share tasks persisted if the session is live."""
    if not isinstance(comms, Comms) or comms.status != "live" or comms.client.asynchronous:
        return list(data)
    return _together(partial(_persist, comms), data)


def _persist(comms: Comms, collections: list[Any]) -> Any:
    if isinstance(collections[0], da.Array):
        return comms.client.persist(collections)  # Untuned, each would get its own shared tasks.
    return persist_untuned(comms.client, collections)


def compute_together(*data: Any) -> list[Any]:
    """Return ``data`` in this process's memory, computing any shared tasks once."""
    return list(map(materialize, _together(lambda group: dask.compute(*group), data)))


def _together(start: Callable[[list[Any]], Sequence[Any]], data: Sequence[Any]) -> list[Any]:
    results = dict(enumerate(data))
    # Dask optimises arrays and frames apart, even in one call.
    for kind in ("array", "frame"):
        group = {position: each for position, each in enumerate(data) if _kind_of(each) == kind}
        if len(group) > 1 and _share_tasks(*group.values()):
            results.update(
                zip(group, start(list(map(_with_new_keys, group.values()))), strict=True)
            )
    return list(results.values())


def _kind_of(data: Any) -> str | None:
    if isinstance(data, da.Array):
        return "array"
    has_rows = isinstance(getattr(data, "_meta", None), pd.DataFrame | pd.Series | pd.Index)
    return "frame" if has_rows and dask.is_dask_collection(data) else None


def _share_tasks(*collections: Any) -> bool:
    keys = [set(each.__dask_graph__()) for each in collections]
    return len(set().union(*keys)) < sum(map(len, keys))


def _with_new_keys(collection: Any) -> Any:
    """Give a collection new keys, so that Dask can't reuse a result of an earlier call.

    That result may have another row order, and may be in the middle of being freed.
    """
    token = uuid.uuid4().hex
    if isinstance(collection, da.Array):
        return collection.map_blocks(_identity, token, meta=collection._meta)
    return collection.map_partitions(
        _identity, token, meta=collection._meta, enforce_metadata=False
    )


def _identity(part: Any, token: str) -> Any:
    return part
