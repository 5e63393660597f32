"""How data becomes Shards: ``distribute``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from dask.base import is_dask_collection
from distributed import futures_of

from ccl_session.session import rows
from ccl_session.session.client.dask_source import ClientSource, DaskSource, partitions_of, place
from ccl_session.session.client.exchange import keep_exchanged, plan_exchange
from ccl_session.session.client.layout import BlockLayout, Layout, LayoutName, RowLayout
from ccl_session.session.client.partitions import describe_partitions
from ccl_session.session.client.pieces import in_rows_of, metas_by_rank
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.room import (
    LEAST_CHECKED_BYTES,
    Chunk,
    Need,
    needs_by_rank,
    require_room,
)
from ccl_session.session.client.shards import Shards, check_like
from ccl_session.session.client.sync import FutureGenerator
from ccl_session.session.payload import PerRank


class _Request(NamedTuple):
    """The layout that the caller of ``distribute`` has asked for."""

    proxy: SessionProxy
    like: Shards | None
    name: LayoutName | None
    join: bool

    @classmethod
    def parse(cls, proxy: SessionProxy, like: Shards | None, name: Any, join: bool) -> _Request:
        if name not in (None, *get_args(LayoutName)):
            raise ValueError(f"layout must be 'contiguous', 'blocks' or None, not {name!r}")
        if (model := _layout_of(proxy, like)) is None:
            return cls(proxy, None, name, join)
        if name not in (None, model.name):
            raise ValueError(
                f"layout is {name!r}, but like has the layout {model.name!r}; give one of them"
            )
        return cls(proxy, like, model.name, join)

    def layout(self, shape: Sequence[int]) -> Layout | None:
        """Return the layout for data of this shape, or None if any with whole rows will do."""
        model, grid = _layout_of(self.proxy, self.like), self.proxy.require_info().shape
        if model is not None and model.rows != shape[0]:
            raise ValueError(f"data has {shape[0]} rows, but like has {model.rows}")
        if self.name != "blocks":
            return model or (self.contiguous(shape[0]) if self.name else None)
        self.check_dimensions(len(shape))
        has_same_shape = isinstance(model, BlockLayout) and sum(model.widths) == shape[1]
        return model if has_same_shape else BlockLayout.even(grid, shape)

    def contiguous(self, length: int) -> RowLayout:
        return RowLayout.even(len(self.proxy.require_info().workers), length)

    def check_dimensions(self, count: int) -> None:
        if self.name == "blocks" and count != 2:
            raise ValueError(f"blocks must be 2D, but data has {count} dimension(s)")


def distribute(
    new_shards: Callable[[], Shards],
    proxy: SessionProxy,
    data: Any,
    like: Shards | None,
    layout: LayoutName | None,
    join: bool,
) -> FutureGenerator[Shards]:
    """Do the work of ``Comms.distribute``. ``new_shards`` makes empty Shards of the session."""
    proxy.require_open()
    request = _Request.parse(proxy, like, layout, join)
    if isinstance(data, Shards):
        if data._proxy is proxy:
            return (yield from _from_shards(new_shards, request, data))
        data = data.to_dask()
    if is_dask_collection(data):
        return (yield from _from_dask(new_shards, request, data))
    return (yield from _from_client(new_shards(), request, data))


def _from_client(shards: Shards, request: _Request, data: Any) -> FutureGenerator[Shards]:
    data = np.asarray(data) if isinstance(data, list | tuple | range) else data
    data = data.tocsr() if rows.is_sparse(data) else data
    length, meta = rows.describe(data, "data")
    layout = request.layout(data.shape) or request.contiguous(length)
    yield from _check_room(
        shards, needs_by_rank([Chunk(rows.nbytes(data))], [length], None, layout, meta)
    )
    source, shards._nbytes = ClientSource(data), rows.nbytes(data)
    if request.proxy.settings.retries:
        # A copy, since a retry must not see what the user writes to the array later.
        source = shards._source = ClientSource(data.copy())
    return (yield from _fill(shards, layout, meta, place, *source.deliver(layout, meta)))


def _from_shards(
    new_shards: Callable[[], Shards], request: _Request, data: Shards
) -> FutureGenerator[Shards]:
    old, layout = data._current_layout(), request.layout(data.shape)
    if layout is None:
        # Code that has not asked for blocks takes what it gets for whole rows.
        layout = old if isinstance(old, RowLayout) else request.contiguous(old.rows)
    if layout == old and request.join == data._join:
        return data
    shards, meta = new_shards(), data._meta
    shards._source, shards._nbytes = data._lasting_source(), data._nbytes
    if isinstance(layout, RowLayout) and layout.lengths == old.lengths:
        shards._divisions = data._divisions
    arguments = metas_by_rank(meta, layout), data, plan_exchange(old, layout)
    return (yield from _fill(shards, layout, meta, keep_exchanged, *arguments))


def _from_dask(
    new_shards: Callable[[], Shards], request: _Request, data: Any
) -> FutureGenerator[Shards]:
    proxy = request.proxy
    _require_rows(data)
    request.check_dimensions(data.ndim)
    # A matrix that is cut anew needs no rechunk, which would move it twice.
    data = data if request.name and data.ndim == 2 else _with_whole_rows(data)
    is_persisted = bool(futures_of(data))
    parts = partitions_of(proxy.client, data)
    described = yield from describe_partitions(proxy, parts)

    across = data.numblocks[1] if data.ndim == 2 and not _is_frame(data) else 1
    sized, widths = [(part.length, part.meta) for part in described], None
    if across > 1:
        meta, widths = rows.common_block_meta(in_rows_of(across, sized), "the chunks")
    else:
        meta = rows.common_meta(sized, "the partitions")
    lengths = [part.length for part in described[::across]]

    # The ranks are looked up only now, as the session may have been recovered meanwhile.
    shards, layout = new_shards(), request.layout((sum(lengths), *meta.shape[1:]))
    ranks = {worker: rank for rank, worker in enumerate(proxy.require_info().workers)}
    chunks = [Chunk(p.nbytes, [ranks[w] for w in p.holders if w in ranks]) for p in described]
    if layout is None:
        holding_ranks = [chunk.holders for chunk in chunks]
        layout = RowLayout.by_locality(len(ranks), lengths, holding_ranks, stay=is_persisted)
    needs = needs_by_rank(chunks, lengths, widths, layout, meta, request.join)
    yield from _check_room(shards, needs)
    shards._nbytes = sum(chunk.nbytes for chunk in chunks)
    shards._source = DaskSource(data, lengths, widths, [part.fingerprint for part in described])
    if isinstance(layout, RowLayout) and layout.lengths == tuple(lengths):
        shards._divisions = getattr(data, "divisions", None)
    arguments = shards._source.deliver(proxy.client, parts, layout, meta)
    return (yield from _fill(shards, layout, meta, place, *arguments))


def _check_room(shards: Shards, needs: list[Need]) -> FutureGenerator[None]:
    if max(map(max, needs)) >= LEAST_CHECKED_BYTES:
        yield from shards._launcher("distribute")._run(require_room, PerRank(needs))


def _fill(
    shards: Shards, layout: Layout, meta: rows.Rows, job: Callable[..., None], *args: Any
) -> FutureGenerator[Shards]:
    yield from shards._launcher("distribute")._run(job, shards._key, shards._join, *args)
    shards._layout, shards._meta = layout, meta
    return shards


def _layout_of(proxy: SessionProxy, like: Shards | None) -> Layout | None:
    check_like(proxy, like)
    return None if like is None else like._current_layout()


def _is_frame(collection: Any) -> bool:
    return hasattr(collection, "divisions") and getattr(collection, "ndim", 0) > 0


def _require_rows(collection: Any) -> None:
    if not _is_frame(collection) and not getattr(collection, "chunks", None):
        raise TypeError(
            f"data must be a Dask array or frame with rows, not {type(collection).__name__}"
        )


def _with_whole_rows(collection: Any) -> Any:
    if _is_frame(collection):
        return collection
    split = {axis: -1 for axis in range(1, collection.ndim) if collection.numblocks[axis] > 1}
    return collection.rechunk(split) if split else collection
