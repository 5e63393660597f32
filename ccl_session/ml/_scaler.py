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
from ccl_session.ml._input import MatrixInput
from ccl_session.ml._local import LocalMatrix, with_weights
from ccl_session.ml._moments import Moments, moments
from ccl_session.ml._params import check_flags
from ccl_session.ml._rows import Rows
from ccl_session.ml._transformer import Transformer


class StandardScaler(OneToOneFeatureMixin, Transformer):  # type: ignore[misc]
    """Gives each column a mean of zero and a variance of one.

    Parameters
    ----------
    with_mean, with_std : bool
        Whether to centre, and whether to scale.
    comms : Comms
        The session to fit on.

    Attributes
    ----------
    mean_, var_, scale_, n_samples_seen_
        As in scikit-learn. A constant column has a scale of 1.
    """

    def __init__(
        self, *, with_mean: bool = True, with_std: bool = True, comms: Comms | None = None
    ) -> None:
        self.with_mean = with_mean
        self.with_std = with_std
        self.comms = comms

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Finds the mean and variance of each column."""
        check_flags(with_mean=self.with_mean, with_std=self.with_std)
        X, sample_weight = persist_together(self.comms, X, sample_weight)
        with self._fitting(X) as matrix:
            weight, mean, variance = matrix.run(_fit, matrix.weights(sample_weight))
            deviation = np.sqrt(variance)
            constant = deviation <= np.finfo(np.float64).eps * np.abs(mean)
            self.n_samples_seen_ = matrix.total if sample_weight is None else weight
            self.mean_ = mean if self.with_mean or self.with_std else None
            self.var_ = variance if self.with_std else None
            self.scale_ = np.where(constant, 1.0, deviation) if self.with_std else None
        return self

    def transform(self, X: Any) -> Any:
        """Centres and scales."""
        return self._apply_steps(self._fitted_input(X), _scale)

    def inverse_transform(self, X: Any) -> Any:
        """Undoes ``transform``."""
        return self._apply_steps(self._transformed_input(X), _unscale)

    def _apply_steps(self, checked: MatrixInput, fn: Callable[..., Array]) -> Any:
        mean = self.mean_ if self.with_mean else 0.0
        scale = self.scale_ if self.with_std else 1.0
        columns = getattr(checked.meta, "columns", None)
        return self._apply(checked, partial(fn, mean=mean, scale=scale), columns)


def _fit(local: LocalMatrix, weights: Any) -> Moments:
    return moments(with_weights(local, weights))


def _scale(rows: Rows, mean: Array, scale: Array) -> Array:
    scale = rows.xp.asarray(scale)
    return rows.centred_at(mean).map(lambda block: block / scale)


def _unscale(rows: Rows, mean: Array, scale: Array) -> Array:
    mean, scale = rows.xp.asarray(mean), rows.xp.asarray(scale)
    return rows.map(lambda block: block * scale + mean)
