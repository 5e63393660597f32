"""Pairs of points that lie within a radius of each other, in batches of bounded size.

Points are named by their row numbers, in arrays on the host.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

from ccl_session import Communicator
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._distances import DEVICE_TILE, METRICS, TREE_COLUMNS, metric_for
from ccl_session.ml._rows import Rows, batches, block_elements

Pairs = Iterator[tuple[Array, Array]]

HOST_TILE = 256, 1024
# A batch of queries is halved until it has at most this many pairs.
TREE_BATCH, MAX_PAIRS = 1 << 12, 1 << 22
# The relative margin by which bounds allow for rounding.
SLACK = 1e-9
LEAF_SIZE, SAFE_TREE_COLUMNS = 16, 3
# Comparing all pairs in tiles takes as long as a tree takes for this share of them.
TREE_BREAK_EVEN = 0.1


def radius_search(world: Communicator, rows: Rows, metric: str, radius: float) -> RadiusSearch:
    """Choose one search for all ranks, which have the same rows on the host."""
    if not rows.is_sparse and rows.width <= TREE_COLUMNS:
        search = TreeSearch(rows, metric, radius)
        may_be_slow = rows.width > SAFE_TREE_COLUMNS and len(rows) > TREE_BATCH
        if not (may_be_slow and world.allreduce(search.prunes_poorly(), "max")):
            return search
    return BruteSearch(rows, metric, radius)


class RadiusSearch(abc.ABC):
    @abc.abstractmethod
    def pairs(self, queries: Array, points: Array) -> Pairs:
        """Yield each query with each of ``points`` that is within the radius."""

    @abc.abstractmethod
    def distinct_pairs(self, points: Array, part: int, parts: int) -> Pairs:
        """Yield one of several parts of the pairs among ``points``, each in at least one order."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def has_neighbours(self, queries: Array, count: int, weights: Array | None) -> Array:
        """Return whether each query's neighbours, itself included, weigh at least ``count``."""
        totals = np.zeros(len(self))
        for query, point in self.pairs(queries, np.arange(len(self))):
            np.add.at(totals, query, 1.0 if weights is None else weights[point])
        return totals[queries] >= count


class BruteSearch(RadiusSearch):
    """Compares tiles of points, on the device if there is one."""

    def __init__(self, rows: Rows, metric: str, radius: float) -> None:
        self._xp = np if rows.is_sparse else rows.xp
        self._kind = metric_for(metric, rows.is_sparse)
        self._data = rows.data if rows.is_sparse else self._xp.asarray(rows.data)
        self._limit = self._kind.limit(radius)
        self._tile = HOST_TILE if self._xp is np else DEVICE_TILE

    def __len__(self) -> int:
        return int(self._data.shape[0])

    def pairs(self, queries: Array, points: Array) -> Pairs:
        for batch in batches(len(points), self._tile[1]):
            yield from self._pairs_with_tile(queries, points[batch])

    def distinct_pairs(self, points: Array, part: int, parts: int) -> Pairs:
        for batch in batches(len(points), self._tile[1]):
            yield from self._pairs_with_tile(points[part : batch.stop : parts], points[batch])

    def has_neighbours(self, queries: Array, count: int, weights: Array | None) -> Array:
        if weights is not None and weights.min() < 0:
            return super().has_neighbours(queries, count, weights)
        totals, undecided = np.zeros(len(self)), queries
        for batch in batches(len(self), self._tile[1]):
            for query, point in self._pairs_with_tile(
                undecided, np.arange(batch.start, batch.stop)
            ):
                np.add.at(totals, query, 1.0 if weights is None else weights[point])
            undecided = undecided[totals[undecided] < count]
        return totals[queries] >= count

    def _take(self, numbers: Array) -> Array:
        return self._data[self._xp.asarray(numbers)].astype(np.float64, copy=False)

    def _pairs_with_tile(self, queries: Array, points: Array) -> Pairs:
        xp, metric = self._xp, self._kind(self._xp, self._take(points))
        for batch in batches(len(queries), self._tile[0]):
            block = self._kind.prepare(xp, self._take(queries[batch]))
            table, error = metric.approximate(block)
            found = xp.flatnonzero(table <= (self._limit + error)[:, None])
            rows, columns = found // len(points), found % len(points)
            keep = table.ravel()[found] < self._limit - error[rows]
            unsure = xp.flatnonzero(~keep)
            for some in batches(len(unsure), max(block_elements(xp) // metric.row_size(block), 1)):
                chosen = unsure[some]
                differences = block[rows[chosen]] - metric.points[columns[chosen]]
                keep[chosen] = metric.exact(differences) <= self._limit
            yield queries[batch][to_host(rows[keep])], points[to_host(columns[keep])]


class TreeSearch(RadiusSearch):
    """Searches k-d trees on the host, which takes near-linear time in few dimensions."""

    def __init__(self, rows: Rows, metric: str, radius: float) -> None:
        kind = METRICS[metric]
        self._metric = kind(np, rows.data.astype(np.float64))
        self._points, self._p = self._metric.points, kind.minkowski_p
        self._radius = 2**0.5 * radius**0.5 if metric == "cosine" else radius
        self._limit = self._radius**self._p

    def __len__(self) -> int:
        return len(self._points)

    def _tree(self, points: Array) -> KDTree:
        return KDTree(self._points[points], leafsize=LEAF_SIZE, balanced_tree=False)

    def prunes_poorly(self) -> bool:
        """Estimate whether queries would visit many leaves, and mostly in vain."""
        tree, sample = self._tree(np.arange(len(self))), self._points[:: len(self) // 32 + 1]
        ordered, starts = self._points[tree.indices], np.arange(0, len(self), LEAF_SIZE)
        low, high = np.minimum.reduceat(ordered, starts), np.maximum.reduceat(ordered, starts)
        gaps = (query - np.clip(query, low, high) for query in sample)
        visited = np.mean([self._metric.exact(gap) <= self._limit for gap in gaps])
        found = tree.query_ball_point(sample, self._radius, self._p, return_length=True)
        return bool(visited > max(TREE_BREAK_EVEN, 4 * found.mean() / len(self)))

    def pairs(self, queries: Array, points: Array) -> Pairs:
        if len(queries) and len(points):
            yield from self._pairs(queries[self._tree(queries).indices], points, self._tree(points))

    def distinct_pairs(self, points: Array, part: int, parts: int) -> Pairs:
        if len(points):
            tree = self._tree(points)
            own = np.array_split(points[tree.indices], parts)[part]
            for first, second in self._pairs(own, points, tree):
                earlier = np.flatnonzero(first > second)
                yield first[earlier], second[earlier]

    def _pairs(self, queries: Array, points: Array, tree: KDTree) -> Pairs:
        """Search for queries that are in a tree's order, so that each batch of them is compact."""
        pending = [queries[batch] for batch in batches(len(queries), TREE_BATCH)]
        while pending:
            some = pending.pop()
            near = self._tree(some)
            if len(some) > 1 and self._most_pairs(some, near, tree) > MAX_PAIRS:
                pending += np.array_split(some, 2)
                continue
            found = near.sparse_distance_matrix(tree, self._radius, self._p, output_type="ndarray")
            yield some[found["i"]], points[found["j"]]

    def _most_pairs(self, queries: Array, near: KDTree, tree: KDTree) -> int:
        """Count the pairs, unless a sample of the queries shows that there are far too few."""
        sample = self._points[queries[::16]]
        most = tree.query_ball_point(sample, self._radius, self._p, return_length=True).max()
        if (estimate := int(most) * len(queries)) < MAX_PAIRS // 2:
            return estimate
        return int(near.count_neighbors(tree, self._radius, self._p))

    def has_neighbours(self, queries: Array, count: int, weights: Array | None) -> Array:
        if weights is not None or count > len(self):
            return super().has_neighbours(queries, count, weights)
        found, ordered = np.zeros(len(self), bool), queries[self._tree(queries).indices]
        found[self.reached(ordered, np.arange(len(self)), count)] = True
        return found[queries]

    def reached(self, queries: Array, points: Array, count: int = 1) -> Array:
        """Return the queries that are within the radius of at least ``count`` of ``points``."""
        if not len(queries):
            return queries
        tree, bound = self._tree(self._with_few_copies(points, count)), self._radius * (1 + SLACK)
        last = tree.query(self._points[queries], [count], p=self._p, distance_upper_bound=bound)[1]
        queries, last = queries[last[:, 0] < tree.n], last[last < tree.n]
        return queries[self._metric.exact(self._points[queries] - tree.data[last]) <= self._limit]

    def _with_few_copies(self, points: Array, most: int) -> Array:
        """Keep so many of equal points. They share a leaf, all of which each query would read."""
        points = points[np.lexsort(self._points[points].T)]
        values, keep = self._points[points], np.ones(len(points), bool)
        keep[most:] = (values[most:] != values[:-most]).any(axis=1)
        return points[keep]

    def cliques(self, points: Array, least: int) -> list[Array]:
        """Return, each in ascending order, the groups of at least ``least`` points in a grid cell.

        The cells are so small that all points of a group are within the radius of each other.
        """
        if len(points) < least:
            return []
        values = self._points[points]
        side = self._radius / values.shape[1] ** (1 / self._p) * (1 - 1e-3)
        cells = np.floor((values - values.min(axis=0)) / side)
        order = np.lexsort(cells.T)
        changes = np.flatnonzero(np.diff(cells[order], axis=0).any(axis=1)) + 1
        edges = np.concatenate([[0], changes, [len(points)]])
        groups = (order[edges[i] : edges[i + 1]] for i in np.flatnonzero(np.diff(edges) >= least))
        # Rounding may have put points that are far apart into one cell.
        return [points[each] for each in groups if self._diameter(values[each]) < self._radius]

    def _diameter(self, values: Array) -> float:
        return float(np.linalg.norm(np.ptp(values, axis=0), self._p))

    def surroundings(self, groups: Sequence[Array], points: Array) -> Pairs:
        """Yield each group with those of ``points`` that may be within the radius of a member."""
        tree = self._tree(points) if groups else None
        for group in groups:
            assert tree is not None
            values = self._points[group]
            centre = (values.min(axis=0) + values.max(axis=0)) / 2
            reach = self._radius + np.linalg.norm(values - centre, self._p, axis=1).max()
            near = KDTree(centre[None]).sparse_distance_matrix(
                tree, reach * (1 + SLACK), self._p, output_type="ndarray"
            )
            yield group, points[near["j"]]
