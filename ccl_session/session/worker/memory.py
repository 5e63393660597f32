"""Accounts for a rank's memory, and refuses data that the worker has no room for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from time import monotonic
from types import ModuleType
from typing import Any

import dask
import psutil
from dask.utils import format_bytes
from distributed import Worker

from ccl_session.session.dask_internals import memory_limit
from ccl_session.session.holdings import OWNERS, Holdings, describe_holdings
from ccl_session.session.worker.sizes import memory_of

#: The owners of keys in ``Handle.state``, by how the key begins.
_STATE_OWNERS = {"graph-": "graphs", "model-": "models"}
#: Measuring everything again takes at most this share of the time.
_SHARE_OF_TIME = 0.02


class MemoryAccount:
    """Owns the measured sizes of a rank's Shards and state. Any thread may update it."""

    def __init__(self) -> None:
        self.holdings = _sum([])
        #: By the value's ID.
        self._sizes: dict[int, tuple[int, int]] = {}
        self._next_full_update = 0.0

    def update(
        self, shards: Mapping[str, Any], state: Mapping[Hashable, Any], fully: bool = False
    ) -> Holdings:
        """Measure what is new. Old values may have grown, so they are measured now and then."""
        started = monotonic()
        fully = fully or started >= self._next_full_update
        owned = [(key.rpartition("-")[0], value) for key, value in list(shards.items())]
        owned += [(_owner_of(key), value) for key, value in list(state.items())]
        known = {} if fully else self._sizes
        self._sizes = sizes = {id(v): known.get(id(v)) or memory_of(v) for _, v in owned}
        self.holdings = _sum((owner, *sizes[id(value)]) for owner, value in owned)
        if fully:
            self._next_full_update = started + (monotonic() - started) / _SHARE_OF_TIME
        return self.holdings


def process_memory() -> int:
    """Return the resident size of this process, by which Dask pauses and restarts a worker."""
    return int(psutil.Process().memory_info().rss)


def require_host_room(
    worker: Worker, nbytes: int, purpose: str, holdings: Holdings | None = None
) -> None:
    """Raise ``MemoryError`` if this much more would take the worker past Dask's terminate mark."""
    limit, fraction = memory_limit(worker), dask.config.get("distributed.worker.memory.terminate")
    if limit and fraction and (used := process_memory()) + nbytes > limit * fraction:
        held = f"This session holds {describe_holdings([holdings])} there. " if holdings else ""
        raise MemoryError(
            f"{purpose} needs {format_bytes(nbytes)} on worker {worker.address}, which "
            f"uses {format_bytes(used)} already, and which Dask terminates at "
            f"{format_bytes(int(limit * fraction))} ({fraction:.0%} of its memory limit of "
            f"{format_bytes(limit)}). {held}"
            "Close what is no longer needed, or use more or larger workers"
        )


def require_gpu_room(cupy: ModuleType, nbytes: int, holdings: Holdings) -> None:
    """Raise ``MemoryError`` if the current GPU has less than this much memory free."""
    pool, (free, total) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
    free += pool.free_bytes()
    if pool.get_limit():
        free = min(free, pool.get_limit() - pool.used_bytes())
    # Another allocator, such as RMM's, may have a pool or managed memory that is not seen here.
    if nbytes > free and cupy.cuda.get_allocator() == pool.malloc:
        raise MemoryError(
            f"placing the data needs {format_bytes(nbytes)} on a GPU that has "
            f"{format_bytes(free)} free, of {format_bytes(total)}. This session holds "
            f"{describe_holdings([holdings], 'gpu')} there. Close what is no longer needed, or "
            "use more GPUs"
        )


def _owner_of(key: Hashable) -> str:
    prefix = key[: key.find("-") + 1] if isinstance(key, str) else ""
    return _STATE_OWNERS.get(prefix, "state")


def _sum(sizes: Iterable[tuple[str, int, int]]) -> Holdings:
    holdings = Holdings(dict.fromkeys(OWNERS, 0), dict.fromkeys(OWNERS, 0))
    for owner, *nbytes in sizes:
        for by_owner, count in zip(holdings, nbytes, strict=True):
            by_owner[owner] = by_owner.get(owner, 0) + count
    return holdings
