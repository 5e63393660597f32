"""The PCA estimator."""

from __future__ import annotations

import numbers
from functools import partial
from typing import Any, Self

import numpy as np

from ccl_session import Comms
from ccl_session._common.arrays import Array
from ccl_session.ml._input import is_sparse
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._moments import moments
from ccl_session.ml._params import check_choice, check_flags, check_integer, is_option
from ccl_session.ml._rows import Rows, squared_norms
from ccl_session.ml._rowwise import RowFunction, project
from ccl_session.ml._scores import weighted_total
from ccl_session.ml._svd import (
    EXACT_COLUMNS,
    METHODS,
    POWER_ITERATIONS,
    RandomizedParams,
    choose_solver,
    decompose,
)
from ccl_session.ml._transformer import Decomposition


class PCA(Decomposition):
    """Find the orthogonal directions in which centred rows vary most.

    Parameters
    ----------
    n_components : int or float, optional
        The number of components. A float between 0 and 1 keeps the fewest that explain more than
        that fraction of the variance. By default there are ``min(n_samples, n_features)``.
    whiten : bool, default False
        Whether ``transform`` scales each component to a variance of one.
    svd_solver : {"auto", "full", "randomized"}, default "auto"
        "full" is exact, by tall-skinny QR. "randomized" uses subspace iteration. "auto" chooses
        "randomized" for a large matrix of over 1,000 columns, if under 80% of its components are
        wanted.
    iterated_power : int or "auto", default "auto"
        The number of power iterations of the randomized solver. "auto" is 7.
    random_state : int or numpy.random.RandomState, optional
        The seed of the randomized solver.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    components_ : numpy.ndarray of shape (n_components, n_features)
        Unit vectors, in order of falling singular value. The largest entry of each is positive.
    explained_variance_ : numpy.ndarray of shape (n_components,)
        The variance of the training rows along each component.
    explained_variance_ratio_ : numpy.ndarray of shape (n_components,)
        Those variances as fractions of the total over all columns.
    singular_values_ : numpy.ndarray of shape (n_components,)
        The singular value of each component.
    mean_ : numpy.ndarray of shape (n_features,)
        The mean of each column, as float64.
    noise_variance_ : float
        The mean variance along the components that were left out, or 0 if all were kept.
    n_components_ : int
        The number of components.
    n_samples_ : int
        The number of training rows.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> model = ml.PCA(1, comms=comms).fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]])
    >>> model.components_.round(3).tolist()
    [[0.6, 0.8]]
    >>> model.transform([[6.0, 8.0]]).round(3).tolist()
    [[5.0]]
    """

    _takes_sparse = True

    def __init__(
        self,
        n_components: float | None = None,
        *,
        whiten: bool = False,
        svd_solver: str = "auto",
        iterated_power: int | str = "auto",
        random_state: Any = None,
        comms: Comms | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.iterated_power = iterated_power
        self.random_state = random_state
        self.comms = comms

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the principal components of X.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows.
        y : object, optional
            Ignored. It is accepted so that the estimator fits in a pipeline.

        Returns
        -------
        self
            This estimator, fitted.

        Raises
        ------
        ValueError
            If there is no session, a parameter is invalid, or the data is empty, has NaN or
            infinity, or has shapes that don't match. The estimator then stays as it was.
            Also if ``X`` has only one row, or fewer rows or columns than ``n_components``.
        """
        check_flags(whiten=self.whiten)
        check_choice("svd_solver", self.svd_solver, *METHODS)
        steps: Any = (
            POWER_ITERATIONS if is_option(self.iterated_power, "auto") else self.iterated_power
        )
        check_integer("iterated_power", steps, low=0)
        fraction = self._fraction()

        with self._fitting(X) as matrix:
            matrix.require_rows(2, "PCA")
            most = count = min(matrix.shape)
            if fraction is None and self.n_components is not None:
                count = int(self.n_components)
            needs_all = fraction is not None or self.n_components is None
            if needs_all and is_sparse(matrix.shards) and matrix.width > EXACT_COLUMNS:
                raise ValueError(
                    f"n_components={self.n_components} needs all components, which are as large as "
                    f"a dense X: give a number for sparse data of over {EXACT_COLUMNS} columns"
                )
            if count > most:
                raise ValueError(
                    f"n_components={count} must be at most the lesser of "
                    f"n_samples={matrix.total} and n_features={matrix.width}"
                )
            randomized = choose_solver(
                self.svd_solver, matrix.shape, count, steps, self.random_state
            )
            self.mean_, total, values, vectors = matrix.run(_fit, count, randomized)

            variances = values[:most] ** 2 / (matrix.total - 1)
            ratios = variances / (total or 1)
            if fraction is not None:
                count = min(int(np.searchsorted(ratios.cumsum(), fraction, "right")) + 1, most)
            rest = variances[count:].sum() if randomized is None else total - variances.sum()
            self.noise_variance_ = max(float(rest), 0) / (most - count) if count < most else 0.0
            self.n_components_, self.n_samples_ = count, matrix.total
            self.components_ = vectors[:count].astype(matrix.dtype)
            self.singular_values_ = values[:count].astype(matrix.dtype)
            self.explained_variance_ = variances[:count].astype(matrix.dtype)
            self.explained_variance_ratio_ = ratios[:count].astype(matrix.dtype)
        return self

    def _fraction(self) -> float | None:
        """Return the fraction of the variance to keep, if ``n_components`` gives one."""
        wanted = self.n_components
        if isinstance(wanted, numbers.Real) and 0 < wanted < 1:
            if self.svd_solver == "randomized":
                raise ValueError(f"n_components={wanted} needs svd_solver='full' or 'auto'")
            return float(wanted)
        if wanted is not None:
            check_integer("n_components (unless between 0 and 1)", wanted)
        return None

    def _deviations(self) -> Array:
        """Return the divisor of each component in ``transform``."""
        if not self.whiten:
            return np.ones((self.n_components_, 1))
        # The variances may have underflowed, so start from the singular values.
        deviations = self.singular_values_.astype(np.float64) / np.sqrt(self.n_samples_ - 1)
        largest = deviations[0] or 1.0
        # Along a component without variance there are only rounding errors, which must stay small.
        is_null = deviations <= largest * np.finfo(np.float64).eps * max(self.n_features_in_, 256)
        least = np.maximum(deviations, largest * np.finfo(self.singular_values_.dtype).eps)
        return np.where(is_null, least, deviations)[:, None]

    def transform(self, X: Any) -> Any:
        """Centre the rows and project them onto the components.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_components)
            Each row's coordinates. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        checked = self._fitted_input(X)
        fn = partial(project, matrix=(self.components_ / self._deviations()).T, origin=self.mean_)
        return self._apply(checked, fn, self.get_feature_names_out())

    def _inverse(self) -> RowFunction:
        return partial(project, matrix=self.components_ * self._deviations(), offset=self.mean_)

    def score_samples(self, X: Any) -> Any:
        """Compute each row's log-likelihood under the probabilistic PCA model.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples,)
            The log-likelihoods, which are ``-inf`` if the model's covariance is singular. The
            container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        return self._apply(self._fitted_input(X), self._likelihood())

    def score(self, X: Any, y: Any = None) -> float:
        """Compute the mean log-likelihood of the rows under the probabilistic PCA model.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.
        y : object, optional
            Ignored. It is accepted so that the estimator fits in a pipeline.

        Returns
        -------
        float
            The mean of ``score_samples(X)``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        total, count = weighted_total(self.comms, self._fitted_input(X), self._likelihood())
        return total / count

    def _likelihood(self) -> RowFunction:
        variances = np.maximum(self.explained_variance_.astype(np.float64), self.noise_variance_)
        model = self.mean_, self.components_.astype(np.float64), variances, self.noise_variance_
        return partial(_log_likelihood, model=model)


def _fit(
    local: LocalMatrix, count: int, randomized: RandomizedParams | None
) -> tuple[Array, float, Array, Array]:
    _, mean, variance = moments(local)
    centred = local.rows.centred_at(mean)
    values, vectors = decompose(local.handle, centred, local.total, count, randomized)
    return mean, variance.sum() * local.total / (local.total - 1), values, vectors


def _log_likelihood(rows: Rows, model: tuple[Array, Array, Array, float]) -> Array:
    xp, (mean, components, variances, noise) = rows.xp, model
    others = rows.width - len(components)
    if variances.min() == 0 or (others and noise == 0):
        return xp.full(len(rows), -np.inf, rows.dtype)  # the model has no density
    constant = np.log(variances).sum() + rows.width * np.log(2 * np.pi)
    constant += others * np.log(noise) if others else 0
    components, deviations = xp.asarray(components), xp.asarray(np.sqrt(variances))

    def of_block(block: Array) -> Array:
        scores = block @ components.T
        squares = squared_norms(xp, scores / deviations)
        if others:
            squares += squared_norms(xp, block - scores @ components) / noise
        return -0.5 * (squares + constant)

    return rows.centred_at(mean).map(of_block)
