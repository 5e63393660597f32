"""The job that fits linear and ridge regressions, by the fastest method that is accurate enough."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array
from ccl_session.ml import _ridge_solvers as solvers
from ccl_session.ml._centred_problem import CentredProblem
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._orthant import minimise_squares
from ccl_session.ml._svd import EXACT_COLUMNS, r_factor, tsqr

# An iteration stops when the gradient has fallen by this factor, or after so many steps.
TOLERANCE, MAX_STEPS = 1e-10, 10_000
# A direction is put down to the rounding of stored values only if it is below this fraction of the
# columns' spread. So columns that vary in their last few digits alone still count.
MAX_ROUNDING = 0.02


class LeastSquaresResult(NamedTuple):
    coefficients: Array
    """One row for each target."""
    intercepts: Array
    rank: int | None = None
    singular_values: Array = None
    ignored: tuple[int, ...] = ()
    """The columns that vary, but only by float64's rounding error."""
    converged: bool = True


def fit(
    local: LocalMatrix, y: Any, weights: Any, penalties: Array, intercept: bool, positive: bool
) -> LeastSquaresResult | None:
    """Fit a ridge regression with a penalty, possibly zero, for each target. Rank 0 returns it."""
    problem = CentredProblem(local, y, weights, len(penalties), intercept)
    world = local.handle.world
    if local.rows.is_sparse and problem.width > EXACT_COLUMNS:
        iterate = _iterate_non_negative if positive else _conjugate_gradients
        found, converged = zip(
            *(iterate(problem, *each) for each in enumerate(penalties)), strict=True
        )
        solution = np.array(found)
        return LeastSquaresResult(solution, problem.intercepts(solution), converged=all(converged))

    if penalties.all() and not positive and local.total > problem.width:
        gram, rhs = problem.normal_equations()
        direct = solvers.solve_by_cholesky(gram, rhs, penalties) if world.rank == 0 else None
        if (direct := world.broadcast_object(direct)) is not None:
            return LeastSquaresResult(direct, problem.intercepts(direct))
        factor = tsqr(local.handle, problem.augmented)
    else:
        factor = r_factor(local.handle, problem.augmented, local.total)
    return _solve_factor(problem, factor, penalties, positive) if world.rank == 0 else None


def _solve_factor(
    problem: CentredProblem, factor: Array, penalties: Array, positive: bool
) -> LeastSquaresResult:
    width, rank, values, ignored = problem.width, None, None, []
    if len(factor) > width:
        # With few rows, tsqr returns them unreduced, so the factor may not be triangular yet.
        factor = np.linalg.qr(factor, mode="r")[:width]
    design, rhs = factor[:, :width], factor[:, width:]
    solution = np.zeros((len(penalties), width))
    if not penalties.all():
        norms = np.linalg.norm(design, axis=0)
        noise = _rounding_errors(problem, norms)
        solution, rank = solvers.solve_min_norm(design, rhs, noise)
        values = np.linalg.svdvals(design)
        ignored = np.flatnonzero((norms <= noise) & (problem.x_squares > 0)).tolist()
        design = design * (norms > noise) if positive else design
    if positive:
        for target, penalty in enumerate(penalties):
            solution[target] = solvers.solve_non_negative(design, rhs[:, target], penalty)
    elif (ridge := penalties > 0).any():
        solution[ridge] = solvers.solve_ridge(design, rhs[:, ridge], penalties[ridge])
    return LeastSquaresResult(solution, problem.intercepts(solution), rank, values, tuple(ignored))


def _rounding_errors(problem: CentredProblem, norms: Array) -> Array:
    """Bound each column's rounding error, from storing X, centring it and the QR."""
    stored = np.finfo(problem.rows.dtype).eps * problem.magnitudes
    # Predictions are made in float64, so they could not resolve less than its rounding error.
    noise = np.maximum(
        np.minimum(stored, MAX_ROUNDING * norms), solvers.EPSILON * problem.magnitudes
    )
    return noise + solvers.EPSILON * 10 * np.sqrt(max(problem.local.total, problem.width)) * norms


def _conjugate_gradients(
    problem: CentredProblem, target: int, penalty: float
) -> tuple[Array, bool]:
    """Solve the normal equations without forming them (CGLS)."""
    world, residuals = problem.handle.world, problem.target(target)
    # Without a penalty, a preconditioner would change which solution has the least norm.
    scales = 1 / (problem.x_squares + penalty) if penalty else 1.0
    x, direction = np.zeros((2, problem.width))
    first = previous = np.inf
    for step in range(MAX_STEPS):
        descent = problem.products(residuals)[0] - penalty * x
        # Hosts may round differently, so they agree on the numbers that steer the iteration.
        size = world.allreduce(float(descent @ (scales * descent)), "max")
        first = first if step else size
        if size <= TOLERANCE**2 * first:
            return x, True
        direction = scales * descent + size / previous * direction
        image = problem.predictions(direction)
        own = float(problem.local.weighted_sum(image * image))
        length = size / world.allreduce(own + penalty * float(direction @ direction) / world.size)
        x, residuals, previous = x + length * direction, residuals - length * image, size
        progress(problem.handle, step + 1)
    return x, False


def _iterate_non_negative(
    problem: CentredProblem, target: int, penalty: float
) -> tuple[Array, bool]:
    start = np.zeros(problem.width)
    found = minimise_squares(problem, target, start, 0.0, penalty, True, TOLERANCE, MAX_STEPS)
    return found.point, found.converged
