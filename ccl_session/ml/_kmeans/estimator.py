"""The KMeans estimator."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array

from ccl_session import Comms
from ccl_session._common.arrays import Array
from ccl_session._warnings import warn
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._coalignment import coaligned
from ccl_session.ml._distributed import DistributedMatrix
from ccl_session.ml._input import is_distributed, is_sparse, materialize
from ccl_session.ml._kmeans import assign, lloyd
from ccl_session.ml._params import (
    check_choice,
    check_integer,
    check_non_negative,
    draw_seed,
    is_option,
)
from ccl_session.ml._pickling import pack_labels, unpack_labels
from ccl_session.ml._rows import Rows
from ccl_session.ml._scores import weighted_total
from ccl_session.ml._transformer import Transformer


class KMeans(ClassNamePrefixFeaturesOutMixin, ClusterMixin, Transformer):  # type: ignore[misc]
    """Cluster rows by k-means, using Lloyd's iteration with one allreduce for each step.

    Parameters
    ----------
    n_clusters : int, default 8
        The number of clusters.
    init : {"k-means||", "k-means++", "random"} or array-like, default "k-means||"
        How to choose the initial centres. "k-means||" is the scalable form of "k-means++", and both
        names select it. "random" samples rows. An array of shape (n_clusters, n_features) gives the
        centres themselves.
    n_init : int or "auto", default "auto"
        The number of runs, of which the one with the least inertia is kept. "auto" is 10 for
        ``init="random"``, and else 1. Given centres are run once.
    max_iter : int, default 300
        The greatest number of steps in a run.
    tol : float, default 1e-4
        A run stops when the centres' total squared shift in a step is at most this times the mean
        variance of the columns, or when no label changes.
    random_state : int or numpy.random.RandomState, optional
        The seed for the initial centres. It gives the same ones for any number of ranks.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    cluster_centers_ : numpy.ndarray of shape (n_clusters, n_features)
        The centres.
    labels_ : array, Series or Shards of shape (n_samples,)
        Each training row's cluster, in the same kind of container as ``X``. A pickle leaves out
        distributed labels.
    inertia_ : float
        The weighted sum of the squared distances from the training rows to their centres.
    n_iter_ : int
        The number of steps in the run that was kept.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> X = [[0.0, 0.0], [0.0, 2.0], [9.0, 0.0], [9.0, 2.0]]
    >>> model = ml.KMeans(2, random_state=0, comms=comms).fit(X)
    >>> sorted(model.cluster_centers_.round(3).tolist())
    [[0.0, 1.0], [9.0, 1.0]]
    >>> round(model.inertia_, 3)
    4.0
    """

    _takes_sparse = True

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means||",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        random_state: Any = None,
        comms: Comms | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.comms = comms

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Cluster the rows of X.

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
            Also if there are fewer rows than clusters.

        Warns
        -----
        sklearn.exceptions.ConvergenceWarning
            If some clusters end up without rows.
        """
        check_integer("n_clusters", self.n_clusters)
        check_integer("max_iter", self.max_iter)
        check_non_negative("tol", self.tol)
        if not is_option(self.n_init, "auto"):
            check_integer("n_init", self.n_init)
        if isinstance(self.init, str):
            check_choice("init", self.init, "k-means||", "k-means++", "random")

        persisted, sample_weight = persist_together(self.comms, X, sample_weight)
        with self._fitting(persisted) as matrix:
            matrix.require_rows(self.n_clusters, f"n_clusters={self.n_clusters}")
            weights = matrix.weights(sample_weight)
            result, labels = matrix.run_with_rows(lloyd.fit, weights, self._job_params(matrix))
            self.labels_ = labels if persisted is X else coaligned(labels, X)
            self.cluster_centers_, self.inertia_, self.n_iter_, used = result
        if used < self.n_clusters:
            warn(
                f"Only {used} of n_clusters={self.n_clusters} clusters have rows. "
                "X may have too few distinct rows.",
                ConvergenceWarning,
            )
        return self

    def _job_params(self, matrix: DistributedMatrix) -> lloyd.LloydParams:
        init, runs = self.init, 1
        if not isinstance(init, str):
            init = materialize(init)
            init = init.toarray() if is_sparse(init) else init
            init = check_array(init, dtype=matrix.dtype, input_name="init")
            if is_distributed(self.init):
                self._computed_init = self.init, init
            if init.shape != (shape := (self.n_clusters, matrix.width)):
                raise ValueError(
                    f"init has the shape {init.shape}, but (n_clusters, n_features) is {shape}"
                )
        elif self.n_init != "auto":
            runs = int(self.n_init)
        elif init == "random":
            runs = 10
        seed = draw_seed(self.random_state)
        return lloyd.LloydParams(self.n_clusters, init, runs, self.max_iter, self.tol, seed)

    def predict(self, X: Any) -> Any:
        """Find each row's nearest centre.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples,)
            The index of each row's centre. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        checked = self._fitted_input(X)
        return self._apply(checked, partial(assign.nearest, centres=self.cluster_centers_))

    def transform(self, X: Any) -> Any:
        """Compute the distance from each row to each centre.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_clusters)
            The Euclidean distances. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        checked = self._fitted_input(X)
        distances = partial(assign.distances, centres=self.cluster_centers_)
        return self._apply(checked, distances, self.get_feature_names_out())

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the negated inertia of X, so that a higher score is better.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.
        y : object, optional
            Ignored. It is accepted so that the estimator fits in a pipeline.
        sample_weight : float, array-like, Dask collection or Shards, optional
            A non-negative weight for each row, matched by position. By default each row weighs 1.

        Returns
        -------
        float
            Minus the weighted sum of the squared distances from the rows to their nearest centres.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
        """
        X, sample_weight = persist_together(self.comms, X, sample_weight)
        checked = self._fitted_input(X)
        costs = partial(_costs, centres=self.cluster_centers_)
        return -weighted_total(self.comms, checked, costs, sample_weight)[0]

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # A Dask `init`, such as X[:8], would put the task graph of all of X in the pickle.
        lazy, centres = state.pop("_computed_init", (None, None))
        if lazy is self.init:
            state["init"] = centres
        pack_labels(state)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        unpack_labels(self.__dict__)


def _costs(rows: Rows, centres: Array) -> Array:
    return assign.squared_distances(rows, centres, assign.nearest(rows, centres)).astype(np.float64)
