"""How data becomes Shards: ``distribute`` and ``collect``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np
from dask.base import is_dask_collection
from distributed import Future, futures_of

from ccl_session.collectives.handle import Handle
from ccl_session.session import rows
from ccl_session.session.client.dask_source import DaskSource, partitions_of, place
from ccl_session.session.client.exchange import keep_exchanged, plan_exchange
from ccl_session.session.client.layout import BlockLayout, Layout, LayoutName, RowLayout
from ccl_session.session.client.partitions import describe_partitions
from ccl_session.session.client.pieces import local_shards, metas_by_rank, pieces_by_rank
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.shards import Shards
from ccl_session.session.client.sync import FutureGenerator
from ccl_session.session.payload import PerRank


class _Request(NamedTuple):
    """The layout that the caller of ``distribute`` has asked for."""

    proxy: SessionProxy
    like: Shards | None
    name: LayoutName | None

    @classmethod
    def parse(cls, proxy: SessionProxy, like: Shards | None, name: Any) -> _Request:
        if name not in (None, *get_args(LayoutName)):
            raise ValueError(f"layout must be 'contiguous', 'blocks' or None, not {name!r}")
        if (model := _layout_of(proxy, like)) is None:
            return cls(proxy, None, name)
        if name not in (None, model.name):
            raise ValueError(
                f"layout is {name!r}, but like has the layout {model.name!r}; give one of them"
            )
        return cls(proxy, like, model.name)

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
) -> FutureGenerator[Shards]:
    """Do the work of ``Comms.distribute``. ``new_shards`` makes empty Shards of the session."""
    proxy.require_open()
    request = _Request.parse(proxy, like, layout)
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
    parts = PerRank(
        [[(piece.of(data), None) for piece in strip] for strip in strips]
        for strips in pieces_by_rank([length], None, layout)
    )
    return (yield from _fill(shards, layout, meta, place, metas_by_rank(meta, layout), parts))


def _from_shards(
    new_shards: Callable[[], Shards], request: _Request, data: Shards
) -> FutureGenerator[Shards]:
    old, layout = data._current_layout(), request.layout(data.shape)
    if layout is None:
        # Code that has not asked for blocks takes what it gets for whole rows.
        layout = old if isinstance(old, RowLayout) else request.contiguous(old.rows)
    if layout == old:
        return data
    shards, meta = new_shards(), data._meta
    shards._source = data._lasting_source()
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
        meta, widths = rows.common_block_meta(_in_rows_of(across, sized), "the chunks")
    else:
        meta = rows.common_meta(sized, "the partitions")
    lengths = [part.length for part in described[::across]]

    # The ranks are looked up only now, as the session may have been recovered meanwhile.
    shards, layout = new_shards(), request.layout((sum(lengths), *meta.shape[1:]))
    if layout is None:
        ranks = {worker: rank for rank, worker in enumerate(proxy.require_info().workers)}
        holding_ranks = [[ranks[w] for w in part.holders if w in ranks] for part in described]
        layout = RowLayout.by_locality(len(ranks), lengths, holding_ranks, stay=is_persisted)
    shards._source = DaskSource(data, lengths, widths, [part.fingerprint for part in described])
    if isinstance(layout, RowLayout) and layout.lengths == tuple(lengths):
        shards._divisions = getattr(data, "divisions", None)
    arguments = shards._source.deliver(proxy.client, parts, layout, meta)
    return (yield from _fill(shards, layout, meta, place, *arguments))


def _fill(
    shards: Shards, layout: Layout, meta: rows.Rows, job: Callable[..., None], *args: Any
) -> FutureGenerator[Shards]:
    yield from shards._launcher("distribute")._run(job, shards._key, *args)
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
    shards: Shards, futures: list[Future[Any]], layout: Layout | None, divisions: Any
) -> FutureGenerator[Shards]:
    bounds = PerRank(_bounds(layout, divisions, len(futures)))
    launcher = shards._launcher("collect")
    answers = yield from launcher._run(_keep_result, shards._key, PerRank(futures), bounds)
    counts = [length for length, _, _ in answers]
    if layout is not None and counts != layout.counts:
        raise ValueError(f"the results have {counts} rows by rank, but like has {layout.counts}")
    sized, what = [answer[:2] for answer in answers], "the ranks' results"
    if isinstance(layout, BlockLayout):
        meta, widths = rows.common_block_meta(_in_rows_of(layout.grid[1], sized), what)
        layout = layout if widths == layout.widths else BlockLayout(layout.lengths, widths)
    else:
        meta, layout = rows.common_meta(sized, what), layout or RowLayout.one_chunk_each(counts)
    if not all(
        rows.is_of_type(own, rows.take_columns(meta, span))
        for (_, own), span in zip(sized, layout.column_spans(), strict=True)
    ):
        yield from launcher._run(_conform, shards._key, metas_by_rank(meta, layout))
    shards._layout, shards._meta, shards._futures = layout, meta, futures
    if all(in_bounds for _, _, in_bounds in answers):
        shards._divisions = divisions
    return shards


def _bounds(layout: Layout | None, divisions: Any, size: int) -> list[list[tuple[Any, ...]] | None]:
    """Return, by rank, the index range that each chunk must stay in for the divisions to hold."""
    if not isinstance(layout, RowLayout) or not divisions or divisions[0] is None:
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


def _layout_of(proxy: SessionProxy, like: Shards | None) -> Layout | None:
    if like is None:
        return None
    if not isinstance(like, Shards):
        raise TypeError(f"like must be Shards, not {type(like).__name__}")
    if like._proxy is not proxy:
        raise ValueError("like must be Shards of the same session")
    return like._current_layout()


def _in_rows_of(count: int, items: Sequence[Any]) -> list[Sequence[Any]]:
    return [items[start : start + count] for start in range(0, len(items), count)]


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
