"""The job that scores the user's pairs of vertices."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from ccl_session import progress
from ccl_session._common.arrays import Array, ceil_div, to_host
from ccl_session.graph._algorithms.similarity.measures import Measure, has_neighbour_in
from ccl_session.graph._partition.ids import IdType
from ccl_session.graph._partition.intersections import sum_common
from ccl_session.graph._partition.local import LocalGraph, as_frame
from ccl_session.graph._partition.requests import ask, numbers_of

ENDS = ["first", "second"]

# A hub's owner may get every rank's pairs, so only this many from each rank are under way at once.
_BATCH_PAIRS = 2**22
# Integer IDs are looked up in a table, if it needs no more cells than this.
_TABLE_CELLS_PER_VERTEX = 4


def score_pairs(graph: LocalGraph, pairs: pd.DataFrame, name: str) -> pd.DataFrame:
    xp, grid, measure = graph.xp, graph.grid, Measure(graph, name)
    first, second = look_up_integers(graph, [pairs[end] for end in ENDS]) or (
        numbers_of(graph, pairs[end], f"the {end}") for end in ENDS
    )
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

    table = {end: _as_output(graph.partition.id_type, pairs[end]) for end in ENDS}
    return as_frame(table | {name: to_host(scores)}, pairs.index)


def _as_output(id_type: IdType, ids: pd.Series) -> Any:
    if not id_type.is_encoded:
        return id_type.to_output(ids).copy()
    codes, distinct = pd.factorize(ids)
    return id_type.to_output(id_type.convert(pd.Series(distinct, dtype=ids.dtype))).take(codes)


def look_up_integers(graph: LocalGraph, columns: list[pd.Series]) -> list[Array] | None:
    """Like ``numbers_of``, whose hashing on the host can take longer than the scores.

    If an ID is absent, or the IDs don't suit a table or a GPU's search, all ranks return None.
    """
    xp, world, partition = graph.xp, graph.world, graph.partition
    dtypes = [partition.ids.dtype, *(column.dtype for column in columns)]
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind == "i" for dtype in dtypes)
    if not partition.num_vertices or world.allreduce(int(not is_plain), "max"):
        return None
    own = partition.id_type.to_array(partition.ids, xp)
    ids, numbers = world.allgatherv(own), world.allgatherv(graph.grid.own_numbers()[: len(own)])
    wanted = [partition.id_type.to_array(column, xp) for column in columns]
    low, high = int(ids.min()), int(ids.max())
    if high - low < _TABLE_CELLS_PER_VERTEX * len(ids):
        table = xp.zeros(high - low + 1, "int32")
        table[ids - low] = xp.arange(len(ids), dtype="int32")
        places = [table[xp.clip(column, low, high) - low] for column in wanted]
    elif xp is not np:
        order = xp.argsort(ids)
        places = [order[xp.searchsorted(ids[order[:-1]], column)] for column in wanted]
    else:
        return None
    absent = any(bool((ids[p] != column).any()) for p, column in zip(places, wanted, strict=True))
    return None if world.allreduce(int(absent), "max") else [numbers[p] for p in places]
