"""The LinearRegression and Ridge estimators."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from ccl_session import Comms
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml import _least_squares
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._base import Estimator
from ccl_session.ml._input import read_target
from ccl_session.ml._local import LocalMatrix, with_weights
from ccl_session.ml._moments import moments
from ccl_session.ml._params import check_flags, check_non_negative
from ccl_session.ml._rowwise import distribute_if_live, project
from ccl_session.ml._scores import score_on_client


class _LinearModel(MultiOutputMixin, RegressorMixin, Estimator):  # type: ignore[misc]
    fit_intercept: bool
    positive: bool
    coef_: Array
    intercept_: Array

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, penalties: Array
    ) -> _least_squares.LeastSquaresResult:
        check_flags(fit_intercept=self.fit_intercept, positive=self.positive)
        X, y, sample_weight = persist_together(self.comms, X, y, sample_weight)
        with self._fitting(X) as matrix:
            y, row_shape = read_target(y, type(self).__name__)
            count = row_shape[0] if row_shape else 1
            if len(penalties) not in (1, count):
                raise ValueError(f"alpha has {len(penalties)} values, but y has {count} targets")
            solution: _least_squares.LeastSquaresResult = matrix.run(
                _least_squares.fit,
                matrix.align(y, "y"),
                matrix.weights(sample_weight),
                np.resize(penalties, count),
                self.fit_intercept,
                self.positive,
            )
            self.coef_ = solution.coefficients if row_shape else solution.coefficients[0]
            intercept = solution.intercepts if row_shape else solution.intercepts[0]
            self.intercept_ = intercept if self.fit_intercept else 0.0
        return solution

    def predict(self, X: Any) -> Any:
        """The predicted targets of each row."""
        checked = self._fitted_input(X)
        return self._apply(checked, partial(project, matrix=self.coef_.T, offset=self.intercept_))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R squared, averaged over the targets."""
        X, y, sample_weight = persist_together(self.comms, X, y, sample_weight)
        matrix = distribute_if_live(self.comms, self._fitted_input(X), "score")
        if matrix is None:
            return score_on_client(r2_score, y, self.predict(X), sample_weight)
        matrix.require_rows(2, "R squared")
        targets = matrix.align(read_target(y, type(self).__name__)[0], "y")
        model = np.atleast_2d(self.coef_).T, self.intercept_
        return float(matrix.run(_r_squared, targets, matrix.weights(sample_weight), *model))


def _r_squared(local: LocalMatrix, y: Any, weights: Any, matrix: Array, offset: Array) -> float:
    local, rows, xp = with_weights(local, weights), local.rows, local.rows.xp
    targets = _least_squares.read_targets(local, y, matrix.shape[1])
    weight, _, variances = moments(local, targets)
    matrix, offset, errors = xp.asarray(matrix), xp.asarray(offset), xp.zeros(targets.width)
    for batch in rows.batches(targets.width):
        residuals = rows.block(batch) @ matrix + offset - targets.block(batch)
        errors += local.weighted_sum(residuals * residuals, batch)
    errors = to_host(local.handle.world.allreduce(errors)) / weight
    # A constant target scores 1 if it is predicted exactly and else 0, as in scikit-learn.
    unexplained = np.divide(errors, variances, out=(errors > 0).astype(float), where=variances > 0)
    return float(1 - unexplained.mean())


class LinearRegression(_LinearModel):
    """Ordinary least squares. For collinear columns, it gives the solution of least norm.

    Parameters
    ----------
    fit_intercept : bool
    positive : bool
        Whether to keep the coefficients from being negative.
    comms : Comms
        The session to fit on.

    Attributes
    ----------
    coef_, intercept_, rank_, singular_
        As in scikit-learn, but always float64.
    """

    def __init__(
        self, *, fit_intercept: bool = True, positive: bool = False, comms: Comms | None = None
    ) -> None:
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.comms = comms

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits one target, or one for each column of y."""
        solution = self._fit(X, y, sample_weight, np.zeros(1))
        self.rank_, self.singular_ = solution.rank, solution.singular_values
        return self


class Ridge(_LinearModel):
    """Least squares with a penalty of ``alpha`` times the coefficients' squared norm.

    Parameters
    ----------
    alpha : float or array of shape (n_targets,)
    fit_intercept, positive, comms
        As for ``LinearRegression``.

    Attributes
    ----------
    coef_, intercept_
        As in scikit-learn, but always float64.
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        positive: bool = False,
        comms: Comms | None = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.comms = comms

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fits one target, or one for each column of y."""
        penalties = np.atleast_1d(self.alpha)
        for penalty in penalties.tolist():
            check_non_negative("alpha", penalty)
        self._fit(X, y, sample_weight, penalties.astype(np.float64))
        # scikit-learn's Ridge, unlike its LinearRegression, flattens a single column.
        self.coef_ = self.coef_[0] if self.coef_.shape[:-1] == (1,) else self.coef_
        return self
