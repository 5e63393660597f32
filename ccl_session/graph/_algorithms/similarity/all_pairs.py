"""The job that scores every pair of vertices with a common neighbour.

A pair is scored by the owner of its second vertex, which has all the edges into that vertex. The
ranks take turns to broadcast the lists of their first vertices, and each rank follows those lists
a second hop, a few at a time. However large a hub is, one first vertex then gives a rank no more
paths than the rank has edges.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.graph._algorithms.similarity.best import Best, best_first
from ccl_session.graph._algorithms.similarity.measures import Measure, has_neighbour_in
from ccl_session.graph._kernels.arrays import indptr_of, pack_keys, unpack_keys
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._kernels.plain.intersections import sum_runs
from ccl_session.graph._partition.id_order import IdOrder
from ccl_session.graph._partition.intersections import (
    blocks_in_turn,
    lists_by_neighbour,
    whole_lists,
)
from ccl_session.graph._partition.local import LocalGraph, as_frame
from ccl_session.graph._partition.requests import mask_of

# How many paths are followed at once. A CPU's fit in its cache, and a GPU needs more to be busy.
_HOST_PATHS = 2**18
_DEVICE_PATHS = 2**24


class _Pairs(NamedTuple):
    firsts: Array  # Indices of ``all_ranks``.
    seconds: Array  # Slots.
    scores: Array


class _Paths:
    """The paths of two edges from the chosen first vertices to this rank's vertices."""

    def __init__(self, graph: LocalGraph, name: str, chosen: Array) -> None:
        self.graph, self.measure = graph, Measure(graph, name)
        edges, everyone = graph.incoming.unweighted(), graph.grid.all_ranks
        self._first_hops = whole_lists(edges, everyone, chosen)
        self._second_hops = lists_by_neighbour(edges, everyone, has_neighbour_in(graph, chosen))

    def turns(self) -> Iterator[tuple[int, CsrBlock]]:
        """Yield each rank's first index and lists. All ranks must do this together."""
        for rank, lists in blocks_in_turn(self.graph.world, self._first_hops):
            yield rank * lists.height, lists

    def batches(self, first: int, lists: CsrBlock, rows: Array) -> Iterator[Array]:
        """Split some rows of a turn's lists into batches, leaving out those without paths."""
        xp, grid = self.graph.xp, self.graph.grid
        paths = sum_runs(self._second_hops.row_lengths()[lists.indices], lists.row_lengths())
        rows = rows[paths[rows] > 0]
        totals, start = to_host(xp.cumsum(paths[rows])), 0
        limit = _HOST_PATHS if xp is np else _DEVICE_PATHS
        while start < len(rows):
            stop = int(totals.searchsorted(totals[start] + limit))
            yield rows[start:stop]
            progress(grid.handle, first + lists.height * stop // len(rows), grid.all_ranks.span)
            start = stop

    def score(self, first: int, lists: CsrBlock, rows: Array) -> _Pairs:
        """Score a batch. A pair that only a loop joins gets 0, as does a vertex with itself."""
        lengths, edges = lists.edges_of(rows)
        batch = CsrBlock(indptr_of(lengths), lists.indices[edges], None, lists.width)
        two_hops = self.graph.incoming.kernels.two_hops
        places, seconds, sums = two_hops(batch, self._second_hops, self.measure.values)
        firsts = (rows + first).astype("int32")[places]
        scores = self.measure.scores(seconds, firsts, sums)
        if first == self.graph.grid.all_ranks.own.start:
            scores[firsts == seconds + first] = 0
        return _Pairs(firsts, seconds, scores)


def score_all_pairs(
    graph: LocalGraph, vertices: pd.Series | None, name: str, topk: int | None
) -> pd.DataFrame:
    paths = _Paths(graph, name, mask_of(graph, vertices))
    firsts, seconds, scores = _every_pair(paths) if topk is None else _best_pairs(paths, topk)
    table = {"first": _ids(graph, firsts), "second": _ids(graph, seconds), name: scores}
    return as_frame(table, graph.row_labels(len(scores)))


def _ids(graph: LocalGraph, numbers: Array) -> Any:
    ids, places = graph.fetch_ids(numbers)
    return graph.partition.id_type.to_output(pd.Series(ids)).take(places)


def _every_pair(paths: _Paths) -> list[Array]:
    """Return host arrays of the first and second numbers, and of the scores."""
    xp, grid = paths.graph.xp, paths.graph.grid
    numbers, own_numbers = grid.all_ranks.all_numbers(xp), grid.own_numbers()
    columns = [[np.empty(0, dtype)] for dtype in ("int32", "int32", "float64")]
    for first, lists in paths.turns():
        for rows in paths.batches(first, lists, xp.arange(lists.height)):
            firsts, seconds, scores = paths.score(first, lists, rows)
            kept = scores > 0
            found = numbers[firsts[kept]], own_numbers[seconds[kept]], scores[kept]
            for column, part in zip(columns, found, strict=True):
                column.append(to_host(part))
    return [np.concatenate(columns.pop(0)) for _ in range(3)]


def _best_pairs(paths: _Paths, topk: int) -> list[Array]:
    """Like ``_every_pair``, but give rank 0 the best ``topk`` in order, and the others none."""
    graph, xp = paths.graph, paths.graph.xp
    order = IdOrder.of(graph)
    ordinals, best = graph.grid.all_ranks.allgather(order.ordinals), Best(xp, topk)
    for first, lists in paths.turns():
        # In this order, once a vertex can have no pair among the best, neither can later ones.
        bounds = paths.measure.highest_scores(lists)
        keys = ordinals[first : first + lists.height].astype("int64") << 32
        for rows in paths.batches(first, lists, best_first(bounds, keys)):
            if not bool(best.admits(bounds[rows[0]], keys[rows[0]])):
                break
            firsts, seconds, scores = paths.score(first, lists, rows)
            kept = xp.flatnonzero(scores >= best.last_score)
            best.add(scores[kept], pack_keys(ordinals[firsts[kept]], order.ordinals[seconds[kept]]))
    scores, keys = best.gather(graph.world)
    return [*(to_host(order.numbers[end]) for end in unpack_keys(keys)), to_host(scores)]
