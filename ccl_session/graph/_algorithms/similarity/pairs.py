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


def score_pairs(graph: LocalGraph, pairs: pd.DataFrame, name: str) -> pd.DataFrame:
    xp, grid, measure = graph.xp, graph.grid, Measure(graph, name)
    first, second = (_numbers(graph, pairs[end], f"the {end}") for end in ENDS)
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


def _numbers(graph: LocalGraph, ids: pd.Series, role: str) -> Array:
    """Like ``numbers_of``, whose hashing on the host would take most of a GPU's time."""
    numbers = None if graph.xp is np else search_integers(graph, ids)
    return numbers_of(graph, ids, role) if numbers is None else numbers


def search_integers(graph: LocalGraph, ids: pd.Series) -> Array | None:
    """Find the numbers of integer IDs by binary search. All ranks return None, or none does."""
    xp, world, partition = graph.xp, graph.world, graph.partition
    id_type = partition.id_type
    is_plain = isinstance(ids.dtype, np.dtype) and ids.dtype.kind == "i"
    if world.allreduce(int(not is_plain or id_type.dtype.kind != "i"), "max"):
        return None
    own = id_type.to_array(partition.ids, xp)
    slots = xp.argsort(own)
    own = own[slots]

    def answer(_: Array, asked: Array) -> list[Array]:
        if not len(own):
            return [xp.full(len(asked), -1, "int64")]
        places = xp.searchsorted(own[:-1], asked)
        return [xp.where(own[places] == asked, slots[places] * world.size + world.rank, -1)]

    wanted = id_type.to_array(ids, xp)
    # A rank's number is also that of its first slot.
    (numbers,) = ask(graph.grid, answer, partition.ownership.owners(wanted).astype("int32"), wanted)
    return None if world.allreduce(int((numbers < 0).any()), "max") else numbers.astype("int32")
