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
from ccl_session.graph._partition.local import LocalGraph

_State = TypeVar("_State")

# Testing for convergence synchronises the host with the GPU, so it is not done in every step.
_STEPS_PER_GPU_CHECK = 4
_TINY = 2.0**-500


class ConvergenceError(RuntimeError):
    """An iterative algorithm overflowed, or did not reach ``tol`` in ``max_iter`` steps."""


@dataclass(frozen=True)
class StoppingCriterion:
    """When a power iteration stops. ``name`` and ``hint`` go into its ``ConvergenceError``."""

    name: str
    tol: float
    max_iter: int
    hint: str

    @classmethod
    def checked(cls, name: str, tol: float, max_iter: int, hint: str = "") -> Self:
        return cls(
            name,
            check_real("tol", tol, 0),
            check_integer("max_iter", max_iter, 1),
            hint and f"; {hint}",
        )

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
                raise ConvergenceError(f"{self.name} overflowed within {step} steps{self.hint}")
            if change <= self.tol or not self.tol:
                return state
        raise ConvergenceError(
            f"{self.name} did not converge in max_iter={self.max_iter} steps: the last change "
            f"was {change:.3g}, above tol={self.tol:g}{self.hint}"
        )


def scaled_product(graph: LocalGraph, edges: Adjacency) -> Callable[[Array], Array]:
    """Return ``edges.product()``, scaled by a constant if tiny weights would underflow."""
    multiply, weights = edges.product(), edges.block.weights
    if weights is None or float(graph.grid.sum(weights)[0]) > _TINY:
        return multiply
    return lambda x: multiply(x / _TINY)


def safe_divide(x: Array, by: Array) -> Array:
    """Divide by a norm, and leave a zero vector as it is, without synchronising with the GPU."""
    return x / (by + (by == 0))
