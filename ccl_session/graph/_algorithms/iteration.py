"""Runs a power iteration until it settles, or says that it didn't."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session._common.validation import check_integer, check_real
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.local import LocalGraph

_State = TypeVar("_State")

# Reading the change makes the host wait for the GPU, which then waits for the host.
_STEPS_PER_GPU_CHECK = 4
_TINY = 2.0**-500


class ConvergenceError(RuntimeError):
    """An algorithm diverged, or did not reach ``tol`` in ``max_iter`` steps."""


@dataclass(frozen=True)
class Stopping:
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

    def run(self, graph: LocalGraph, steps: Iterator[tuple[Array, _State]]) -> _State:
        """Each step gives its change, a scalar that is the same on all ranks, and its state."""
        interval = 1 if graph.xp is np else _STEPS_PER_GPU_CHECK
        for step in range(1, self.max_iter + 1):
            with np.errstate(all="ignore"):  # Overflow is reported below.
                measure, state = next(steps)
            progress(graph.grid.handle, step, None if self.tol else self.max_iter)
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


def proportional_product(graph: LocalGraph, edges: Adjacency) -> Callable[[Array], Array]:
    """The product up to a factor, chosen so that the tiniest weights do not underflow in it."""
    multiply, weights = edges.product(), edges.block.weights
    if weights is None or float(graph.grid.sum(weights)[0]) > _TINY:
        return multiply
    return lambda x: multiply(x / _TINY)


def divide(x: Array, by: Array) -> Array:
    """Divides by a norm. A zero vector stays one, without a look at it from the host."""
    return x / (by + (by == 0))
