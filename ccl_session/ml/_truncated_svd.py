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
    """The leading singular vectors of a dense or sparse matrix, which is not centred.

    Parameters
    ----------
    n_components : int
    algorithm, n_iter, random_state, comms
        As ``svd_solver``, ``iterated_power``, ``random_state`` and ``comms`` of ``PCA``.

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
        random_state: Any = None,
        comms: Comms | None = None,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.random_state = random_state
        self.comms = comms

    def fit(self, X: Any, y: Any = None) -> Self:
        """Finds the components."""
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
        """Projects onto the components."""
        checked = self._fitted_input(X)
        fn = partial(project, matrix=self.components_.T)
        return self._apply(checked, fn, self.get_feature_names_out())


def _fit(local: LocalMatrix, count: int, randomized: RandomizedParams | None) -> tuple[Array, ...]:
    rows = local.rows
    total = moments(local).variance.sum()
    values, vectors = decompose(local.handle, rows, count, randomized)
    scores = Rows(rows.matmul(rows.xp.asarray(vectors.T)), rows.xp, np.dtype(np.float64))
    variances = moments(local, scores).variance
    return vectors, values[:count], variances, variances / (total or 1)
