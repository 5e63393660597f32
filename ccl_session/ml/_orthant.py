"""Minimisation of a smooth function plus an L1 penalty, by orthant-wise L-BFGS.

The method is Andrew and Gao's OWL-QN (2007), with the curvature restricted to the free variables.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session.ml._centred_problem import CentredProblem

MEMORY, MAX_HALVINGS = 20, 40
# Below this scaled gradient, the rounding of the loss may hide all progress.
RESOLUTION = 1e-7


class Iterate(NamedTuple):
    point: Array
    value: float
    """The smooth function's value, without the L1 penalty."""
    gradient: Array
    violation: float
    """The largest entry of the least subgradient, scaled by the curvature."""


def descend(
    evaluate: Callable[[Array], tuple[float, Array]],
    point: Array,
    l1: Array | float,
    curvature: Array,
    positive: bool = False,
) -> Iterator[Iterate]:
    """Yield the start and each later point, until rounding allows no further progress.

    ``evaluate`` gives the value and the gradient, and ``curvature`` is the Hessian's diagonal.
    """
    inverse = np.divide(1, curvature, out=np.zeros_like(curvature), where=curvature > 0)
    history: deque[tuple[Array, Array]] = deque(maxlen=MEMORY)
    value, gradient = evaluate(point)
    while True:
        at_zero = np.minimum(gradient + l1, 0) + (0 if positive else np.maximum(gradient - l1, 0))
        slope = np.where(point == 0, at_zero, gradient + l1 * np.sign(point))
        yield Iterate(point, value, gradient, float(np.abs(slope * np.sqrt(inverse)).max()))

        orthant = np.sign(np.where(point == 0, -slope, point))
        free = np.flatnonzero(orthant)
        direction = np.zeros_like(point)
        pairs = [(move[free], change[free]) for move, change in history]
        direction[free] = -_newton_step(slope[free], inverse[free], pairs)
        for halvings in range(MAX_HALVINGS):
            trial = point + direction / 2**halvings
            trial[(trial * orthant < 0) & (positive or np.greater(l1, 0))] = 0
            if (expected := slope @ (trial - point)) >= 0:
                continue
            new_value, new_gradient = evaluate(trial)
            if new_value - value + (l1 * (abs(trial) - abs(point))).sum() <= 1e-4 * expected:
                history.append((trial - point, new_gradient - gradient))
                point, value, gradient = trial, new_value, new_gradient
                break
        else:
            if not history:
                return
            history.clear()


def _newton_step(slope: Array, inverse: Array, pairs: Iterable[tuple[Array, Array]]) -> Array:
    """Apply L-BFGS's estimate of the inverse Hessian, by the two-loop recursion."""
    usable = [
        (move, change, product)
        for move, change in pairs
        if (product := move @ change) > 1e-12 * (change @ (inverse * change)) > 0
    ]
    step, factors = slope.copy(), []
    for move, change, product in reversed(usable):
        factors.append(move @ step / product)
        step -= factors[-1] * change
    step *= inverse
    if usable:
        _, change, product = usable[-1]
        step *= product / (change @ (inverse * change))
    for move, change, product in usable:
        step += (factors.pop() - change @ step / product) * move
    return step


class SquaresResult(NamedTuple):
    point: Array
    gap: float
    steps: int
    converged: bool


def minimise_squares(
    problem: CentredProblem,
    target: int,
    start: Array,
    l1: float,
    l2: float,
    positive: bool,
    tol: float,
    max_steps: int,
) -> SquaresResult:
    """Minimise ``|X @ w - y|^2 / 2 + l1 * |w|_1 + l2 * |w|^2 / 2``, on all ranks together.

    It stops when the duality gap is at most ``tol * |y|^2``. Rank 0 runs the optimiser, and the
    others evaluate its points.
    """
    world, y = problem.handle.world, problem.target(target)
    y_squares = float(problem.y_squares[target])

    def evaluate(point: Array) -> tuple[float, Array]:
        gradient, squares = problem.products(problem.predictions(point) - y)
        return (squares + l2 * (point @ point)) / 2, gradient + l2 * point

    if world.rank != 0:
        while not isinstance(request := world.broadcast_object(None), SquaresResult):
            evaluate(request)
        return request

    def evaluate_on_all(point: Array) -> tuple[float, Array]:
        return evaluate(world.broadcast_object(point))

    iterates = descend(evaluate_on_all, start, l1, problem.x_squares + l2, positive)
    for steps, current in enumerate(iterates):
        progress(problem.handle, steps, max_steps)
        gap = _duality_gap(current, l1, l2, positive)
        if (converged := gap <= tol * y_squares) or steps == max_steps:
            break
    else:
        converged = current.violation <= RESOLUTION * np.sqrt(y_squares)
    result = SquaresResult(current.point, gap, steps, bool(converged))
    world.broadcast_object(result)
    return result


def _duality_gap(current: Iterate, l1: float, l2: float, positive: bool) -> float:
    """Bound the distance from the least value. Without any penalty, estimate it."""
    w, value, gradient, violation = current
    if not l1 and not l2:
        return violation**2
    penalty, gaps = l1 * np.abs(w).sum(), []
    if l1:
        # The residual, shrunk until it is feasible, is a point of the lasso's dual.
        shrink = l1 / max((-gradient if positive else np.abs(gradient)).max(), l1)
        gaps.append((1 - shrink) ** 2 * value + penalty + shrink * (w @ gradient))
    if l2:
        pull = l2 * w - gradient
        excess = np.maximum((pull if positive else np.abs(pull)) - l1, 0)
        gaps.append(penalty + l2 * (w @ w) / 2 - w @ pull + excess @ excess / (2 * l2))
    return max(float(min(gaps)), 0.0)
