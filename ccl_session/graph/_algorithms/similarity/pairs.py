"""The job that scores the user's pairs of vertices."""

from __future__ import annotations

import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, ceil_div, to_host
from ccl_session.graph._algorithms.similarity.measures import Measure, has_neighbour_in
from ccl_session.graph._partition.intersections import sum_common
from ccl_session.graph._partition.local import LocalGraph
from ccl_session.graph._partition.requests import ask, numbers_of

# A hub's owner may get every rank's pairs, so only this many from each rank are under way at once.
_BATCH_PAIRS = 2**22


def score_pairs(graph: LocalGraph, pairs: pd.DataFrame, name: str) -> pd.DataFrame:
    xp, grid, measure = graph.xp, graph.grid, Measure(graph, name)
    first, second = (numbers_of(graph, pairs[end], f"the {end}") for end in ("first", "second"))
    values = None if measure.values is None else measure.values[grid.all_ranks.own]

    def answer(slots: Array, numbers: Array) -> list[Array]:
        sums = sum_common(graph.incoming, slots, numbers, values)
        return [measure.scores(slots, grid.indices(numbers), sums)]

    scores = xp.empty(len(pairs))
    batches = ceil_div(graph.world.allreduce(len(pairs), "max"), _BATCH_PAIRS)
    for batch in range(batches):
        rows = slice(batch * _BATCH_PAIRS, (batch + 1) * _BATCH_PAIRS)
        # The lower number mostly has the longer list.
        ends = xp.minimum(first[rows], second[rows]), xp.maximum(first[rows], second[rows])
        (scores[rows],) = ask(grid, answer, *ends)
        progress(grid.handle, batch + 1, batches)

    same = xp.flatnonzero(first == second)
    if name == "adamic_adar" and graph.world.allreduce(len(same)):
        # Only a vertex and itself can share a neighbour of degree 1, which adds 1 / log(1).
        is_leaf = graph.incoming.major_degrees() + graph.partition.loops == 1
        (has_leaf,) = grid.fetch(first[same], has_neighbour_in(graph, is_leaf).astype("int64"))
        scores[same[has_leaf > 0]] = xp.inf

    id_type = graph.partition.id_type
    table = {end: id_type.to_output(pairs[end]).copy() for end in ("first", "second")}
    return pd.DataFrame(table | {name: to_host(scores)}, pairs.index, copy=False)
