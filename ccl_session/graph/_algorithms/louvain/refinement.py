"""Leiden's refinement phase: each community is built again from its vertices, in connected parts.

Every vertex starts as a part by itself. One that is still alone joins the neighbouring part of its
community that gains most modularity. No vertex ever leaves a part of several, so each is connected.
"""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.graph._algorithms.louvain.level import Level
from ccl_session.graph._algorithms.louvain.local_moving import Sweeps, random_batches
from ccl_session.graph._kernels import cpu
from ccl_session.graph._kernels.block import Communities
from ccl_session.graph._partition.grid import ALONE


def refine(level: Level, labels: Array, sweeps: Sweeps) -> Array | None:
    """Return each vertex's part, which is named after one of them, or None if no merge gains."""
    lists, singletons = level.lists, level.singletons()
    parts, slots = level.communities(singletons), lists.xp.flatnonzero(lists.block.row_lengths())
    if lists.minor.comm is ALONE:
        order = sweeps.random.permutation(slots).astype("int32")
        cpu.move_in_turn(lists.block, parts, order, labels)
    else:
        _merge_in_batches(level, parts, labels, slots, sweeps.random)
    sweeps.on_step()
    return parts.labels if bool((parts.labels != singletons).any()) else None


def _merge_in_batches(
    level: Level, parts: Communities, labels: Array, slots: Array, random: np.random.Generator
) -> None:
    xp, kernels, everyone = level.lists.xp, level.lists.kernels, level.lists.minor
    best_moves = kernels.best_moves(level.lists.block, parts, labels)
    is_alone, wanted = xp.ones(everyone.span, bool), xp.full(everyone.span, -1, "int32")
    for batch in random_batches(slots, random):
        moves, _ = best_moves(batch[is_alone[everyone.own][batch]])
        if everyone.comm.size > 1:
            moves = everyone.comm.allgatherv(moves)
        # Joining a vertex that leaves at the same time would make a part that is not connected.
        # Of two vertices that want each other, the lesser stays.
        vertices, targets = moves[:, 0], moves[:, 1]
        wanted[vertices] = targets
        onward = wanted[targets]
        wanted[vertices] = -1
        moves = moves[(onward < 0) | ((onward == vertices) & (targets < vertices))]
        kernels.apply_moves(parts, moves)
        is_alone[moves[:, 1]] = False
