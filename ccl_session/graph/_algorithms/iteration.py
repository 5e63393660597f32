"""The convergence test and helpers that the power iterations share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session._common.checkpoints import CheckpointTimer
from ccl_session._common.validation import check_integer, check_real
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.grid import Grid
from ccl_session.graph._partition.local import LocalGraph

_State = TypeVar("_State")

# Testing for convergence synchronises the host with the GPU, so it is not done in every step.
_STEPS_PER_GPU_CHECK = 4
_TINY = 2.0**-500

# Without a ``max_iter``, an iteration takes the usual steps, and more if it is still converging.
_USUAL_STEPS = 1000
_MOST_STEPS = 100_000
# It has stalled if its least change has not fallen by this factor in so many steps.
_STALL_FACTOR = 0.99
_STALL_STEPS = 500
# A smaller change, in scores that sum to 1, may be only rounding.
_ROUNDING = 1e-12


class ConvergenceError(RuntimeError):
    """An iterative algorithm overflowed, or did not reach ``tol`` in ``max_iter`` steps."""


@dataclass(frozen=True)
class StoppingCriterion:
    """When a power iteration stops. ``name`` goes into its ``ConvergenceError``."""

    name: str
    tol: float
    max_iter: int
    #: Give up before ``max_iter`` if the change stalls below this.
    stall_below: float = 0.0
    #: Whether ``max_iter`` steps are known to reach ``tol``, were it not for rounding.
    is_enough: bool = False

    @classmethod
    def checked(
        cls, name: str, tol: float, max_iter: int | None, can_diverge: bool = False
    ) -> Self:
        """Check the user's arguments, and choose the limits if ``max_iter`` is None."""
        tol = check_real("tol", tol, 0)
        if max_iter is not None:
            return cls(name, tol, check_integer("max_iter", max_iter, 1))
        if not tol:
            return cls(name, tol, _USUAL_STEPS)
        return cls(name, tol, _MOST_STEPS, math.inf if can_diverge else _ROUNDING)

    def run(
        self,
        graph: LocalGraph,
        iterate: Callable[[Array | None], Iterator[tuple[Array, _State]]],
        vector_of: Callable[[_State], Array] = lambda state: state,
    ) -> _State:
        """Advance the steps of ``iterate`` until they converge, and return the last state.

        Each step yields its change, which is a scalar that is equal on all ranks, and its state.
        A checkpoint holds the state's vector, from which ``iterate`` goes on in a retry. Otherwise
        it is given None.
        """
        handle, interval = graph.grid.handle, 1 if graph.xp is np else _STEPS_PER_GPU_CHECK
        done, checkpoints = handle.checkpoint.load() or 0, CheckpointTimer(handle)
        steps = iterate(graph.by_slot(handle.checkpoint.load_parts().values()) if done else None)
        least = earlier = math.inf
        for step in range(done + 1, self.max_iter + 1):
            with np.errstate(all="ignore"):  # Overflow is reported below.
                measure, state = next(steps)
            progress(handle, step, None if self.tol else self.max_iter)
            if step < self.max_iter and checkpoints.is_due():
                checkpoints.save(step, graph.by_id(vector_of(state)))
            if step < self.max_iter and (not self.tol or step % interval):
                continue
            change = float(measure)
            if not math.isfinite(change):
                raise ConvergenceError(f"{self.name} overflowed within {step} steps")
            if change <= self.tol or not self.tol or (self.is_enough and step == self.max_iter):
                return state
            least = min(least, change)
            if step % _STALL_STEPS == 0:
                if _STALL_FACTOR * earlier < least < self.stall_below:
                    raise ConvergenceError(
                        f"{self.name} did not converge: after {step} steps the change is "
                        f"{change:.3g}, above tol={self.tol:g}, and has stopped falling"
                    )
                earlier = least
        raise ConvergenceError(
            f"{self.name} did not converge in max_iter={self.max_iter} steps: the last change "
            f"was {change:.3g}, above tol={self.tol:g}"
        )


class Momentum:
    """Nesterov's acceleration, for a power iteration on a symmetric matrix that proves slow.

    The steps that are needed then grow as a path's or a mesh's diameter, and not as its square.
    """

    def __init__(self, grid: Grid, enabled: bool) -> None:
        self._grid, self._enabled, self._steps = grid, enabled, 0

    def extrapolate(self, scores: Array) -> Array:
        """Take a step's scores, and return those that the next step should start from."""
        self._steps += 1
        # Steps count in pairs, since the square of a matrix has no negative eigenvalue.
        if not self._enabled or self._steps < _USUAL_STEPS or self._steps % 2:
            return scores
        if self._steps == _USUAL_STEPS:
            self._last, self._start, self._pairs = scores, scores, 0
        move = scores - self._last
        # Start again from rest when the steps go against the momentum.
        self._pairs = (self._pairs + 1) * (self._grid.sum((scores - self._start) * move)[0] > 0)
        self._last = scores
        self._start = self._grid.xp.maximum(scores + self._pairs / (self._pairs + 3) * move, 0)
        return self._start


def scaled_product(graph: LocalGraph, edges: Adjacency) -> Callable[[Array], Array]:
    """Return ``edges.product()``, scaled by a constant if tiny weights would underflow."""
    multiply, weights = edges.product(), edges.block.weights
    if weights is None or float(graph.grid.sum(weights)[0]) > _TINY:
        return multiply
    return lambda x: multiply(x / _TINY)


def safe_divide(x: Array, by: Array) -> Array:
    """Divide by a norm, and leave a zero vector as it is, without synchronising with the GPU."""
    return x / (by + (by == 0))
