"""Exact nearest neighbours. Of equally near rows, the earlier comes first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.spatial import KDTree

from ccl_session import progress
from ccl_session._common import cuda
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._cuda.launch import MAX_WIDTH
from ccl_session.ml._cuda.nearest import close_pairs
from ccl_session.ml._distances import (
    DEVICE_TILE,
    METRICS,
    TREE_COLUMNS,
    Euclidean,
    Metric,
    metric_for,
)
from ccl_session.ml._distributed import MatrixArgument
from ccl_session.ml._local import LocalMatrix, errors_on_all_ranks
from ccl_session.ml._rows import Rows, batches, block_elements, squared_norms

# The numbers of queries and of points in one table of distances.
HOST_TILE = 128, 2048
# With fewer queries, building a k-d tree costs more than it saves.
TREE_QUERIES = 256
# A GPU takes its bounds from one row in so many. It is a prime, as data may have a period.
SAMPLING_STEP = 13
# It makes room for at least so many pairs of a query and a row that are within the bounds.
MIN_PAIRS = 1 << 22
# Elements of the queries, or of their results, that all ranks exchange in one round.
ROUND_ELEMENTS = 1 << 21
# The number of values that a sparse query is taken to have.
SPARSE_ROW_SIZE = 256

Reduction = Callable[[Array, Array], Array]
"""Makes a prediction of the neighbours' distances and row numbers, on the host."""


class QueryParams(NamedTuple):
    neighbours: int
    metric: str
    exclude_self: bool
    """Whether the queries are the indexed rows, none of which is its own neighbour."""
    reduce: Reduction | None = None

    @property
    def outputs(self) -> int:
        return 1 if self.reduce else 2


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
    pairs, step = xp.flatnonzero(close), block_elements(xp) // metric.row_size(queries)
    for batch in batches(len(pairs), max(step, best[0].size)):
        query_ids, points = pairs[batch] // table.shape[1], pairs[batch] % table.shape[1]
        distances = metric.exact(queries[query_ids] - metric.points[points])
        _merge(xp, best, query_ids, distances, numbers[points])


def _merge(xp: Any, best: Array, query_ids: Array, distances: Array, numbers: Array) -> None:
    """Let new entries displace those of ``best``."""
    best[...] = _top_k(
        xp,
        xp.concatenate([xp.arange(best[0].size) // best.shape[2], query_ids]),
        xp.concatenate([best[0].ravel(), distances]),
        xp.concatenate([best[1].ravel(), numbers]),
        best.shape[1:],
    )


class _Searcher:
    """Finds the nearest of one process's rows."""

    def __init__(self, index: Rows, positions: Array, query: QueryParams, queries: int) -> None:
        self._index, self._positions = index, positions
        self._count = query.neighbours + query.exclude_self
        self._kind = metric_for(query.metric, index.is_sparse)
        self._xp = np if index.is_sparse else index.xp
        self._tree = None
        suits_filter = issubclass(self._kind, Euclidean) and index.width < MAX_WIDTH
        self._can_filter = suits_filter and cuda.kernels_available(self._xp)
        suits_tree = index.xp is np and not index.is_sparse and index.width <= TREE_COLUMNS
        if suits_tree and queries >= TREE_QUERIES and len(index) > self._count:
            self._metric = self._kind(np, index.block(slice(None)))
            self._tree = KDTree(self._metric.points, leafsize=16, balanced_tree=False)

    def search(self, queries: Array) -> Array:
        """Return the nearest rows to float64 queries, as ``_top_k`` does, padded with inf."""
        queries = self._kind.prepare(self._xp, queries)
        if self._tree is None:
            find = self._by_filtering if self._can_filter else self._by_brute_force
            return self._index.xp.asarray(find(queries))
        count, points = self._count, self._metric.points
        distances, found = self._tree.query(queries, count + 1, p=self._kind.minkowski_p)
        # The tree breaks ties in its own way, so a tie for the last place needs more candidates.
        is_tied = ~(distances[:, -1] > distances[:, -2] * (1 + 1e-9))
        found = np.sort(np.minimum(found[:, :-1], len(points) - 1), axis=1)
        exact = np.column_stack([self._metric.exact(queries - points[each]) for each in found.T])
        order = np.argsort(exact, axis=1, kind="stable")
        best = np.stack([np.take_along_axis(x, order, 1) for x in (exact, self._positions[found])])
        if is_tied.any():
            best[:, is_tied] = self._by_brute_force(queries[is_tied])
        return best

    def _every(self, step: int) -> tuple[Rows, Array]:
        """Return every ``step``-th row, and their positions."""
        if step == 1:
            return self._index, self._positions
        sample = dataclasses.replace(self._index, data=self._index.data[::step])
        return sample, self._positions[::step]

    def _by_filtering(self, queries: Array, step: int = 1) -> Array:
        """Search every ``step``-th row on a GPU, without a table of distances.

        The nearest rows of a sample bound each query's distances, and few rows are within them.
        """
        xp, kind, (index, positions) = self._xp, self._kind, self._every(step)
        if len(index) < SAMPLING_STEP * max(self._count, SAMPLING_STEP):
            return self._by_brute_force(queries, step)
        limits = self._by_filtering(queries, step * SAMPLING_STEP)[0, :, -1]
        dtype = index.dtype if kind is Euclidean else np.float64
        blocks = (xp.ascontiguousarray(kind.prepare(xp, x)) for _, x in index.blocks(dtype=dtype))
        best = xp.full((2, len(queries), self._count), np.inf)
        room = max(4 * SAMPLING_STEP * best[0].size, MIN_PAIRS)
        if (pairs := close_pairs(blocks, dtype, queries, limits, room)) is None:
            # Too many rows are about equally near.
            return self._by_brute_force(queries, step)
        for batch in batches(pairs.shape[1], max(block_elements(xp) // index.width, best[0].size)):
            query_ids, points = pairs[0, batch], pairs[1, batch]
            differences = queries[query_ids] - kind.prepare(xp, index.block(points))
            numbers = xp.asarray(positions[to_host(points)], np.float64)
            _merge(xp, best, query_ids, squared_norms(xp, differences), numbers)
        return best

    def _by_brute_force(self, queries: Array, step: int = 1) -> Array:
        xp, (index, positions), length = self._xp, self._every(step), queries.shape[0]
        query_tile, point_tile = HOST_TILE if xp is np else DEVICE_TILE
        best = xp.full((2, length, self._count), np.inf)
        for points in batches(len(index), point_tile):
            block = self._kind(xp, _block_for(index, index, points))
            numbers = xp.asarray(positions[points], np.float64)
            for batch in batches(length, query_tile):
                _update_best(block, numbers, queries[batch], best[:, batch])
        return best


def _block_for(index: Rows, rows: Rows, which: slice) -> Array:
    """Return some float64 rows, which are sparse if the index is."""
    if not index.is_sparse:
        return rows.block(which)
    part = rows.data[which] if rows.is_sparse else to_host(rows.data[which])
    return scipy.sparse.csr_array(part, dtype=np.float64)


def _round_size(index: Rows, rows: Rows, count: int) -> int:
    """Return the number of queries in a round. It is the same on all ranks."""
    width = SPARSE_ROW_SIZE if index.is_sparse and rows.is_sparse else rows.width
    return max(ROUND_ELEMENTS // max(width, count), 1)


def _finish(rows: Rows, positions: Array, best: Array, query: QueryParams) -> tuple[Array, ...]:
    xp, (distances, numbers) = rows.xp, best
    if not xp.isfinite(distances).all():
        raise ValueError("the values are too large: their distances overflow float64")
    if query.exclude_self:
        own = numbers == xp.asarray(positions)[:, None]
        own[:, -1] |= ~own.any(axis=1)  # Earlier duplicates may displace the row itself.
        distances, numbers = (each[~own].reshape(len(own), query.neighbours) for each in best)
    distances = METRICS[query.metric].finish(xp, distances).astype(rows.dtype)
    numbers = numbers.astype(np.int64)
    if query.reduce is None:
        return distances, numbers
    return (query.reduce(to_host(distances), to_host(numbers)),)


def search_on_host(rows: Rows, index: Rows, query: QueryParams) -> tuple[Array, ...]:
    count, positions = query.neighbours + query.exclude_self, np.arange(len(index))
    best = np.empty((2, len(rows), count))
    searcher = _Searcher(index, positions, query, len(rows))
    for batch in batches(len(rows), _round_size(index, rows, count)):
        best[:, batch] = searcher.search(_block_for(index, rows, batch))
    return _finish(rows, positions, best, query)


def search(local: LocalMatrix, argument: MatrixArgument, query: QueryParams) -> tuple[Array, ...]:
    """Run the search as a job. The index stays in place, and queries are gathered in batches."""
    handle, rows, xp = local.handle, local.rows, local.rows.xp
    index = local if query.exclude_self else argument.load(handle)
    count = query.neighbours + query.exclude_self
    lengths = handle.world.allgather(np.array([len(rows)]))
    step = max(_round_size(index.rows, rows, count) // handle.size, 1)
    searcher = _Searcher(index.rows, index.positions, query, local.total)
    best = xp.empty((2, len(rows), count))
    for start in range(0, lengths.max(), step):
        counts, own = np.clip(lengths - start, 0, step).tolist(), slice(start, start + step)
        block = _block_for(index.rows, rows, own)
        if index.rows.is_sparse:
            queries = scipy.sparse.vstack(handle.world.allgather_object(block), format="csr")
        else:
            queries = handle.world.allgatherv(block, counts)
        found = searcher.search(queries)
        candidates, _ = handle.world.alltoallv(xp.ascontiguousarray(found.swapaxes(0, 1)), counts)
        if mine := counts[handle.rank]:
            query_ids = xp.arange(len(candidates) * count) // count % mine
            best[:, own] = _top_k(
                xp, query_ids, candidates[:, 0].ravel(), candidates[:, 1].ravel(), (mine, count)
            )
        progress(handle, min(start + step, int(lengths.max())), int(lengths.max()))
    with errors_on_all_ranks(handle):
        results = _finish(rows, local.positions, best, query)
    return None, *results
