"""The StandardScaler estimator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from ccl_session import Comms
from ccl_session._common.arrays import Array
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._input import MatrixInput, is_sparse
from ccl_session.ml._local import LocalMatrix, with_weights
from ccl_session.ml._moments import Moments, moments
from ccl_session.ml._params import check_flags
from ccl_session.ml._rows import Rows
from ccl_session.ml._transformer import Transformer


class StandardScaler(OneToOneFeatureMixin, Transformer):  # type: ignore[misc]
    """Shift and scale each column to a mean of zero and a variance of one.

    Parameters
    ----------
    with_mean : bool, default True
        Whether to subtract each column's mean. It must be False for sparse data.
    with_std : bool, default True
        Whether to divide each column by its standard deviation.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    mean_ : numpy.ndarray of shape (n_features,) or None
        The mean of each column, as float64. None if ``with_mean`` and ``with_std`` are both False.
    var_ : numpy.ndarray of shape (n_features,) or None
        The population variance of each column. None if ``with_std`` is False.
    scale_ : numpy.ndarray of shape (n_features,) or None
        The square root of ``var_``, but 1 for a constant column. None if ``with_std`` is False.
    n_samples_seen_ : int or float
        The number of training rows, or the sum of their weights if they had any.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> ml.StandardScaler(comms=comms).fit_transform([[1.0, 10.0], [3.0, 30.0]]).tolist()
    [[-1.0, -1.0], [1.0, 1.0]]
    """

    def __init__(
        self, *, with_mean: bool = True, with_std: bool = True, comms: Comms | None = None
    ) -> None:
        self.with_mean = with_mean
        self.with_std = with_std
        self.comms = comms

    @property
    def _takes_sparse(self) -> bool:  # type: ignore[override]
        return not self.with_mean

    def _read(self, X: Any, *, reset: bool) -> MatrixInput:
        if self.with_mean and is_sparse(X):
            raise TypeError("X is sparse, and centring would make it dense: pass with_mean=False")
        return super()._read(X, reset=reset)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Compute the mean and variance of each column.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows.
        y : object, optional
            Ignored. It is accepted so that the estimator fits in a pipeline.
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
        check_flags(with_mean=self.with_mean, with_std=self.with_std)
        X, sample_weight = persist_together(self.comms, X, sample_weight)
        with self._fitting(X) as matrix:
            weight, mean, variance = matrix.run(_fit, matrix.weights(sample_weight))
            deviation = np.sqrt(variance)
            # This is scikit-learn's bound on the rounding error of a constant column.
            constant = deviation <= matrix.total * np.finfo(np.float64).eps * np.abs(mean)
            self.n_samples_seen_ = matrix.total if sample_weight is None else weight
            self.mean_ = mean if self.with_mean or self.with_std else None
            self.var_ = variance if self.with_std else None
            self.scale_ = np.where(constant, 1.0, deviation) if self.with_std else None
        return self

    def transform(self, X: Any) -> Any:
        """Centre and scale the columns.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_features)
            The scaled rows. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        return self._apply_steps(self._fitted_input(X), _scale)

    def inverse_transform(self, X: Any) -> Any:
        """Undo the scaling and centring of ``transform``.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            Rows as ``transform`` returns them.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_features)
            The rows in their original units. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN or infinity, or its columns differ in number or order from those that
            ``transform`` returns.
        """
        return self._apply_steps(self._transformed_input(X, sparse=self._takes_sparse), _unscale)

    def _apply_steps(self, checked: MatrixInput, fn: Callable[..., Array]) -> Any:
        mean = self.mean_ if self.with_mean else 0.0
        scale = self.scale_ if self.with_std else 1.0
        columns = getattr(checked.meta, "columns", None)
        return self._apply(checked, partial(fn, mean=mean, scale=scale), columns)


def _fit(local: LocalMatrix, weights: Any) -> Moments:
    return moments(with_weights(local, weights))


def _scale(rows: Rows, mean: Array, scale: Array) -> Array:
    if rows.is_sparse:
        return _map_stored_values(rows, np.divide, scale)
    scale = rows.xp.asarray(scale)
    return rows.centred_at(mean).map(lambda block: block / scale)


def _map_stored_values(rows: Rows, operation: np.ufunc, scale: Array) -> Any:
    result = rows.data.copy()
    result.data[...] = operation(result.data, np.broadcast_to(scale, rows.width)[result.indices])
    return result


def _unscale(rows: Rows, mean: Array, scale: Array) -> Array:
    if rows.is_sparse:
        return _map_stored_values(rows, np.multiply, scale)
    mean, scale = rows.xp.asarray(mean), rows.xp.asarray(scale)
    return rows.map(lambda block: block * scale + mean)
