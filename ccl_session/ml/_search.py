"""Exact nearest neighbours by brute force. Of equally near rows, the earlier comes first."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session.ml._distances import METRICS, Metric
from ccl_session.ml._placed import Operand
from ccl_session.ml._rows import Rows, block_elements, spans
from ccl_session.ml._share import Share, agreed

# Queries and points that meet in one table of distances.
HOST_TILE, DEVICE_TILE = (128, 2048), (1024, 16384)
# Elements of the queries, or of their results, that all ranks exchange in one round.
ROUND_ELEMENTS = 1 << 21


class Query(NamedTuple):
    neighbours: int
    metric: str
    of_self: bool
    """Whether the queries are the indexed rows, none of which is its own neighbour."""


def _least(xp: Any, owners: Array, distances: Array, numbers: Array, shape: Any) -> Array:
    """Each owner's first entries, as an array of distances above one of row numbers."""
    entries = xp.stack([numbers, distances, owners.astype(np.float64)])
    entries = entries[:, xp.lexsort(entries)]
    starts = xp.searchsorted(entries[2], xp.arange(shape[0], dtype=np.float64))
    chosen = starts[:, None] + xp.arange(shape[1])
    return xp.stack([entries[1][chosen], entries[0][chosen]])


def _improve(metric: Metric, numbers: Array, queries: Array, best: Array) -> None:
    """Measures exactly each point that may beat a query's ``best`` so far, and updates that."""
    xp, count = metric.xp, best.shape[2]
    table, error = metric.rough(queries)
    close = table <= (best[0, :, -1] + error)[:, None]
    if table.shape[1] > count and int(xp.count_nonzero(close)) > 4 * best[0].size:
        close &= table <= (xp.sort(table, axis=1)[:, count - 1] + 2 * error)[:, None]
    pairs = xp.flatnonzero(close)
    earlier = xp.arange(best[0].size) // count
    for span in spans(len(pairs), max(block_elements(xp) // queries.shape[1], len(earlier))):
        owners, points = pairs[span] // table.shape[1], pairs[span] % table.shape[1]
        distances = metric.exact(queries[owners] - metric.points[points])
        best[...] = _least(
            xp,
            xp.concatenate([earlier, owners]),
            xp.concatenate([best[0].ravel(), distances]),
            xp.concatenate([best[1].ravel(), numbers[points]]),
            best.shape[1:],
        )


def _search(index: Rows, positions: Array, queries: Array, count: int, metric: str) -> Array:
    """The best of this index for float64 queries, padded with infinity."""
    xp, kind = index.xp, METRICS[metric]
    query_tile, point_tile = HOST_TILE if xp is np else DEVICE_TILE
    queries, best = kind.prepare(xp, queries), xp.full((2, len(queries), count), np.inf)
    for points in spans(len(index), point_tile):
        block, numbers = kind(xp, index.block(points)), xp.asarray(positions[points], np.float64)
        for span in spans(len(queries), query_tile):
            _improve(block, numbers, queries[span], best[:, span])
    return best


def _finish(rows: Rows, positions: Array, best: Array, query: Query) -> tuple[Array, Array]:
    xp, (distances, numbers) = rows.xp, best
    if not xp.isfinite(distances).all():
        raise ValueError("the values are too large: their distances overflow float64")
    if query.of_self:
        own = numbers == xp.asarray(positions)[:, None]
        own[:, -1] |= ~own.any(axis=1)  # earlier duplicates have pushed the row itself out
        distances, numbers = (each[~own].reshape(len(own), query.neighbours) for each in best)
    return METRICS[query.metric].finish(xp, distances).astype(rows.dtype), numbers.astype(np.int64)


def search_on_host(rows: Rows, index: Rows, query: Query) -> tuple[Array, Array]:
    count, positions = query.neighbours + query.of_self, np.arange(len(index))
    best = np.empty((2, len(rows), count))
    for span in spans(len(rows), max(ROUND_ELEMENTS // max(rows.width, count), 1)):
        best[:, span] = _search(index, positions, rows.block(span), count, query.metric)
    return _finish(rows, positions, best, query)


def search(share: Share, operand: Operand, query: Query) -> tuple[None, Array, Array]:
    """The job. The index stays where it is, and the queries visit it a round at a time."""
    handle, rows, xp = share.handle, share.rows, share.rows.xp
    index = share if query.of_self else operand.open(handle)
    count = query.neighbours + query.of_self
    lengths = handle.world.allgather(np.array([len(rows)]))
    step = max(ROUND_ELEMENTS // (max(rows.width, count) * handle.size), 1)
    best = xp.empty((2, len(rows), count))
    for start in range(0, lengths.max(), step):
        counts, own = np.clip(lengths - start, 0, step).tolist(), slice(start, start + step)
        queries = handle.world.allgatherv(rows.block(own), counts)
        found = _search(index.rows, index.positions, queries, count, query.metric)
        offers, _ = handle.world.alltoallv(xp.ascontiguousarray(found.swapaxes(0, 1)), counts)
        if mine := counts[handle.rank]:
            owners = xp.arange(len(offers) * count) // count % mine
            best[:, own] = _least(
                xp, owners, offers[:, 0].ravel(), offers[:, 1].ravel(), (mine, count)
            )
        progress(handle, min(start + step, int(lengths.max())), int(lengths.max()))
    with agreed(handle):
        distances, numbers = _finish(rows, share.positions, best, query)
    return None, distances, numbers
