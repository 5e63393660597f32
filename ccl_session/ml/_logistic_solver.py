"""The job that fits a logistic regression, by L-BFGS in coordinates that undo the curvature.

Rank 0 runs the optimiser and tells the others what to evaluate. Were each to run its own, hosts
that round differently could come to disagree on the next call.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._labels import encode
from ccl_session.ml._moments import moments
from ccl_session.ml._share import Share, with_weights

# Steps between two measurements of the curvature.
ROUND = 10
# With more columns, only the curvature's diagonal is measured.
DENSE_CURVATURE_LIMIT = 1024
# Below this scaled gradient, the rounding of the loss may hide all progress.
RESOLUTION = 1e-7
_STOP, _GRADIENT, _CURVATURE = range(3)


class Settings(NamedTuple):
    strength: float
    """``1 / C``."""
    intercept: bool
    class_weight: Any
    tol: float
    max_iter: int


class Solution(NamedTuple):
    classes: Array
    coefficients: Array
    intercepts: Array
    steps: int
    converged: bool


def log_probabilities(xp: Any, logits: Array) -> Array:
    """Logits have a row for each class, or one row for the second of two."""
    if len(logits) == 1:
        return -xp.logaddexp(0, xp.concatenate([logits, -logits]))
    logits = logits - logits.max(axis=0)
    return logits - xp.log(xp.exp(logits).sum(axis=0))


class _Objective:
    """The mean loss plus the penalty. A point has a row of coefficients for each logit.

    Its last column is the intercept for centred rows, or else stays zero.
    """

    def __init__(self, share: Share, codes: Array, classes: int, settings: Settings) -> None:
        weight, mean, _ = moments(share)
        self.origin = mean if settings.intercept else np.zeros_like(mean)
        self.rows, self.handle = share.rows.about(self.origin), share.handle
        self.shape = (1 if classes == 2 else classes, self.rows.width + 1)
        self.codes, self.classes = self.rows.xp.asarray(codes), self.rows.xp.arange(classes)
        self.weights: Array = self.rows.xp.divide(share.weights, weight)
        self.penalty = np.append(np.full(self.rows.width, settings.strength / weight), 0)
        self.constant = float(settings.intercept)
        self.evaluations = 0

    def serve(self) -> None:
        """What ranks other than 0 do."""
        while self._call(np.empty(1 + self.shape[0] * self.shape[1])) is not None:
            pass

    def stop(self) -> None:
        self._call(np.append(_STOP, np.zeros(self.shape)))

    def value_and_gradient(self, point: Array) -> tuple[float, Array]:
        sums = self._call(np.append(_GRADIENT, point))
        value = sums[0] + 0.5 * (self.penalty * point**2).sum()
        return value, sums[1:].reshape(self.shape) + self.penalty * point

    def curvature(self, point: Array) -> Array:
        """The Hessian's diagonal blocks, averaged over the logits; or just its diagonal."""
        sums = self._call(np.append(_CURVATURE, point))
        return sums + (self.penalty if sums.ndim == 1 else np.diag(self.penalty))

    def _call(self, request: Array) -> Array:
        self.handle.world.broadcast(request, out=request)
        if request[0] == _STOP:
            return None
        self.evaluations += 1
        progress(self.handle, self.evaluations)
        local = self._gradient if request[0] == _GRADIENT else self._curvature
        point = self.rows.xp.asarray(request[1:].reshape(self.shape))
        sums = to_host(self.handle.world.allreduce(local(point)))
        if request[0] == _CURVATURE and not np.isfinite(sums).all():
            raise ValueError("the data's values are too large: their squares overflow float64")
        return sums

    def _evaluate(self, point: Array, span: slice) -> tuple[Array, Array]:
        block = self.rows.block(span)
        return block, log_probabilities(self.rows.xp, point[:, :-1] @ block.T + point[:, -1:])

    def _gradient(self, point: Array) -> Array:
        xp = self.rows.xp
        loss, gradient = xp.zeros(1), xp.zeros(self.shape)
        for span in self.rows.spans(len(self.classes)):
            block, logs = self._evaluate(point, span)
            truth = (self.codes[span] == self.classes[:, None]) * self.weights[span]
            loss -= (logs * truth).sum()
            errors = xp.exp(logs[-len(point) :]) * self.weights[span] - truth[-len(point) :]
            gradient[:, :-1] += errors @ block
            gradient[:, -1] += errors.sum(axis=1) * self.constant
        return xp.concatenate([loss, gradient.ravel()])

    def _curvature(self, point: Array) -> Array:
        xp, size = self.rows.xp, self.shape[1]
        dense = size <= DENSE_CURVATURE_LIMIT
        total = xp.zeros((size, size) if dense else size)
        for span in self.rows.spans(len(self.classes)):
            block, logs = self._evaluate(point, span)
            spread = (xp.exp(logs) * -xp.expm1(logs)).mean(axis=0) * self.weights[span]
            block = xp.concatenate([block, xp.full((len(block), 1), self.constant)], axis=1)
            block *= xp.sqrt(spread)[:, None]
            total += block.T @ block if dense else (block * block).sum(axis=0)
        return total


def _whitener(curvature: Array) -> Array:
    """A matrix, or its diagonal, in whose coordinates the curvature is the identity."""
    diagonal = curvature if curvature.ndim == 1 else curvature.diagonal()
    scales = np.divide(1, np.sqrt(diagonal), out=np.zeros_like(diagonal), where=diagonal > 0)
    if curvature.ndim == 1:
        return scales
    values, vectors = np.linalg.eigh(curvature * scales * scales[:, None])
    return (vectors / np.sqrt(np.maximum(values, 1e-13))) @ vectors.T * scales


def _round(objective: _Objective, start: Array, steps: int, tol: float) -> tuple[Array, Any]:
    whitener = _whitener(objective.curvature(start))
    times = np.multiply if whitener.ndim == 1 else np.matmul

    def point_at(move: Array) -> Array:
        return start + times(move.reshape(start.shape), whitener)

    def evaluate(move: Array) -> tuple[float, Array]:
        value, gradient = objective.value_and_gradient(point_at(move))
        return value, times(gradient, whitener.T).ravel()

    options = {"maxiter": steps, "gtol": tol, "ftol": 0, "maxcor": steps}
    result = scipy.optimize.minimize(
        evaluate, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options
    )
    return point_at(result.x), result


def _minimise(objective: _Objective, settings: Settings) -> tuple[Array, int, bool]:
    point, steps = np.zeros(objective.shape), 0
    while steps < settings.max_iter:
        length = min(max(ROUND, steps // 2), settings.max_iter - steps)
        point, result = _round(objective, point, length, settings.tol)
        steps += result.nit
        gradient = np.abs(result.jac).max()
        if gradient <= settings.tol or result.nit == 0:
            return point, steps, gradient <= max(settings.tol, RESOLUTION)
        if result.nit < length and gradient <= RESOLUTION:
            return point, steps, True
    return point, steps, False


def _class_factors(share: Share, classes: Array, codes: Array, class_weight: Any) -> Array:
    weights = None if share.weights is None else to_host(share.weights)
    masses = np.bincount(codes, weights, len(classes)).astype(np.float64)
    masses = share.handle.world.allreduce(masses)
    if class_weight == "balanced":
        even = masses.sum() / len(classes)
        factors = np.divide(even, masses, out=np.zeros_like(masses), where=masses > 0)
    else:
        given, labels = class_weight or {}, classes.tolist()
        if (unknown := given.keys() - labels) and labels - given.keys():
            raise ValueError(f"class_weight names {unknown}, but the classes are {labels}")
        factors = np.array([given.get(label, 1) for label in labels], dtype=np.float64)
    if len(present := classes[masses * factors > 0]) < 2:
        raise ValueError(
            "LogisticRegression needs rows of at least 2 classes with a weight above zero, "
            f"but y has {len(present)} class(es): {present.tolist()}"
        )
    return factors


def fit(share: Share, y: Any, weights: Any, settings: Settings) -> Solution | None:
    share = with_weights(share, weights)
    classes, codes = encode(share, y)
    factors = share.rows.xp.asarray(
        _class_factors(share, classes, codes, settings.class_weight)[codes]
    )
    weights = factors if share.weights is None else factors * share.weights
    objective = _Objective(
        dataclasses.replace(share, weights=weights), codes, len(classes), settings
    )
    if share.handle.rank != 0:
        objective.serve()
        return None
    point, steps, converged = _minimise(objective, settings)
    objective.stop()
    coefficients = point[:, :-1].copy()
    intercepts = point[:, -1] - coefficients @ objective.origin
    return Solution(classes, coefficients, intercepts, steps, converged)
