"""The local moving phase: vertices join the neighbouring community that gains most modularity.

A sweep takes the vertices in random batches. Those of a batch move together, each as if the others
stayed. The next sweep takes only the vertices that a neighbour's move has disturbed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ccl_session._common.arrays import Array, get_array_module
from ccl_session._common.splitmix import mix
from ccl_session.graph._algorithms.louvain.level import GAIN_UNIT, Level
from ccl_session.graph._kernels import cpu
from ccl_session.graph._kernels.block import Communities
from ccl_session.graph._partition.grid import ALONE, counts_per_span

_BATCHES = 16
# Moving stops when a sweep gains less than this fraction of the gain so far. The last small gains
# take most of the time, and the refinement after coarsening recovers them.
_RELATIVE_TOL = 0.01


@dataclass(frozen=True)
class Sweeps:
    """The order of the sweeps on each level, and when they stop."""

    random: np.random.Generator
    threshold: float
    # Moves that are made together can undo each other, so their gains alone don't ensure an end.
    max_iter: int
    on_step: Callable[[], None]  # Called after each sweep.


def move_vertices(level: Level, labels: Array, sweeps: Sweeps) -> Array:
    """Return better labels, or the same ``labels`` object if no vertex moves."""
    lists, everyone = level.lists, level.lists.minor
    state = level.communities(labels)
    plan = _plan_in_turn if everyone.comm is ALONE else _plan_in_batches
    sweep = plan(level, state, sweeps.random)
    active, gained = lists.block.row_lengths(), 0.0
    for _ in range(sweeps.max_iter):
        gain = everyone.comm.allreduce(sweep(lists.xp.flatnonzero(active))) * GAIN_UNIT
        sweeps.on_step()
        gained += gain
        if gain <= max(sweeps.threshold, _RELATIVE_TOL * gained):
            break
        active = everyone.reduce_scatter(state.disturbed, "max").copy()
        state.disturbed.fill(0)
    return state.labels if gained else labels


def random_batches(slots: Array, random: np.random.Generator) -> Iterator[Array]:
    """Split int64 slots into int32 batches, of which every rank has the same number."""
    salt = random.integers(2**63, dtype="uint64")
    batches = (mix(slots.view("uint64") + salt) & np.uint64(_BATCHES - 1)).astype("uint8")
    order = get_array_module(slots).argsort(batches, kind="stable")
    slots, start = slots[order].astype("int32"), 0
    for count in counts_per_span(batches[order], 1, _BATCHES):
        yield slots[start : start + count]
        start += count


def _plan_in_batches(
    level: Level, state: Communities, random: np.random.Generator
) -> Callable[[Array], float]:
    """Return a function that sweeps over some of this rank's slots, and returns their gain."""
    kernels, comm = level.lists.kernels, level.lists.minor.comm
    best_moves = kernels.best_moves(level.lists.block, state)

    def sweep(slots: Array) -> float:
        gained = 0.0
        for batch in random_batches(slots, random):
            moves, gain = best_moves(batch)
            kernels.apply_moves(state, comm.allgatherv(moves) if comm.size > 1 else moves)
            gained += gain
        return gained

    return sweep


def _plan_in_turn(
    level: Level, state: Communities, random: np.random.Generator
) -> Callable[[Array], float]:
    """Like ``_plan_in_batches``, for a level that this rank has all of, in host memory."""
    block = level.lists.block
    return lambda slots: cpu.move_in_turn(block, state, random.permutation(slots).astype("int32"))
