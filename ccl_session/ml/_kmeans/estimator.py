"""The KMeans estimator."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array

from ccl_session import Comms
from ccl_session._common.arrays import Array
from ccl_session.ml._alignment import persist_together
from ccl_session.ml._distributed import DistributedMatrix
from ccl_session.ml._input import is_distributed, materialize, wrap_output
from ccl_session.ml._kmeans import assign, lloyd
from ccl_session.ml._params import (
    check_choice,
    check_integer,
    check_non_negative,
    draw_seed,
    is_option,
)
from ccl_session.ml._pickling import pack_index, unpack_index
from ccl_session.ml._rows import Rows
from ccl_session.ml._scores import weighted_total
from ccl_session.ml._transformer import Transformer


class KMeans(ClassNamePrefixFeaturesOutMixin, ClusterMixin, Transformer):  # type: ignore[misc]
    """k-means by Lloyd's iteration, with one allreduce for each step.

    Parameters
    ----------
    n_clusters : int
    init : "k-means||", "random" or array of shape (n_clusters, n_features)
        "k-means++" is taken to mean "k-means||", its scalable form.
    n_init : int or "auto"
        Runs, of which the one of least inertia is kept. "auto" is 10 for "random", else 1.
    max_iter : int
    tol : float
        A run ends when the centres' squared shift is at most this times the mean variance.
    random_state : int, RandomState or None
    comms : Comms
        The session to fit on.

    Attributes
    ----------
    cluster_centers_, labels_, inertia_, n_iter_
        As in scikit-learn. ``labels_`` is of the input's kind.
    """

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
        """Clusters the rows of X."""
        check_integer("n_clusters", self.n_clusters)
        check_integer("max_iter", self.max_iter)
        check_non_negative("tol", self.tol)
        if not is_option(self.n_init, "auto"):
            check_integer("n_init", self.n_init)
        if isinstance(self.init, str):
            check_choice("init", self.init, "k-means||", "k-means++", "random")

        X, sample_weight = persist_together(self.comms, X, sample_weight)
        with self._fitting(X) as matrix:
            matrix.require_rows(self.n_clusters, f"n_clusters={self.n_clusters}")
            weights = matrix.weights(sample_weight)
            result, self.labels_ = matrix.run_with_rows(
                lloyd.fit, weights, self._job_params(matrix)
            )
            self.cluster_centers_, self.inertia_, self.n_iter_, used = result
        if used < self.n_clusters:
            warnings.warn(
                f"Only {used} of n_clusters={self.n_clusters} clusters have rows. "
                "X may have too few distinct rows.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def _job_params(self, matrix: DistributedMatrix) -> lloyd.LloydParams:
        init, runs = self.init, 1
        if not isinstance(init, str):
            init = check_array(materialize(init), dtype=matrix.dtype, input_name="init")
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
        """The nearest centre of each row."""
        checked = self._fitted_input(X)
        return self._apply(checked, partial(assign.nearest, centres=self.cluster_centers_))

    def transform(self, X: Any) -> Any:
        """The distance from each row to each centre."""
        checked = self._fitted_input(X)
        distances = partial(assign.distances, centres=self.cluster_centers_)
        return self._apply(checked, distances, self.get_feature_names_out())

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The inertia of X, negated."""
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
        labels = state.pop("labels_", None)
        if labels is not None and not is_distributed(labels):
            state["labels_"] = np.asarray(labels)
            state["_labels_index"] = pack_index(getattr(labels, "index", None))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if index := self.__dict__.pop("_labels_index", None):
            self.labels_ = wrap_output(self.labels_, unpack_index(index), None)


def _costs(rows: Rows, centres: Array) -> Array:
    return assign.squared_distances(rows, centres, assign.nearest(rows, centres)).astype(np.float64)
