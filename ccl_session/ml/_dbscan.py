"""The DBSCAN estimator."""

from __future__ import annotations

from typing import Any, Self

from sklearn.base import ClusterMixin

from ccl_session import Comms
from ccl_session.ml import _dbscan_job, _pickling
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._base import Estimator
from ccl_session.ml._coalignment import coaligned
from ccl_session.ml._distances import choose_metric
from ccl_session.ml._params import check_integer, check_non_negative


class DBSCAN(ClusterMixin, Estimator):  # type: ignore[misc]
    """Cluster rows by their density, and mark the rows in sparse regions as noise.

    Every rank holds a copy of all rows, and searches the neighbourhoods of its share. With up to
    10 dense columns it uses k-d trees, and else it compares tiles of rows.

    Parameters
    ----------
    eps : float, default 0.5
        The greatest distance between two neighbours, above 0.
    min_samples : int, default 5
        The least number of neighbours, or their total weight, of a core sample. A row is its own
        neighbour.
    metric : {"euclidean", "manhattan", "cosine", "minkowski"}, default "euclidean"
        The distance between two rows.
    p : {1, 2}, optional
        The power of the "minkowski" metric, by default 2.
    metric_params : None
        No metric has further parameters.
    algorithm, leaf_size, n_jobs : object, optional
        Ignored. They tune scikit-learn's search, and are accepted so that its scripts run.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    labels_ : array, Series or Shards of shape (n_samples,)
        Each training row's cluster, or -1 for noise, in the same kind of container as ``X``. A
        pickle leaves out distributed labels.
    core_sample_indices_ : numpy.ndarray of shape (n_core_samples,)
        The positions of the core samples, ascending.
    components_ : numpy.ndarray or sparse matrix of shape (n_core_samples, n_features)
        A copy of the core samples.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> X = [[0.0], [0.4], [5.0], [9.0], [9.3]]
    >>> ml.DBSCAN(0.5, min_samples=2, comms=comms).fit_predict(X).tolist()
    [0, 0, -1, 1, 1]
    """

    _takes_sparse = True

    def __init__(
        self,
        eps: float = 0.5,
        *,
        min_samples: int = 5,
        metric: str = "euclidean",
        p: float | None = None,
        metric_params: None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        n_jobs: int | None = None,
        comms: Comms | None = None,
    ) -> None:
        self.eps = eps
        self.min_samples = min_samples
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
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
            What each row counts towards ``min_samples``, by default 1. It may be negative.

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
        check_non_negative("eps", self.eps)
        if self.eps == 0:
            raise ValueError("eps must be above 0, got 0")
        check_integer("min_samples", self.min_samples)
        metric = choose_metric(self.metric, self.p, self.metric_params)
        params = _dbscan_job.DBSCANParams(self.eps, self.min_samples, metric)
        persisted, sample_weight = persist_together(self.comms, X, sample_weight)
        with self._fitting(persisted) as matrix:
            cores, labels = matrix.run_with_rows(
                _dbscan_job.fit, matrix.weights(sample_weight), params
            )
            self.core_sample_indices_, self.components_ = cores
            self.labels_ = labels if persisted is X else coaligned(labels, X)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        _pickling.pack_labels(state)
        if "components_" in state:
            state["components_"] = _pickling.pack_matrix(state["components_"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _pickling.unpack_labels(self.__dict__)
        if "components_" in state:
            self.components_ = _pickling.unpack_matrix(self.components_)
