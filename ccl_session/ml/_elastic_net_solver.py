"""The job that fits an elastic net."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from sklearn.linear_model import enet_path

from ccl_session._common.arrays import Array
from ccl_session.ml._centred_problem import CentredProblem
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._orthant import SquaresResult, minimise_squares

# With more columns, the Gram matrix costs more than the iteration's passes over the data.
DENSE_GRAM_COLUMNS, SPARSE_GRAM_COLUMNS = 2048, 128


class ElasticNetParams(NamedTuple):
    alpha: float
    l1_ratio: float
    intercept: bool
    positive: bool
    tol: float
    max_iter: int
    selection: str
    seed: int


class ElasticNetResult(NamedTuple):
    """Each field has an entry for each target."""

    coefficients: Array
    intercepts: Array
    gaps: Array
    steps: list[int]
    converged: list[bool]


def fit(
    local: LocalMatrix, y: Any, weights: Any, start: Array, params: ElasticNetParams
) -> ElasticNetResult | None:
    """Fit each target, from its row of ``start``. Rank 0 returns the result."""
    problem = CentredProblem(local, y, weights, len(start), params.intercept)
    start = (np.maximum(start, 0) if params.positive else start) * (problem.x_squares > 0)
    if problem.width <= (SPARSE_GRAM_COLUMNS if local.rows.is_sparse else DENSE_GRAM_COLUMNS):
        gram, rhs = problem.normal_equations()
        if local.handle.rank != 0:
            return None
        found = [
            _coordinate_descent(problem, gram, rhs, target, each, params)
            for target, each in enumerate(start)
        ]
    else:
        l1, l2 = params.alpha * problem.weight * np.array([params.l1_ratio, 1 - params.l1_ratio])
        limits = params.positive, params.tol, params.max_iter
        found = [
            minimise_squares(problem, target, each, l1, l2, *limits)
            for target, each in enumerate(start)
        ]
    points, gaps, steps, converged = zip(*found, strict=True)
    coefficients = np.array(points)
    return ElasticNetResult(
        coefficients,
        problem.intercepts(coefficients),
        np.array(gaps) / problem.weight,
        list(steps),
        list(converged),
    )


def _coordinate_descent(
    problem: CentredProblem,
    gram: Array,
    rhs: Array,
    target: int,
    start: Array,
    params: ElasticNetParams,
) -> SquaresResult:
    """Run scikit-learn's solver, which releases the GIL, on the Gram matrix."""
    y_squares = problem.y_squares[target]
    if y_squares == 0:
        return SquaresResult(np.zeros_like(start), 0.0, 0, True)
    # Given the Gram matrix, it needs of X only the shape, and of y only the norm.
    _, coefficients, [gap], [steps] = enet_path(
        np.zeros((1, problem.width)),
        np.sqrt([y_squares]),
        l1_ratio=params.l1_ratio,
        alphas=np.array([params.alpha * problem.weight]),
        precompute=np.ascontiguousarray(gram),
        Xy=np.ascontiguousarray(rhs[:, target]),
        coef_init=start,
        return_n_iter=True,
        positive=params.positive,
        check_input=False,
        tol=params.tol,
        max_iter=params.max_iter,
        selection=params.selection,
        random_state=params.seed,
    )
    converged = steps < params.max_iter or gap <= params.tol * y_squares
    return SquaresResult(coefficients[:, 0], gap, int(steps), bool(converged))
