"""The KNeighborsClassifier and KNeighborsRegressor estimators."""

from __future__ import annotations

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.validation import check_is_fitted

from ccl_session import Comms
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._distances import choose_metric
from ccl_session.ml._input import Columns, materialize, read_target
from ccl_session.ml._labels import ClassColumns, factorized, read_labels, sort_classes
from ccl_session.ml._local import MatrixSpec, checked_columns
from ccl_session.ml._neighbors import NeighborsBase
from ccl_session.ml._params import check_choice
from ccl_session.ml._scores import score_on_client


class _KNeighbors(NeighborsBase, abc.ABC):
    _y: Array

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Any = "uniform",
        metric: str = "minkowski",
        p: float = 2,
        metric_params: None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        n_jobs: int | None = None,
        comms: Comms | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.comms = comms

    def fit(self, X: Any, y: Any) -> Self:
        """Distribute and check the rows, and keep their targets.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows.
        y : array-like, Dask collection or Shards of shape (n_samples,) or (n_samples, n_targets)
            Each row's target, matched by position. Only a regressor takes several.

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
        self._check_weights()
        metric = choose_metric(self.metric, self.p, self.metric_params)
        X, y = persist_together(self.comms, X, y)
        with self._indexing(X) as matrix:
            self._keep_targets(y)
            if len(self._y) != matrix.total:
                raise ValueError(
                    f"X and y have inconsistent numbers of samples: "
                    f"{matrix.total} and {len(self._y)}"
                )
            self._keep_rows(matrix, metric)
        return self

    @abc.abstractmethod
    def _keep_targets(self, y: Any) -> None: ...

    def _check_weights(self) -> None:
        if not callable(self.weights):
            check_choice("weights, unless callable,", self.weights, "uniform", "distance", None)

    def _predict(self, X: Any, fn: Callable[..., Array], columns: Columns = None) -> Any:
        self._check_weights()
        return self._query(X, None, partial(fn, y=self._y, weights=self.weights), columns)[0]

    def _score(self, metric: Callable[..., float], X: Any, y: Any, sample_weight: Any) -> float:
        X, y, sample_weight = persist_together(self.comms, X, y, sample_weight)
        return score_on_client(metric, y, self.predict(X), sample_weight)


class KNeighborsClassifier(ClassifierMixin, _KNeighbors):  # type: ignore[misc]
    """Classify rows by a vote of their nearest training rows.

    The fitted rows stay on the ranks, as those of ``NearestNeighbors`` do. Their targets are kept
    on the client, and go to the ranks with each prediction.

    Parameters
    ----------
    n_neighbors : int, default 5
        The number of neighbours that decide a prediction.
    weights : {"uniform", "distance"} or callable, default "uniform"
        How much each neighbour counts. "distance" is the inverse of its distance, and if any are at
        distance 0, only they count. A callable maps a NumPy array of distances to their weights.
    metric : {"minkowski", "euclidean", "manhattan", "cosine"}, default "minkowski"
        The distance between two rows.
    p : {1, 2}, default 2
        The power of the "minkowski" metric.
    metric_params : None
        No metric has further parameters.
    algorithm, leaf_size, n_jobs : object, optional
        Ignored. They tune scikit-learn's search, and are accepted so that its scripts run.
    comms : Comms, optional
        The session to fit and search on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    classes_ : numpy.ndarray of shape (n_classes,)
        The distinct labels, sorted.
    n_samples_fit_ : int
        The number of fitted rows.
    effective_metric_ : str
        The metric that searches use: "euclidean", "manhattan" or "cosine".
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> X, y = [[0.0], [1.0], [4.0], [5.0]], ["low", "low", "high", "high"]
    >>> ml.KNeighborsClassifier(3, comms=comms).fit(X, y).predict([[1.5]]).tolist()
    ['low']
    """

    def _keep_targets(self, y: Any) -> None:
        codes, distinct = factorized(materialize(read_labels(y, type(self).__name__)))
        codes = to_host(codes)
        self.classes_, self._y = (
            sort_classes(codes, distinct, [distinct]) if len(codes) else (distinct, codes)
        )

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
        check_is_fitted(self)
        return self._predict(X, partial(_winners, classes=self.classes_))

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
        check_is_fitted(self)
        result = self._predict(X, partial(_votes, classes=self.classes_), self.classes_)
        return ClassColumns(result) if isinstance(result, pd.DataFrame) else result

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
        return self._score(accuracy_score, X, y, sample_weight)


class KNeighborsRegressor(MultiOutputMixin, RegressorMixin, _KNeighbors):  # type: ignore[misc]
    """Predict the mean target of each row's nearest training rows.

    The fitted rows stay on the ranks, as those of ``NearestNeighbors`` do. Their targets are kept
    on the client, and go to the ranks with each prediction.

    Parameters
    ----------
    n_neighbors : int, default 5
        The number of neighbours that decide a prediction.
    weights : {"uniform", "distance"} or callable, default "uniform"
        How much each neighbour counts. "distance" is the inverse of its distance, and if any are at
        distance 0, only they count. A callable maps a NumPy array of distances to their weights.
    metric : {"minkowski", "euclidean", "manhattan", "cosine"}, default "minkowski"
        The distance between two rows.
    p : {1, 2}, default 2
        The power of the "minkowski" metric.
    metric_params : None
        No metric has further parameters.
    algorithm, leaf_size, n_jobs : object, optional
        Ignored. They tune scikit-learn's search, and are accepted so that its scripts run.
    comms : Comms, optional
        The session to fit and search on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    n_samples_fit_ : int
        The number of fitted rows.
    effective_metric_ : str
        The metric that searches use: "euclidean", "manhattan" or "cosine".
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> X, y = [[0.0], [1.0], [4.0]], [10.0, 20.0, 90.0]
    >>> ml.KNeighborsRegressor(2, comms=comms).fit(X, y).predict([[1.5]]).tolist()
    [15.0]
    """

    def _keep_targets(self, y: Any) -> None:
        y, row_shape = read_target(y, type(self).__name__)
        spec = MatrixSpec((*row_shape, 1)[0], np.dtype(np.float64), "y")
        targets = checked_columns(np, materialize(y), spec)
        self._y = np.array(targets.data, np.float64).reshape(-1, *row_shape)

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
        check_is_fitted(self)
        return self._predict(X, _means)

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
        return self._score(r2_score, X, y, sample_weight)


def _weights(distances: Array, weights: Any) -> Array:
    """Return each neighbour's float64 weight."""
    if callable(weights) and len(distances):
        factors = np.asarray(weights(distances), np.float64)
        if factors.shape != distances.shape or not (factors.sum(axis=1) != 0).all():
            raise ValueError(
                "weights must return an array of the distances' shape, in which no row sums to zero"
            )
        return factors
    if weights != "distance":
        return np.ones(distances.shape)
    is_zero = distances == 0
    return np.where(is_zero[:, :1], is_zero, 1 / (distances.astype(np.float64) + is_zero))


def _means(distances: Array, numbers: Array, y: Array, weights: Any) -> Array:
    factors = _weights(distances, weights)
    sums = np.einsum("qk,qk...->...q", factors, y[numbers])
    return (sums / factors.sum(axis=1)).T.astype(distances.dtype, order="C")


def _tally(distances: Array, numbers: Array, y: Array, weights: Any, classes: Array) -> Array:
    votes = np.zeros((len(numbers), len(classes)))
    np.add.at(votes, (np.arange(len(numbers))[:, None], y[numbers]), _weights(distances, weights))
    return votes


def _votes(distances: Array, numbers: Array, **model: Any) -> Array:
    votes = _tally(distances, numbers, **model)
    return (votes / votes.sum(axis=1, keepdims=True)).astype(distances.dtype)


def _winners(distances: Array, numbers: Array, **model: Any) -> Array:
    return model["classes"][_tally(distances, numbers, **model).argmax(axis=1)]
