"""How a job's results become Shards: ``collect``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from distributed import Future

from ccl_session.collectives.handle import Handle
from ccl_session.session import rows
from ccl_session.session.client.layout import BlockLayout, Layout, RowLayout
from ccl_session.session.client.partitions import map_on_workers
from ccl_session.session.client.pieces import in_rows_of, local_shards, metas_by_rank
from ccl_session.session.client.proxy import SessionProxy
from ccl_session.session.client.shards import NOT_PLACED, Shards, check_like
from ccl_session.session.client.sync import FutureGenerator
from ccl_session.session.failure import FailureKind, RemoteError
from ccl_session.session.payload import PerRank

#: A rank's number of rows, and their meta.
_Description = tuple[int, rows.Rows]
_WHAT = "a result to collect"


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
    if len(futures) != size and not (futures and proxy.keeps_results):
        raise ValueError(f"futures has {len(futures)} entries for {size} ranks")
    check_like(proxy, like)
    shards = new_shards()
    if proxy.keeps_results:
        collecting = _take_kept_results(shards, futures, like)
    else:
        layout = None if like is None else like._current_layout()
        collecting = _take_results(shards, futures, layout, like._divisions if like else None)
    if proxy.client.asynchronous:
        shards._collecting = collecting
    else:
        proxy.sync(collecting)
    return shards


def _take_results(
    shards: Shards, futures: list[Future[Any]], layout: Layout | None, divisions: Any
) -> FutureGenerator[Shards]:
    """Have each rank keep its own result."""
    bounds = PerRank(_bounds(layout, divisions, len(futures)))
    launcher = shards._launcher("collect")
    answers = yield from launcher._run(_keep_result, shards._key, PerRank(futures), bounds)
    described = [description for description, _ in answers]
    meta, layout = _meta_and_layout(described, layout)
    if not all(
        rows.is_of_type(own, rows.take_columns(meta, span))
        for (_, own), span in zip(described, layout.column_spans(), strict=True)
    ):
        yield from launcher._run(_conform, shards._key, metas_by_rank(meta, layout))
    shards._layout, shards._meta, shards._futures = layout, meta, futures
    if all(in_bounds for _, in_bounds in answers):
        shards._divisions = divisions
    return shards


def _take_kept_results(
    shards: Shards, futures: list[Future[Any]], like: Shards | None
) -> FutureGenerator[Shards]:
    """Describe results that any attempt may have made, on whichever workers have them."""
    proxy = shards._proxy
    on_workers = partial(map_on_workers, proxy, "collect", outlasts_loss=True)
    answers = yield from on_workers(_describe_unless_none, futures)
    # Ranks that were gone when the job succeeded give None. Of futures that were derived from a
    # job's, it is known only that this may be so.
    least = 1 if proxy.require_info().generation else len(futures)
    if (ended := proxy.grids_of_futures.get(futures[0])) is not None:
        least = math.prod((yield ended) or ())
    while len(answers) > least and answers[-1] is None:
        answers.pop()
    described = [answer or rows.describe(None, _WHAT) for answer in answers]
    futures, layout, divisions = futures[: len(described)], None, None
    if like is not None:
        layout = like._described()._layout.for_grid(proxy.settings.grid(len(futures)))
        divisions = like._divisions if layout.lengths == like._layout.lengths else None
    shards._meta, shards._layout = _meta_and_layout(described, layout)
    shards._futures, shards._generation = futures, NOT_PLACED
    if like is None and proxy.settings.fits(len(futures)):
        shards._grid_of_rank_order = proxy.settings.grid(len(futures))
    bounds = _bounds(layout, divisions, len(futures))
    if None not in bounds and all((yield from on_workers(_is_in_bounds, futures, bounds))):
        shards._divisions = divisions
    yield from _keep_if_on_same_ranks(shards, futures)
    return shards


def _keep_if_on_same_ranks(shards: Shards, futures: list[Future[Any]]) -> FutureGenerator[None]:
    """Have the ranks keep their results. If they cannot, those are placed at their first use."""
    info, layout = shards._proxy.require_info(), shards._layout
    if len(futures) != len(info.workers) or layout.for_grid(info.shape) != layout:
        return
    launcher = replace(shards._launcher("collect"), _retries=0)
    arguments = shards._key, PerRank(futures), metas_by_rank(shards._meta, layout)
    try:
        yield from launcher._run(_keep_as, *arguments)
    except RemoteError as error:
        if error.failure.kind is not FailureKind.SESSION_CHANGED:
            raise
    except ValueError:
        if shards._proxy.require_info().generation == info.generation:
            raise
    else:
        shards._generation = info.generation


def _meta_and_layout(
    described: Sequence[_Description], like: Layout | None
) -> tuple[rows.Rows, Layout]:
    counts, what = [length for length, _ in described], "the ranks' results"
    if like is not None and counts != like.counts:
        raise ValueError(f"the results have {counts} rows by rank, but like has {like.counts}")
    if isinstance(like, BlockLayout):
        meta, widths = rows.common_block_meta(in_rows_of(like.grid[1], described), what)
        return meta, like if widths == like.widths else BlockLayout(like.lengths, widths)
    return rows.common_meta(described, what), like or RowLayout.one_chunk_each(counts)


def _bounds(layout: Layout | None, divisions: Any, size: int) -> list[list[tuple[Any, ...]] | None]:
    """Return, by rank, the index range that each chunk must stay in for the divisions to hold."""
    if not isinstance(layout, RowLayout) or not divisions or divisions[0] is None:
        return [None] * size
    bounds: list[Any] = [[] for _ in range(size)]
    for chunk, (rank, start, stop) in enumerate(layout.local_spans()):
        is_last = chunk == len(layout.lengths) - 1
        bounds[rank].append((start, stop, divisions[chunk], divisions[chunk + 1], is_last))
    return bounds


def _keep_result(handle: Handle, key: str, result: Any, bounds: Any) -> tuple[_Description, bool]:
    description = rows.describe(result, _WHAT)
    local_shards()[key] = result
    return description, _is_in_bounds(result, bounds)


def _keep_as(handle: Handle, key: str, result: Any, meta: rows.Rows) -> None:
    local_shards()[key] = result if rows.is_of_type(result, meta) else rows.assemble(meta, [result])


def _describe_unless_none(result: Any) -> _Description | None:
    return None if result is None else rows.describe(result, _WHAT)


def _is_in_bounds(result: Any, bounds: Any) -> bool:
    if bounds is None or not rows.is_frame(result):
        return False
    try:
        indexes = ((result.index[start:stop], *rest) for start, stop, *rest in bounds)
        return all(
            ((low <= index) & ((index <= high) if is_last else (index < high))).all()
            for index, low, high, is_last in indexes
        )
    except TypeError:
        return False


def _conform(handle: Handle, key: str, meta: rows.Rows) -> None:
    local_shards()[key] = rows.assemble(meta, [local_shards()[key]])
