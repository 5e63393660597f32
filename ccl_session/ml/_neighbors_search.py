"""Exact nearest neighbours by brute force. Of equally near rows, the earlier comes first."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session.ml._distances import METRICS, Metric
from ccl_session.ml._distributed import MatrixArgument
from ccl_session.ml._local import LocalMatrix, errors_on_all_ranks
from ccl_session.ml._rows import Rows, batches, block_elements

# The numbers of queries and of points in one table of distances.
HOST_TILE, DEVICE_TILE = (128, 2048), (1024, 16384)
# Elements of the queries, or of their results, that all ranks exchange in one round.
ROUND_ELEMENTS = 1 << 21


class QueryParams(NamedTuple):
    neighbours: int
    metric: str
    exclude_self: bool
    """Whether the queries are the indexed rows, none of which is its own neighbour."""


def _top_k(xp: Any, query_ids: Array, distances: Array, numbers: Array, shape: Any) -> Array:
    """Keep each query's nearest entries. Return their distances and row numbers, stacked.

    ``shape`` is the number of queries and the number of entries to keep for each.
    """
    entries = xp.stack([numbers, distances, query_ids.astype(np.float64)])
    entries = entries[:, xp.lexsort(entries)]
    starts = xp.searchsorted(entries[2], xp.arange(shape[0], dtype=np.float64))
    chosen = starts[:, None] + xp.arange(shape[1])
    return xp.stack([entries[1][chosen], entries[0][chosen]])


def _update_best(metric: Metric, numbers: Array, queries: Array, best: Array) -> None:
    """Update ``best``, computing exact distances only for points that might enter it."""
    xp, count = metric.xp, best.shape[2]
    table, error = metric.approximate(queries)
    close = table <= (best[0, :, -1] + error)[:, None]
    if table.shape[1] > count and int(xp.count_nonzero(close)) > 4 * best[0].size:
        close &= table <= (xp.sort(table, axis=1)[:, count - 1] + 2 * error)[:, None]
    pairs = xp.flatnonzero(close)
    earlier = xp.arange(best[0].size) // count
    for batch in batches(len(pairs), max(block_elements(xp) // queries.shape[1], len(earlier))):
        query_ids, points = pairs[batch] // table.shape[1], pairs[batch] % table.shape[1]
        distances = metric.exact(queries[query_ids] - metric.points[points])
        best[...] = _top_k(
            xp,
            xp.concatenate([earlier, query_ids]),
            xp.concatenate([best[0].ravel(), distances]),
            xp.concatenate([best[1].ravel(), numbers[points]]),
            best.shape[1:],
        )


def _search(index: Rows, positions: Array, queries: Array, count: int, metric: str) -> Array:
    """Return the nearest local rows to float64 queries, as ``_top_k`` does, padded with inf."""
    xp, kind = index.xp, METRICS[metric]
    query_tile, point_tile = HOST_TILE if xp is np else DEVICE_TILE
    queries, best = kind.prepare(xp, queries), xp.full((2, len(queries), count), np.inf)
    for points in batches(len(index), point_tile):
        block, numbers = kind(xp, index.block(points)), xp.asarray(positions[points], np.float64)
        for batch in batches(len(queries), query_tile):
            _update_best(block, numbers, queries[batch], best[:, batch])
    return best


def _finish(rows: Rows, positions: Array, best: Array, query: QueryParams) -> tuple[Array, Array]:
    xp, (distances, numbers) = rows.xp, best
    if not xp.isfinite(distances).all():
        raise ValueError("the values are too large: their distances overflow float64")
    if query.exclude_self:
        own = numbers == xp.asarray(positions)[:, None]
        own[:, -1] |= ~own.any(axis=1)  # Earlier duplicates may displace the row itself.
        distances, numbers = (each[~own].reshape(len(own), query.neighbours) for each in best)
    return METRICS[query.metric].finish(xp, distances).astype(rows.dtype), numbers.astype(np.int64)


def search_on_host(rows: Rows, index: Rows, query: QueryParams) -> tuple[Array, Array]:
    count, positions = query.neighbours + query.exclude_self, np.arange(len(index))
    best = np.empty((2, len(rows), count))
    for batch in batches(len(rows), max(ROUND_ELEMENTS // max(rows.width, count), 1)):
        best[:, batch] = _search(index, positions, rows.block(batch), count, query.metric)
    return _finish(rows, positions, best, query)


def search(
    local: LocalMatrix, argument: MatrixArgument, query: QueryParams
) -> tuple[None, Array, Array]:
    """Run the search as a job. The index stays in place, and queries are gathered in batches."""
    handle, rows, xp = local.handle, local.rows, local.rows.xp
    index = local if query.exclude_self else argument.load(handle)
    count = query.neighbours + query.exclude_self
    lengths = handle.world.allgather(np.array([len(rows)]))
    step = max(ROUND_ELEMENTS // (max(rows.width, count) * handle.size), 1)
    best = xp.empty((2, len(rows), count))
    for start in range(0, lengths.max(), step):
        counts, own = np.clip(lengths - start, 0, step).tolist(), slice(start, start + step)
        queries = handle.world.allgatherv(rows.block(own), counts)
        found = _search(index.rows, index.positions, queries, count, query.metric)
        candidates, _ = handle.world.alltoallv(xp.ascontiguousarray(found.swapaxes(0, 1)), counts)
        if mine := counts[handle.rank]:
            query_ids = xp.arange(len(candidates) * count) // count % mine
            best[:, own] = _top_k(
                xp, query_ids, candidates[:, 0].ravel(), candidates[:, 1].ravel(), (mine, count)
            )
        progress(handle, min(start + step, int(lengths.max())), int(lengths.max()))
    with errors_on_all_ranks(handle):
        distances, numbers = _finish(rows, local.positions, best, query)
    return None, distances, numbers
