"""The TruncatedSVD estimator."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted

from ccl_session import Comms
from ccl_session.ml._base import Transformer
from ccl_session.ml._moments import moments
from ccl_session.ml._params import check_choice, check_count, draw_seed
from ccl_session.ml._rows import Array, Rows
from ccl_session.ml._rowwise import project
from ccl_session.ml._share import Share
from ccl_session.ml._svd import Sampling, decompose, prefers_sampling


class TruncatedSVD(ClassNamePrefixFeaturesOutMixin, Transformer):  # type: ignore[misc]
    """The leading singular vectors of a dense or sparse matrix, which is not centred.

    Parameters
    ----------
    n_components : int
    algorithm : "auto", "full" or "randomized"
        "full" is exact. "auto" is "randomized" for a few components of a large, wide matrix.
    n_iter, n_oversamples, random_state
        The steps, spare directions and seed of "randomized".
    comms : Comms
        The session to fit on.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, singular_values_
        As in scikit-learn.
    """

    _takes_sparse = True

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "auto",
        n_iter: int = 5,
        n_oversamples: int = 10,
        random_state: Any = None,
        comms: Comms | None = None,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.random_state = random_state
        self.comms = comms

    def fit(self, X: Any, y: Any = None) -> Self:
        """Finds the components."""
        count = self.n_components
        check_count("n_components", count)
        check_choice("algorithm", self.algorithm, "auto", "full", "randomized")
        check_count("n_iter", self.n_iter, least=0)
        check_count("n_oversamples", self.n_oversamples, least=0)

        with self._fitting(X) as placed:
            if count > placed.width:
                raise ValueError(f"n_components={count} must be at most n_features={placed.width}")
            large, sampling = prefers_sampling((placed.total, placed.width), count), None
            if self.algorithm == "randomized" or (self.algorithm == "auto" and large):
                sampling = Sampling(self.n_iter, self.n_oversamples, draw_seed(self.random_state))
            (
                self.components_,
                self.singular_values_,
                self.explained_variance_,
                self.explained_variance_ratio_,
            ) = (each.astype(placed.dtype) for each in placed.summarise(_fit, count, sampling))
        return self

    def transform(self, X: Any) -> Any:
        """Projects onto the components."""
        given = self._fitted_input(X)
        fn = partial(project, matrix=self.components_.T)
        return self._apply(given, fn, self.get_feature_names_out())

    def inverse_transform(self, X: Any) -> Any:
        """Maps projections back to the space of the input."""
        check_is_fitted(self)
        given = self._transformed_input(X, len(self.components_))
        return self._apply(given, partial(project, matrix=self.components_), self._input_columns())

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)


def _fit(share: Share, count: int, sampling: Sampling | None) -> tuple[Array, ...]:
    rows = share.rows
    total = moments(share).variance.sum()
    values, vectors = decompose(share.handle, rows, count, sampling)
    scores = Rows(rows.times(rows.xp.asarray(vectors.T)), rows.xp, np.dtype(np.float64))
    variances = moments(share, scores).variance
    return vectors, values[:count], variances, variances / (total or 1)
