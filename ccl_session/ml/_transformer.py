"""Base classes of the estimators that have a ``transform``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ccl_session._common.arrays import Array
from ccl_session.ml._base import Estimator
from ccl_session.ml._distributed import caching_shards
from ccl_session.ml._input import MatrixInput, is_distributed, read_input
from ccl_session.ml._rowwise import RowFunction, project


def _dispatch_on_input(
    distributed: Callable[..., Any], host: Callable[..., Any]
) -> Callable[..., Any]:
    @functools.wraps(host)
    def choose(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        return (distributed if is_distributed(X) else host)(self, X, *args, **kwargs)

    return choose


class Transformer(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[misc, call-arg]
    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Bypass scikit-learn's ``set_output`` wrapper for distributed input.

        The wrapper would bring a Dask result to the client.
        """
        plain = {name: vars(cls).get(name) for name in ("transform", "fit_transform")}
        super().__init_subclass__(**kwargs)
        for name, method in plain.items():
            if method is not None:
                setattr(cls, name, _dispatch_on_input(method, getattr(cls, name)))

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Fit to X and then transform it, distributing it only once.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows.
        y : object, optional
            Ignored. It is accepted so that the estimator fits in a pipeline.
        **fit_params : dict
            Further arguments of ``fit``, such as ``sample_weight`` if it takes that.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_outputs)
            The result of ``transform(X)``. The container and row order are those of ``X``.

        Raises
        ------
        ValueError
            If there is no session, a parameter is invalid, or the data is empty, has NaN or
            infinity, or has shapes that don't match. The estimator then stays as it was.
        """
        with caching_shards():
            return self.fit(X, y, **fit_params).transform(X)

    def _transformed_input(self, X: Any, *, sparse: bool = False) -> MatrixInput:
        """Check the argument of ``inverse_transform``."""
        check_is_fitted(self)
        name, made = type(self).__name__, list(self.get_feature_names_out())
        checked = read_input(X, name, sparse=sparse)
        if checked.spec.width != len(made):
            raise ValueError(
                f"X has {checked.spec.width} columns, but {name} transforms to {len(made)}"
            )
        columns = list(getattr(checked.meta, "columns", made))
        if columns != made and set(columns) == set(made):
            raise ValueError(f"X has its columns in the order {columns}, but {name} made {made}")
        return checked


class Decomposition(ClassNamePrefixFeaturesOutMixin, Transformer):  # type: ignore[misc]
    """A transformer that gives each row a weight for each of its ``components_``."""

    components_: Array

    def inverse_transform(self, X: Any) -> Any:
        """Map results of ``transform`` back to the columns of the input.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_components)
            Rows as ``transform`` returns them.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_features)
            The reconstructed rows. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN or infinity, or its columns differ in number or order from those that
            ``transform`` returns.
        """
        checked = self._transformed_input(X)
        return self._apply(checked, self._inverse(), getattr(self, "feature_names_in_", None))

    def _inverse(self) -> RowFunction:
        return functools.partial(project, matrix=self.components_)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
