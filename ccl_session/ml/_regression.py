"""The LinearRegression and Ridge estimators."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score

from ccl_session import Comms
from ccl_session._common.arrays import Array, to_host
from ccl_session._warnings import warn
from ccl_session.ml import _least_squares
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._base import Estimator
from ccl_session.ml._centred_problem import read_targets
from ccl_session.ml._input import read_target
from ccl_session.ml._local import LocalMatrix, with_weights
from ccl_session.ml._moments import moments
from ccl_session.ml._params import check_flags, check_non_negative
from ccl_session.ml._rowwise import distribute_if_live, project
from ccl_session.ml._scores import score_on_client


class LinearModel(MultiOutputMixin, RegressorMixin, Estimator):  # type: ignore[misc]
    """A regressor that predicts ``X @ coef_.T + intercept_``."""

    _takes_sparse = True

    fit_intercept: bool
    positive: bool
    coef_: Array
    intercept_: Array

    def predict(self, X: Any) -> Any:
        """Predict the targets of each row.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples,) or (n_samples, n_targets)
            The predictions. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        checked = self._fitted_input(X)
        return self._apply(checked, partial(project, matrix=self.coef_.T, offset=self.intercept_))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination, R squared, of the predictions for X.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.
        y : array-like, Dask collection or Shards of shape (n_samples,) or (n_samples, n_targets)
            Each row's target values, matched by position.
        sample_weight : array-like, Dask collection or Shards, optional
            A non-negative weight for each row, matched by position. By default each row weighs 1.

        Returns
        -------
        float
            One minus the ratio of the mean squared error to the variance of ``y``, averaged over
            the targets.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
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
    targets = read_targets(local, y, matrix.shape[1])
    weight, _, variances = moments(local, targets)
    residuals = rows.matmul(xp.asarray(matrix))
    residuals += xp.asarray(offset) - targets.block(slice(None))
    errors = local.weighted_sum(residuals * residuals)
    errors = to_host(local.handle.world.allreduce(errors)) / weight
    # A constant target scores 1 if it is predicted exactly and else 0, as in scikit-learn.
    unexplained = np.divide(errors, variances, out=(errors > 0).astype(float), where=variances > 0)
    return float(1 - unexplained.mean())


class _LeastSquares(LinearModel):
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
        if solution.ignored:
            names = getattr(self, "feature_names_in_", np.arange(self.n_features_in_))
            warn(
                f"The columns {names[list(solution.ignored)].tolist()} of X vary only by rounding "
                "error, so they were taken as constant. Subtract their offset if they matter.",
                LinAlgWarning,
            )
        if not solution.converged:
            warn(
                f"{type(self).__name__} has not converged on this sparse data. Scale its columns, "
                "or use a greater penalty.",
                ConvergenceWarning,
            )
        return solution


class LinearRegression(_LeastSquares):
    """Fit a linear model by ordinary least squares, using a tall-skinny QR decomposition.

    If columns are collinear, the solution is the one of minimum norm.

    Parameters
    ----------
    fit_intercept : bool, default True
        Whether the model has a constant term.
    positive : bool, default False
        Whether to constrain the coefficients to be at least zero.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    coef_ : numpy.ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients, as float64. They have a row for each target if ``y`` was 2D.
    intercept_ : float or numpy.ndarray of shape (n_targets,)
        The constant term, for each target if ``y`` was 2D. It is 0.0 without ``fit_intercept``.
    rank_ : int or None
        The numerical rank of the training data, after any centring and weighting. It is None for
        sparse data of over 1,000 columns.
    singular_ : numpy.ndarray of shape (min(n_samples, n_features),) or None
        The singular values of that data, or None where ``rank_`` is.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> model = ml.LinearRegression(comms=comms).fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> model.coef_.round(3).tolist(), round(float(model.intercept_), 3)
    ([2.0], 1.0)
    """

    def __init__(
        self, *, fit_intercept: bool = True, positive: bool = False, comms: Comms | None = None
    ) -> None:
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.comms = comms

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the coefficients for one target, or for each column of y.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows.
        y : array-like, Dask collection or Shards of shape (n_samples,) or (n_samples, n_targets)
            Each row's target values, matched by position.
        sample_weight : float, array-like, Dask collection or Shards, optional
            A non-negative weight for each row, matched by position. By default each row weighs 1.

        Returns
        -------
        self
            This estimator, fitted.

        Raises
        ------
        ValueError
            If there is no session, a parameter is invalid, or the data is empty, has NaN or
            infinity, or has shapes that don't match. The estimator then stays as it was.
        """
        solution = self._fit(X, y, sample_weight, np.zeros(1))
        self.rank_, self.singular_ = solution.rank, solution.singular_values
        return self


class Ridge(_LeastSquares):
    """Fit a linear model by least squares with an L2 penalty.

    It solves the normal equations if they are well conditioned, and else uses a tall-skinny QR.

    Parameters
    ----------
    alpha : float or array-like of shape (n_targets,), default 1.0
        The factor, at least 0, of the coefficients' squared norm, which is added to the sum of the
        squared errors. An array has a factor for each target.
    fit_intercept : bool, default True
        Whether the model has a constant term. That term is never penalised.
    positive : bool, default False
        Whether to constrain the coefficients to be at least zero.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    coef_ : numpy.ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients, as float64. They have a row for each target if there are several.
    intercept_ : float or numpy.ndarray of shape (n_targets,)
        The constant term, for each target if ``y`` was 2D. It is 0.0 without ``fit_intercept``.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> model = ml.Ridge(alpha=2.0, comms=comms).fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> model.coef_.round(3).tolist(), round(float(model.intercept_), 3)
    ([1.0], 2.0)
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
        """Fit the coefficients for one target, or for each column of y.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows.
        y : array-like, Dask collection or Shards of shape (n_samples,) or (n_samples, n_targets)
            Each row's target values, matched by position.
        sample_weight : float, array-like, Dask collection or Shards, optional
            A non-negative weight for each row, matched by position. By default each row weighs 1.

        Returns
        -------
        self
            This estimator, fitted.

        Raises
        ------
        ValueError
            If there is no session, a parameter is invalid, or the data is empty, has NaN or
            infinity, or has shapes that don't match. The estimator then stays as it was.
        """
        penalties = np.atleast_1d(self.alpha)
        for penalty in penalties.tolist():
            check_non_negative("alpha", penalty)
        self._fit(X, y, sample_weight, penalties.astype(np.float64))
        # scikit-learn's Ridge, unlike its LinearRegression, flattens a single column.
        self.coef_ = self.coef_[0] if self.coef_.shape[:-1] == (1,) else self.coef_
        return self
