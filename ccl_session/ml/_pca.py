"""The PCA estimator."""

from __future__ import annotations

import numbers
from functools import partial
from typing import Any, Self

import numpy as np

from ccl_session import Comms
from ccl_session._common.arrays import Array
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._moments import moments
from ccl_session.ml._params import check_choice, check_flags, check_integer, is_option
from ccl_session.ml._rows import Rows, squared_norms
from ccl_session.ml._rowwise import RowFunction, project
from ccl_session.ml._scores import weighted_total
from ccl_session.ml._svd import (
    METHODS,
    POWER_ITERATIONS,
    RandomizedParams,
    choose_solver,
    decompose,
)
from ccl_session.ml._transformer import Decomposition


class PCA(Decomposition):
    """Principal component analysis.

    Parameters
    ----------
    n_components : int, float or None
        How many to keep: a number, a share of the variance between 0 and 1, or all.
    whiten : bool
        Whether ``transform`` gives each component a variance of one.
    svd_solver : "auto", "full" or "randomized"
        "full" is exact. "auto" is "randomized" for a few components of a large, wide matrix.
    iterated_power, random_state
        The steps and seed of "randomized".
    comms : Comms
        The session to fit on.

    Attributes
    ----------
    components_, explained_variance_, explained_variance_ratio_, singular_values_
    mean_, noise_variance_, n_components_, n_samples_
        As in scikit-learn, but ``mean_`` is always float64.
    """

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
        """Finds the components."""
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
        least = np.finfo(self.explained_variance_.dtype).eps
        return np.maximum(np.sqrt(self.explained_variance_, dtype=np.float64), least)[:, None]

    def transform(self, X: Any) -> Any:
        """Projects onto the components."""
        checked = self._fitted_input(X)
        fn = partial(project, matrix=(self.components_ / self._deviations()).T, origin=self.mean_)
        return self._apply(checked, fn, self.get_feature_names_out())

    def _inverse(self) -> RowFunction:
        return partial(project, matrix=self.components_ * self._deviations(), offset=self.mean_)

    def score_samples(self, X: Any) -> Any:
        """Each row's log-likelihood under the probabilistic PCA model."""
        return self._apply(self._fitted_input(X), self._likelihood())

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of ``score_samples``."""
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
    values, vectors = decompose(local.handle, local.rows.centred_at(mean), count, randomized)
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
