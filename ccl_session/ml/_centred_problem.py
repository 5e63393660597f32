"""A regression's rows and targets, centred and weighted, and the products that solvers need."""

from __future__ import annotations

from typing import Any

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._gram import WeightedRows
from ccl_session.ml._local import (
    LocalMatrix,
    MatrixSpec,
    checked_columns,
    errors_on_all_ranks,
    with_weights,
)
from ccl_session.ml._moments import moments
from ccl_session.ml._rows import Rows
from ccl_session.ml._svd import gram_matrix


def read_targets(local: LocalMatrix, part: Any, count: int) -> Rows:
    with errors_on_all_ranks(local.handle):
        targets = checked_columns(local.rows.xp, part, MatrixSpec(count, np.dtype(np.float64), "y"))
    return targets


class CentredProblem:
    """One rank's part of the problem. All ranks make it, and call its methods, together."""

    def __init__(
        self, local: LocalMatrix, y: Any, weights: Any, count: int, intercept: bool
    ) -> None:
        self.local = local = with_weights(local, weights)
        self.handle, self.width = local.handle, local.rows.width
        targets = read_targets(local, y, count)
        self.weight, self.x_mean, x_variance = moments(local)
        _, self.y_mean, y_variance = moments(local, targets)
        #: The norms of the columns as they are stored.
        self.magnitudes = np.sqrt(self.weight) * np.hypot(self.x_mean, np.sqrt(x_variance))
        if not intercept:
            x_variance, y_variance = x_variance + self.x_mean**2, y_variance + self.y_mean**2
            self.x_mean, self.y_mean = np.zeros(self.width), np.zeros(count)
        #: The squared norms of the centred columns and targets.
        self.x_squares, self.y_squares = self.weight * x_variance, self.weight * y_variance
        self.rows = local.rows.centred_at(self.x_mean)
        self.targets = targets.centred_at(self.y_mean)
        self.augmented = WeightedRows(self.rows, self.targets, local.weights)

    def intercepts(self, coefficients: Array) -> Array:
        return self.y_mean - coefficients @ self.x_mean

    def normal_equations(self) -> tuple[Array, Array]:
        """Return ``X.T @ X`` and ``X.T @ y`` on the host."""
        gram = gram_matrix(self.handle, self.augmented)
        return gram[: self.width, : self.width], gram[: self.width, self.width :]

    def target(self, number: int) -> Array:
        return self.targets.block(slice(None))[:, number]

    def predictions(self, coefficients: Array) -> Array:
        """Return this rank's part of ``X @ coefficients``, for a vector on the host."""
        return self.rows.matmul(self.rows.xp.asarray(coefficients)[:, None])[:, 0]

    def products(self, values: Array) -> tuple[Array, float]:
        """Return the weighted ``X.T @ values`` and ``values @ values`` of all ranks."""
        xp, weights = self.rows.xp, self.local.weights
        weighted = values if weights is None else values * weights
        along = self.rows.transposed_matmul(weighted[:, None])[:, 0]
        sums = xp.concatenate([along, (weighted * values).sum(keepdims=True)])
        sums = to_host(self.handle.world.allreduce(sums))
        # Centring a sparse product leaves rounding errors in the constant columns.
        return sums[:-1] * (self.x_squares > 0), float(sums[-1])
