"""The job that fits a logistic regression, by preconditioned L-BFGS, or OWL-QN for an L1 penalty.

Rank 0 runs the optimiser and tells the other ranks what to evaluate. If each rank ran its own,
hosts that round differently could disagree on the next collective.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from ccl_session import progress
from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session._common.checkpoints import CheckpointTimer
from ccl_session.ml._cuda.launch import compile_together
from ccl_session.ml._labels import encode_labels
from ccl_session.ml._local import LocalMatrix, with_weights
from ccl_session.ml._logistic_loss import LocalLoss
from ccl_session.ml._moments import moments
from ccl_session.ml._orthant import RESOLUTION, descend

# Steps between two measurements of the curvature.
ROUND = 10
MEMORY_ELEMENTS = 1 << 22
# With more columns, only the curvature's diagonal is measured.
DENSE_CURVATURE_LIMIT, SPARSE_CURVATURE_LIMIT = 1024, 128
_STOP, _GRADIENT, _CURVATURE, _SAVE = range(4)


class LogisticParams(NamedTuple):
    l1: float
    l2: float
    """The penalties' factors, beside the sum of the losses."""
    intercept: bool
    class_weight: Any
    tol: float
    max_iter: int
    start: tuple[Array, Array] | None = None
    """The coefficients and intercepts of a warm start."""


class LogisticResult(NamedTuple):
    classes: Array
    coefficients: Array
    intercepts: Array
    steps: int
    converged: bool


class _Objective:
    """The mean loss plus the L2 penalty, as a function of a point in parameter space.

    A point has a row of coefficients for each logit. Its last column is the intercept for the
    centred rows, and stays zero if no intercept is fitted.
    """

    def __init__(
        self, local: LocalMatrix, codes: Array, classes: int, params: LogisticParams
    ) -> None:
        weight, mean, variance = moments(local)
        self.origin = mean if params.intercept else np.zeros_like(mean)
        rows, self.handle = local.rows.centred_at(self.origin), local.handle
        self.shape = (1 if classes == 2 else classes, rows.width + 1)
        self._loss = LocalLoss(rows, codes, rows.xp.divide(local.weights, weight))
        limit = SPARSE_CURVATURE_LIMIT if rows.is_sparse else DENSE_CURVATURE_LIMIT
        self._has_dense_curvature = self.shape[1] <= limit and not params.l1
        penalised = np.append(np.full(rows.width, 1 / weight), 0)
        self.l1, self.penalty = params.l1 * penalised, params.l2 * penalised
        #: The columns that are not zero once they are centred.
        self._varies = np.append((variance > 0) | (mean != self.origin), params.intercept)
        self.constant = float(params.intercept)
        self.evaluations = 0
        self._checkpoints = CheckpointTimer(self.handle)

    def serve(self) -> None:
        """Evaluate rank 0's requests until it calls ``stop``. All other ranks run this."""
        while self._call(np.empty(1 + self.shape[0] * self.shape[1])) is not None:
            pass

    def stop(self) -> None:
        self._call(np.append(_STOP, np.zeros(self.shape)))

    def save_if_due(self, point: Array, steps: int) -> None:
        if self._checkpoints.is_due_here():
            self._call(np.append(_SAVE, point), steps)

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        sums = self._call(np.append(_GRADIENT, point))
        value = sums[0] + 0.5 * (self.penalty * point**2).sum()
        return value, sums[1:].reshape(self.shape) * self._varies + self.penalty * point

    def curvature(self, point: Array) -> Array:
        """Return the mean of the Hessian's diagonal blocks, or for wide data its diagonal."""
        sums = self._call(np.append(_CURVATURE, point))
        if sums.ndim == 1:
            return sums * self._varies + self.penalty
        return sums * np.outer(self._varies, self._varies) + np.diag(self.penalty)

    def _call(self, request: Array, steps: int = 0) -> Array:
        self.handle.world.broadcast(request, out=request)
        if request[0] == _STOP:
            return None
        if request[0] == _SAVE:
            self._checkpoints.save((request[1:].reshape(self.shape), steps))
            return request
        self.evaluations += 1
        progress(self.handle, self.evaluations)
        point, world = request[1:].reshape(self.shape), self.handle.world
        if request[0] == _GRADIENT:
            return world.allreduce(self._loss.value_and_gradient(point))
        sums = world.allreduce(self._loss.curvature(point, self._has_dense_curvature))
        if not np.isfinite(sums).all():
            raise ValueError("the data's values are too large: their squares overflow float64")
        return sums


def _preconditioner(curvature: Array) -> Array:
    """Return a change of coordinates, or its diagonal, that makes the curvature the identity."""
    diagonal = curvature if curvature.ndim == 1 else curvature.diagonal()
    scales = np.divide(1, np.sqrt(diagonal), out=np.zeros_like(diagonal), where=diagonal > 0)
    if curvature.ndim == 1:
        return scales
    values, vectors = np.linalg.eigh(curvature * scales * scales[:, None])
    return (vectors / np.sqrt(np.maximum(values, 1e-13))) @ vectors.T * scales


def _round(objective: _Objective, start: Array, steps: int, tol: float) -> tuple[Array, Any]:
    preconditioner = _preconditioner(objective.curvature(start))
    times = np.multiply if preconditioner.ndim == 1 else np.matmul

    def point_at(move: Array) -> Array:
        return start + times(move.reshape(start.shape), preconditioner)

    def evaluate(move: Array) -> tuple[float, Array]:
        value, gradient = objective.value_and_gradient(point_at(move))
        return value, times(gradient, preconditioner.T).ravel()

    # SciPy holds the GIL in each step, for a time that grows with the memory times the size.
    memory = min(steps, max(ROUND, MEMORY_ELEMENTS // start.size))
    options = {"maxiter": steps, "gtol": tol, "ftol": 0, "maxcor": memory}
    result = scipy.optimize.minimize(
        evaluate, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
    )
    return point_at(result.x), result


def _start(objective: _Objective, params: LogisticParams) -> Array:
    if params.start is None:
        return np.zeros(objective.shape)
    coefficients, intercepts = params.start
    centred = (intercepts + coefficients @ objective.origin) * objective.constant
    return np.column_stack([coefficients, centred])


def _minimise_with_l1(objective: _Objective, params: LogisticParams) -> tuple[Array, int, bool]:
    point, done = objective.handle.checkpoint.load() or (_start(objective, params), 0)
    shape = objective.shape

    def evaluate(flat: Array) -> tuple[float, Array]:
        value, gradient = objective.value_and_gradient(flat.reshape(shape))
        return value, gradient.ravel()

    # The curvature is that at zero, so that `tol` means the same from any start.
    l1, curvature = (
        np.tile(each, shape[0]) for each in (objective.l1, objective.curvature(np.zeros(shape)))
    )
    for steps, current in enumerate(descend(evaluate, point.ravel(), l1, curvature), done):
        point = current.point.reshape(shape)
        if current.violation <= params.tol or steps >= params.max_iter:
            return point, steps, current.violation <= params.tol
        objective.save_if_due(point, steps)
    return point, steps, current.violation <= RESOLUTION


def _minimise(objective: _Objective, params: LogisticParams) -> tuple[Array, int, bool]:
    point, steps = objective.handle.checkpoint.load() or (_start(objective, params), 0)
    while steps < params.max_iter:
        length = min(max(ROUND, steps // 2), params.max_iter - steps)
        point, result = _round(objective, point, length, params.tol)
        steps += result.nit
        gradient = np.abs(result.jac).max()
        if gradient <= params.tol or result.nit == 0:
            return point, steps, gradient <= max(params.tol, RESOLUTION)
        if result.nit < length and gradient <= RESOLUTION:
            return point, steps, True
        objective.save_if_due(point, steps)
    return point, steps, False


def _class_factors(local: LocalMatrix, classes: Array, codes: Array, class_weight: Any) -> Array:
    if local.weights is None and class_weight != "balanced":
        class_totals = np.ones(len(classes))  # It matters only that each class has a row.
    else:
        weights = None if local.weights is None else to_host(local.weights)
        class_totals = np.bincount(to_host(codes), weights, len(classes)).astype(np.float64)
        class_totals = local.handle.world.allreduce(class_totals)
    if class_weight == "balanced":
        even = class_totals.sum() / len(classes)
        factors = np.divide(
            even, class_totals, out=np.zeros_like(class_totals), where=class_totals > 0
        )
    else:
        by_label, labels = class_weight or {}, classes.tolist()
        if (unknown := by_label.keys() - labels) and labels - by_label.keys():
            raise ValueError(f"class_weight names {unknown}, but the classes are {labels}")
        factors = np.array([by_label.get(label, 1) for label in labels], dtype=np.float64)
    if len(present := classes[class_totals * factors > 0]) < 2:
        raise ValueError(
            "LogisticRegression needs rows of at least 2 classes whose sample_weight and "
            f"class_weight are above zero, but y has {len(present)} class(es): {present.tolist()}"
        )
    return factors


def fit(local: LocalMatrix, y: Any, weights: Any, params: LogisticParams) -> LogisticResult | None:
    if local.rows.has_kernels:
        own = ((local.rows.data.dtype, file) for file in ("gram.cu", "rows.cu"))
        compile_together(*own, (np.float64, "rows.cu"), (np.float64, "softmax.cu"))
    local = with_weights(local, weights)
    classes, codes = encode_labels(local, y)
    factors = _class_factors(local, classes, codes, params.class_weight)
    factors = local.rows.xp.asarray(get_array_module(codes).asarray(factors)[codes])
    weights = factors if local.weights is None else factors * local.weights
    objective = _Objective(dataclasses.replace(local, weights=weights), codes, len(classes), params)
    if params.start and (found := params.start[0].shape) != (objective.shape[0], local.rows.width):
        raise ValueError(
            f"warm_start has coefficients of the shape {found}, but the data has "
            f"{len(classes)} classes and {local.rows.width} columns"
        )
    if local.handle.rank != 0:
        objective.serve()
        return None
    point, steps, converged = (_minimise_with_l1 if params.l1 else _minimise)(objective, params)
    objective.stop()
    coefficients = point[:, :-1].copy()
    intercepts = point[:, -1] - coefficients @ objective.origin
    if len(intercepts) > 1:
        intercepts -= intercepts.mean()  # Adding to all logits changes no probability.
    return LogisticResult(classes, coefficients, intercepts, steps, converged)
