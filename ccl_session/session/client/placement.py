"""How data becomes Shards: ``distribute`` and ``collect``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dask.base import is_dask_collection
from distributed import Future, futures_of

from ccl_session.collectives.handle import Handle
from ccl_session.session import rows
from ccl_session.session.client.layout import RowLayout
from ccl_session.session.client.partitions import describe_partitions
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.shards import (
    DaskSource,
    PartitionSlice,
    Shards,
    local_shards,
    partitions_of,
    place,
    slices_by_rank,
)
from ccl_session.session.client.sync import FutureGenerator
from ccl_session.session.payload import PerRank


def distribute(
    new_shards: Callable[[], Shards], proxy: SessionProxy, data: Any, like: Shards | None
) -> FutureGenerator[Shards]:
    """Do the work of ``Comms.distribute``. ``new_shards`` makes empty Shards of the session."""
    proxy.require_open()
    layout = _layout_of(proxy, like)
    if isinstance(data, Shards):
        if data._proxy is proxy and layout in (None, data._current_layout()):
            return data
        data = data.to_dask()
    if is_dask_collection(data):
        return (yield from _from_dask(new_shards, proxy, _with_whole_rows(data), like))
    data = np.asarray(data) if isinstance(data, list | tuple | range) else data
    data = data.tocsr() if rows.is_sparse(data) else data
    length, meta = rows.describe(data, "data")
    _require_length(layout, length)
    layout = layout or RowLayout.even(len(proxy.require_info().workers), length)
    slices = PerRank(
        [PartitionSlice(rows.take(data, a, b), b - a, 0, b - a) for a, b in spans]
        for spans in layout.spans()
    )
    return (yield from _fill(new_shards(), layout, meta, slices))


def _from_dask(
    new_shards: Callable[[], Shards], proxy: SessionProxy, data: Any, like: Shards | None
) -> FutureGenerator[Shards]:
    is_persisted = bool(futures_of(data))
    parts = partitions_of(proxy.client, data)
    described = yield from describe_partitions(proxy, parts)
    # The ranks are looked up only now, as the session may have been recovered meanwhile.
    shards, layout = new_shards(), _layout_of(proxy, like)
    lengths = [part.length for part in described]
    _require_length(layout, sum(lengths))
    ranks = {worker: rank for rank, worker in enumerate(proxy.require_info().workers)}
    holding_ranks = [[ranks[w] for w in part.holders if w in ranks] for part in described]
    layout = layout or RowLayout.by_locality(len(ranks), lengths, holding_ranks, stay=is_persisted)
    meta = rows.common_meta([(part.length, part.meta) for part in described], "the partitions")
    shards._source = DaskSource(data, lengths, [part.fingerprint for part in described])
    if layout.lengths == tuple(lengths):
        shards._divisions = getattr(data, "divisions", None)
    return (yield from _fill(shards, layout, meta, slices_by_rank(parts, lengths, layout)))


def _fill(
    shards: Shards, layout: RowLayout, meta: rows.Rows, slices: PerRank
) -> FutureGenerator[Shards]:
    yield from shards._launcher("distribute")._run(place, shards._key, meta, slices)
    shards._layout, shards._meta = layout, meta
    return shards


def collect(
    new_shards: Callable[[], Shards],
    proxy: SessionProxy,
    futures: Sequence[Future[Any]],
    like: Shards | None,
) -> Shards:
    """Do the work of ``Comms.collect``."""
    size, futures = len(proxy.require_open().workers), list(futures)
    if not all(isinstance(future, Future) for future in futures):
        raise TypeError("futures must be the list of futures that submit returned")
    if len(futures) != size:
        raise ValueError(f"futures has {len(futures)} entries for {size} ranks")
    layout = _layout_of(proxy, like)
    shards = new_shards()
    collecting = _take_results(shards, futures, layout, like._divisions if like else None)
    if proxy.client.asynchronous:
        shards._collecting = collecting
    else:
        proxy.sync(collecting)
    return shards


def _take_results(
    shards: Shards, futures: list[Future[Any]], layout: RowLayout | None, divisions: Any
) -> FutureGenerator[Shards]:
    bounds = PerRank(_bounds(layout, divisions, len(futures)))
    launcher = shards._launcher("collect")
    answers = yield from launcher._run(_keep_result, shards._key, PerRank(futures), bounds)
    counts = [length for length, _, _ in answers]
    if layout is not None and counts != layout.counts:
        raise ValueError(f"the results have {counts} rows by rank, but like has {layout.counts}")
    shards._meta = rows.common_meta([answer[:2] for answer in answers], "the ranks' results")
    if not all(rows.is_of_type(meta, shards._meta) for _, meta, _ in answers):
        yield from launcher._run(_conform, shards._key, shards._meta)
    shards._layout, shards._futures = layout or RowLayout.one_chunk_each(counts), futures
    if all(in_bounds for _, _, in_bounds in answers):
        shards._divisions = divisions
    return shards


def _bounds(
    layout: RowLayout | None, divisions: Any, size: int
) -> list[list[tuple[Any, ...]] | None]:
    """Return, by rank, the index range that each chunk must stay in for the divisions to hold."""
    if layout is None or not divisions or divisions[0] is None:
        return [None] * size
    bounds: list[Any] = [[] for _ in range(size)]
    for chunk, (rank, start, stop) in enumerate(layout.local_spans()):
        is_last = chunk == len(layout.lengths) - 1
        bounds[rank].append((start, stop, divisions[chunk], divisions[chunk + 1], is_last))
    return bounds


def _keep_result(handle: Handle, key: str, result: Any, bounds: Any) -> tuple[int, rows.Rows, bool]:
    length, meta = rows.describe(result, "a result to collect")
    local_shards()[key] = result
    if bounds is None or not rows.is_frame(result):
        return length, meta, False
    try:
        indexes = ((result.index[start:stop], *rest) for start, stop, *rest in bounds)
        in_bounds = all(
            ((low <= index) & ((index <= high) if is_last else (index < high))).all()
            for index, low, high, is_last in indexes
        )
    except TypeError:
        in_bounds = False
    return length, meta, bool(in_bounds)


def _conform(handle: Handle, key: str, meta: rows.Rows) -> None:
    local_shards()[key] = rows.assemble(meta, [local_shards()[key]])


def _layout_of(proxy: SessionProxy, like: Shards | None) -> RowLayout | None:
    if like is None:
        return None
    if not isinstance(like, Shards):
        raise TypeError(f"like must be Shards, not {type(like).__name__}")
    if like._proxy is not proxy:
        raise ValueError("like must be Shards of the same session")
    return like._current_layout()


def _require_length(layout: RowLayout | None, length: int) -> None:
    if layout is not None and layout.rows != length:
        raise ValueError(f"data has {length} rows, but like has {layout.rows}")


def _with_whole_rows(collection: Any) -> Any:
    if hasattr(collection, "divisions") and getattr(collection, "ndim", 0) > 0:
        return collection
    if not getattr(collection, "chunks", None):
        raise TypeError(
            f"data must be a Dask array or frame with rows, not {type(collection).__name__}"
        )
    split = {axis: -1 for axis in range(1, collection.ndim) if collection.numblocks[axis] > 1}
    return collection.rechunk(split) if split else collection
