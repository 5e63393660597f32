"""The LogisticRegression estimator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score

from ccl_session import Comms
from ccl_session._common.arrays import Array, to_host
from ccl_session._warnings import warn
from ccl_session.ml import _logistic_solver as solver
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._base import Estimator
from ccl_session.ml._labels import ClassColumns, encode_labels, read_labels
from ccl_session.ml._local import LocalMatrix, with_weights
from ccl_session.ml._logistic_loss import log_probabilities
from ccl_session.ml._params import check_choice, check_flags, check_integer, check_non_negative
from ccl_session.ml._rows import Rows
from ccl_session.ml._rowwise import distribute_if_live, project
from ccl_session.ml._scores import score_on_client

_SOLVERS = "lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga"

_Model = tuple[Array, Array, Array]
"""Coefficients, intercepts and classes."""


class LogisticRegression(ClassifierMixin, Estimator):  # type: ignore[misc]
    """Classify rows by binary or multinomial logistic regression.

    The solver is preconditioned L-BFGS, so the columns need no scaling. With an L1 penalty it is
    the orthant-wise form of L-BFGS, which gives exact zeros.

    Parameters
    ----------
    penalty : {"auto", "l2", "l1", "elasticnet", None}, default "auto"
        The kind of penalty. "auto" and "elasticnet" follow ``l1_ratio``, as does scikit-learn's
        default value, "deprecated". The others override it.
    C : float, default 1.0
        The reciprocal of the penalty's strength, above 0. ``math.inf`` means no penalty.
    l1_ratio : float, default 0.0
        The share of the L1 penalty, from 0 to 1. The rest is the L2 penalty.
    fit_intercept : bool, default True
        Whether the model has a constant term. That term is never penalised.
    class_weight : dict or "balanced", optional
        A factor for the rows of each class, by label; unlisted classes have 1. "balanced" gives all
        classes the same total weight.
    tol : float, default 1e-6
        Stop when no entry of the gradient exceeds this. The gradient is scaled by the curvature, so
        the columns' units don't matter.
    max_iter : int, default 1000
        The greatest number of L-BFGS steps.
    warm_start : bool, default False
        Whether a fit starts from the coefficients of the previous one.
    solver : str, default "lbfgs"
        The name of any of scikit-learn's solvers. It changes nothing, and all penalties work.
    dual, intercept_scaling, random_state, verbose, n_jobs : object, optional
        Ignored. They tune scikit-learn's solvers, and are accepted so that its scripts run.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    classes_ : numpy.ndarray of shape (n_classes,)
        The distinct labels, sorted.
    coef_ : numpy.ndarray of shape (n_classes, n_features)
        The coefficients, as float64. With two classes there is one row, for the second class.
    intercept_ : numpy.ndarray of shape (n_classes,)
        The intercept for each row of ``coef_``, as float64.
    n_iter_ : numpy.ndarray of shape (1,)
        The number of steps taken.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> X, y = [[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"]
    >>> model = ml.LogisticRegression(comms=comms).fit(X, y)
    >>> model.predict([[0.5], [6.0]]).tolist()
    ['low', 'high']
    """

    _takes_sparse = True

    def __init__(
        self,
        penalty: str | None = "auto",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        tol: float = 1e-6,
        max_iter: int = 1000,
        warm_start: bool = False,
        solver: str = "lbfgs",
        dual: bool = False,
        intercept_scaling: float = 1,
        random_state: Any = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        comms: Comms | None = None,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.solver = solver
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.random_state = random_state
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.comms = comms

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the coefficients to labelled rows.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows.
        y : array-like, Dask collection or Shards of shape (n_samples,)
            Each row's class, matched by position. Labels may be of any type that can be sorted.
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
            Also if ``y`` is continuous, or fewer than two classes have any weight.

        Warns
        -----
        sklearn.exceptions.ConvergenceWarning
            If the solver stops before it reaches ``tol``.
        sklearn.exceptions.DataConversionWarning
            If ``y`` is a column instead of a vector.
        """
        params = self._job_params()
        X, y, sample_weight = persist_together(self.comms, X, y, sample_weight)
        with self._fitting(X) as matrix:
            labels, weights = (
                matrix.align(read_labels(y, "LogisticRegression"), "y"),
                matrix.weights(sample_weight),
            )
            solution = matrix.run(solver.fit, labels, weights, params)
            self.classes_, self.coef_, self.intercept_, steps, converged = solution
            self.n_iter_ = np.array([steps], np.int32)
        if not converged:
            message = (
                f"LogisticRegression has not converged at step {steps} (max_iter={self.max_iter})"
            )
            warn(message, ConvergenceWarning)
        return self

    def _job_params(self) -> solver.LogisticParams:
        check_non_negative("C", self.C, finite=False)
        if self.C == 0:
            raise ValueError("C must be above 0, got 0")
        check_flags(fit_intercept=self.fit_intercept, warm_start=self.warm_start)
        check_choice("solver", self.solver, *_SOLVERS)
        check_non_negative("tol", self.tol)
        check_integer("max_iter", self.max_iter)
        if isinstance(self.class_weight, Mapping):
            for label, weight in self.class_weight.items():
                check_non_negative(f"class_weight[{label!r}]", weight)
        else:
            check_choice("class_weight, unless a dict,", self.class_weight, "balanced", None)
        strength, share = 0.0 if self.penalty is None else 1 / self.C, self._l1_share()
        is_warm = self.warm_start and hasattr(self, "coef_")
        return solver.LogisticParams(
            strength * share,
            strength * (1 - share),
            self.fit_intercept,
            self.class_weight,
            self.tol,
            self.max_iter,
            (self.coef_, self.intercept_) if is_warm else None,
        )

    def _l1_share(self) -> float:
        check_choice("penalty", self.penalty, "auto", "l2", "l1", "elasticnet", "deprecated", None)
        if self.l1_ratio is not None or self.penalty == "elasticnet":
            check_non_negative("l1_ratio", self.l1_ratio, 1)
        if self.penalty not in ("l1", "l2"):
            return self.l1_ratio or 0.0
        share = float(self.penalty == "l1")
        if self.l1_ratio and self.l1_ratio != share:
            warn(f"penalty={self.penalty!r} overrides l1_ratio={self.l1_ratio}", UserWarning)
        return share

    def decision_function(self, X: Any) -> Any:
        """Compute each row's logit for each class.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_classes) or (n_samples,)
            The logits; with two classes, only those of the second. The container and row order are
            those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        return self._evaluate(X, _logits)

    def predict(self, X: Any) -> Any:
        """Find each row's most probable class.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples,)
            A label from ``classes_`` for each row. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        return self._evaluate(X, _classes)

    def predict_proba(self, X: Any) -> Any:
        """Compute each row's probability of each class.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_classes)
            The probabilities, in the order of ``classes_``. The container and row order are those
            of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        return self._evaluate(X, partial(_probabilities, log=False))

    def predict_log_proba(self, X: Any) -> Any:
        """Compute the logarithm of ``predict_proba``, without underflow.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_classes)
            The natural logarithms, in the order of ``classes_``. The container and row order are
            those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        return self._evaluate(X, partial(_probabilities, log=True))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy of the predictions for X.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.
        y : array-like, Dask collection or Shards of shape (n_samples,)
            Each row's class, matched by position. Labels may be of any type that can be sorted.
        sample_weight : array-like, Dask collection or Shards, optional
            A non-negative weight for each row, matched by position. By default each row weighs 1.

        Returns
        -------
        float
            The weighted fraction of the rows whose class is predicted correctly.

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
            return score_on_client(accuracy_score, y, self.predict(X), sample_weight)
        matrix.require_rows(1, "a score")
        labels, weights = (
            matrix.align(read_labels(y, "LogisticRegression"), "y"),
            matrix.weights(sample_weight),
        )
        return float(matrix.run(_accuracy, labels, weights, self._model()))

    def _model(self) -> _Model:
        return self.coef_, self.intercept_, self.classes_

    def _evaluate(self, X: Any, fn: Callable[..., Array]) -> Any:
        checked = self._fitted_input(X)
        result = self._apply(checked, partial(fn, model=self._model()), self.classes_)
        return ClassColumns(result) if isinstance(result, pd.DataFrame) else result


def _logits(rows: Rows, model: _Model) -> Array:
    coefficients, intercepts, _ = model
    logits = project(rows, coefficients.T, offset=intercepts)
    return logits[:, 0] if len(coefficients) == 1 else logits


def _map_logits(rows: Rows, model: _Model, fn: Callable[[Array], Array], dtype: Any) -> Array:
    """Apply ``fn`` to the logits of each block, which have a row for each class."""
    matrix, offset = rows.xp.asarray(model[0]), rows.xp.asarray(model[1])[:, None]
    if rows.is_sparse:
        return fn(rows.matmul(matrix.T).T + offset).astype(dtype, order="C")
    return rows.map(lambda block: fn(matrix @ block.T + offset), len(model[2]), dtype)


def _probabilities(rows: Rows, model: _Model, log: bool) -> Array:
    def of_logits(logits: Array) -> Array:
        logs = log_probabilities(rows.xp, logits).T
        return logs if log else rows.xp.exp(logs)

    return _map_logits(rows, model, of_logits, rows.dtype)


def _class_indices(rows: Rows, model: _Model) -> Array:
    def of_logits(logits: Array) -> Array:
        return logits[0] > 0 if len(logits) == 1 else logits.argmax(axis=0)

    return to_host(_map_logits(rows, model, of_logits, np.int32))


def _classes(rows: Rows, model: _Model) -> Array:
    return model[2][_class_indices(rows, model)]


def _accuracy(local: LocalMatrix, y: Any, weights: Any, model: _Model) -> float:
    local, xp = with_weights(local, weights), local.rows.xp
    classes, codes = encode_labels(local, y)
    known = {label: number for number, label in enumerate(model[2].tolist())}
    if isinstance(classes[0], str) != isinstance(model[2][0], str):
        raise ValueError(f"y has labels like {classes[0]!r}, but the classes are {list(known)}")
    truth = np.array([known.get(label, -1) for label in classes.tolist()])[to_host(codes)]
    hits = xp.asarray(truth == _class_indices(local.rows, model))
    sums = [float(local.weighted_sum(each)) for each in (hits, xp.ones(len(hits)))]
    right, total = local.handle.world.allreduce(np.array(sums))
    return float(right / total)
