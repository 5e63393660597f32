"""The TruncatedSVD estimator."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np

from ccl_session import Comms
from ccl_session._common.arrays import Array
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._moments import moments
from ccl_session.ml._params import check_choice, check_integer
from ccl_session.ml._rows import Rows
from ccl_session.ml._rowwise import project
from ccl_session.ml._svd import METHODS, RandomizedParams, choose_solver, decompose
from ccl_session.ml._transformer import Decomposition


class TruncatedSVD(Decomposition):
    """Find the leading right singular vectors of a dense or sparse matrix.

    Unlike ``PCA``, it doesn't centre the columns, so sparse data stays sparse.

    Parameters
    ----------
    n_components : int, default 2
        The number of components, at most the number of columns.
    algorithm : {"auto", "full", "randomized"}, default "auto"
        "full" is exact, by tall-skinny QR. "randomized" uses subspace iteration. "auto" chooses
        "randomized" for a large matrix of over 1,000 columns, if under 80% of its components are
        wanted.
    n_iter : int, default 5
        The number of power iterations of the randomized solver.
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
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> model = ml.TruncatedSVD(1, comms=comms).fit([[3.0, 4.0], [6.0, 8.0]])
    >>> model.components_.round(3).tolist()
    [[0.6, 0.8]]
    >>> model.transform([[3.0, 4.0]]).round(3).tolist()
    [[5.0]]
    """

    _takes_sparse = True

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "auto",
        n_iter: int = 5,
        random_state: Any = None,
        comms: Comms | None = None,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.random_state = random_state
        self.comms = comms

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the leading singular vectors of X.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training matrix. It may be sparse.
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
            Also if ``X`` has fewer columns than ``n_components``.
        """
        count = self.n_components
        check_integer("n_components", count)
        check_choice("algorithm", self.algorithm, *METHODS)
        check_integer("n_iter", self.n_iter, low=0)

        with self._fitting(X) as matrix:
            if count > matrix.width:
                raise ValueError(f"n_components={count} must be at most n_features={matrix.width}")
            randomized = choose_solver(
                self.algorithm, matrix.shape, count, self.n_iter, self.random_state
            )
            (
                self.components_,
                self.singular_values_,
                self.explained_variance_,
                self.explained_variance_ratio_,
            ) = (each.astype(matrix.dtype) for each in matrix.run(_fit, count, randomized))
        return self

    def transform(self, X: Any) -> Any:
        """Project the rows onto the components.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The matrix to apply the model to. It may be sparse.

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
        fn = partial(project, matrix=self.components_.T)
        return self._apply(checked, fn, self.get_feature_names_out())


def _fit(local: LocalMatrix, count: int, randomized: RandomizedParams | None) -> tuple[Array, ...]:
    rows = local.rows
    total = moments(local).variance.sum()
    values, vectors = decompose(local.handle, rows, local.total, count, randomized)
    scores = Rows(rows.matmul(rows.xp.asarray(vectors.T)), rows.xp, np.dtype(np.float64))
    variances = moments(local, scores).variance
    return vectors, values[:count], variances, variances / (total or 1)
