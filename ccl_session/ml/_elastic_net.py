"""The ElasticNet and Lasso estimators."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

from ccl_session import Comms
from ccl_session._common.arrays import Array
from ccl_session._warnings import warn
from ccl_session.ml import _elastic_net_solver as solver
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._input import read_target
from ccl_session.ml._params import (
    check_choice,
    check_flags,
    check_integer,
    check_non_negative,
    draw_seed,
)
from ccl_session.ml._regression import LinearModel


class ElasticNet(LinearModel):
    """Fit a linear model by least squares with L1 and L2 penalties.

    It minimises half the mean squared error, plus ``alpha * l1_ratio`` times the coefficients' L1
    norm, plus ``alpha * (1 - l1_ratio) / 2`` times their squared L2 norm. The solver is coordinate
    descent on the Gram matrix, or orthant-wise L-BFGS for wide data.

    Parameters
    ----------
    alpha : float, default 1.0
        The strength of the penalties, at least 0.
    l1_ratio : float, default 0.5
        The share of the L1 penalty, from 0 to 1.
    fit_intercept : bool, default True
        Whether the model has a constant term. That term is never penalised.
    precompute : bool, default False
        Ignored. The number of columns decides whether the Gram matrix is used.
    max_iter : int, default 1000
        The greatest number of steps for each target.
    copy_X : bool, default True
        Ignored, since ``X`` is never changed.
    tol : float, default 1e-4
        Stop when the duality gap is at most this times the mean square of the centred target.
    warm_start : bool, default False
        Whether a fit starts from the coefficients of the previous one.
    positive : bool, default False
        Whether to constrain the coefficients to be at least zero.
    random_state : int or numpy.random.RandomState, optional
        The seed for ``selection="random"``.
    selection : {"cyclic", "random"}, default "cyclic"
        The order in which coordinate descent visits the coefficients.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    coef_ : numpy.ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients, as float64. They have a row for each target if there are several.
    sparse_coef_ : scipy.sparse.csr_matrix of shape (n_targets, n_features)
        The same coefficients as a sparse matrix.
    intercept_ : float or numpy.ndarray of shape (n_targets,)
        The constant term, for each target if ``y`` was 2D. It is 0.0 without ``fit_intercept``.
    n_iter_ : int or list of int
        The number of steps, for each target if there are several.
    dual_gap_ : float or numpy.ndarray of shape (n_targets,)
        A bound on how far the objective is above its least value.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> model = ml.ElasticNet(comms=comms).fit([[-1.0], [1.0]], [-2.0, 2.0])
    >>> model.coef_.round(3).tolist()
    [1.0]
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: bool = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        comms: Comms | None = None,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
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

        Warns
        -----
        sklearn.exceptions.ConvergenceWarning
            If the solver stops before it reaches ``tol``.
        """
        params = self._job_params()
        X, y, sample_weight = persist_together(self.comms, X, y, sample_weight)
        with self._fitting(X) as matrix:
            y, row_shape = read_target(y, type(self).__name__)
            count = row_shape[0] if row_shape else 1
            start = self._start((count, matrix.width))
            found: solver.ElasticNetResult = matrix.run(
                solver.fit, matrix.align(y, "y"), matrix.weights(sample_weight), start, params
            )
            which = 0 if count == 1 else slice(None)
            self.coef_, self.dual_gap_ = found.coefficients[which], found.gaps[which]
            self.n_iter_ = found.steps[which]
            intercept = found.intercepts if row_shape else found.intercepts[0]
            self.intercept_ = intercept if self.fit_intercept else 0.0
        if not all(found.converged):
            warn(
                f"{type(self).__name__} has not converged at step {max(found.steps)} "
                f"(max_iter={self.max_iter}): the duality gap is {found.gaps.max():.3g}",
                ConvergenceWarning,
            )
        return self

    @property
    def sparse_coef_(self) -> Any:
        """The coefficients as a sparse matrix, with a row for each target."""
        return scipy.sparse.csr_matrix(np.atleast_2d(self.coef_))

    def _job_params(self) -> solver.ElasticNetParams:
        check_non_negative("alpha", self.alpha)
        check_non_negative("l1_ratio", self.l1_ratio, 1)
        check_non_negative("tol", self.tol)
        check_integer("max_iter", self.max_iter)
        check_choice("selection", self.selection, "cyclic", "random")
        check_flags(
            fit_intercept=self.fit_intercept, positive=self.positive, warm_start=self.warm_start
        )
        seed = draw_seed(self.random_state) if self.selection == "random" else 0
        return solver.ElasticNetParams(
            self.alpha,
            self.l1_ratio,
            self.fit_intercept,
            self.positive,
            self.tol,
            self.max_iter,
            self.selection,
            seed,
        )

    def _start(self, shape: tuple[int, int]) -> Array:
        if not self.warm_start or not hasattr(self, "coef_"):
            return np.zeros(shape)
        if (start := np.atleast_2d(self.coef_)).shape != shape:
            raise ValueError(
                f"warm_start has coefficients of the shape {start.shape} instead of {shape}"
            )
        return start


class Lasso(ElasticNet):
    """Fit a linear model by least squares with an L1 penalty.

    It minimises half the mean squared error, plus ``alpha`` times the coefficients' L1 norm. That
    is an ``ElasticNet`` with ``l1_ratio=1``.

    Parameters
    ----------
    alpha : float, default 1.0
        The strength of the penalty, at least 0.
    fit_intercept : bool, default True
        Whether the model has a constant term. That term is never penalised.
    precompute : bool, default False
        Ignored. The number of columns decides whether the Gram matrix is used.
    max_iter : int, default 1000
        The greatest number of steps for each target.
    copy_X : bool, default True
        Ignored, since ``X`` is never changed.
    tol : float, default 1e-4
        Stop when the duality gap is at most this times the mean square of the centred target.
    warm_start : bool, default False
        Whether a fit starts from the coefficients of the previous one.
    positive : bool, default False
        Whether to constrain the coefficients to be at least zero.
    random_state : int or numpy.random.RandomState, optional
        The seed for ``selection="random"``.
    selection : {"cyclic", "random"}, default "cyclic"
        The order in which coordinate descent visits the coefficients.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    l1_ratio : float
        Always 1.
    coef_ : numpy.ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients, as float64. They have a row for each target if there are several.
    sparse_coef_ : scipy.sparse.csr_matrix of shape (n_targets, n_features)
        The same coefficients as a sparse matrix.
    intercept_ : float or numpy.ndarray of shape (n_targets,)
        The constant term, for each target if ``y`` was 2D. It is 0.0 without ``fit_intercept``.
    n_iter_ : int or list of int
        The number of steps, for each target if there are several.
    dual_gap_ : float or numpy.ndarray of shape (n_targets,)
        A bound on how far the objective is above its least value.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> model = ml.Lasso(comms=comms).fit([[-1.0, 0.1], [1.0, 0.2]], [-3.0, 3.0])
    >>> model.coef_.round(3).tolist()
    [2.0, 0.0]
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: bool = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
        comms: Comms | None = None,
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            copy_X=copy_X,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
            comms=comms,
        )
