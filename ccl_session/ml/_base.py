"""The base class of all estimators: the session, copying, pickling and the validation of X."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self, TypeVar

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from ccl_session import Comms, Shards
from ccl_session.ml import _pickling
from ccl_session.ml._distributed import DistributedMatrix, SessionMatrix, session_for
from ccl_session.ml._input import Columns, MatrixInput, read_input
from ccl_session.ml._rowwise import RowFunction, apply

_Matrix = TypeVar("_Matrix", bound=SessionMatrix)


class Estimator(BaseEstimator):  # type: ignore[misc]
    comms: Comms | None
    n_features_in_: int

    _takes_sparse: bool = False
    _non_negative: ClassVar[bool] = False

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._takes_sparse
        tags.input_tags.positive_only = self._non_negative
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in vars(self)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the estimator. Unlike a pickle, the copy shares the session and any ``Shards``."""
        duplicate = memo[id(self)] = copy.copy(self)
        for name, value in vars(self).items():
            if not isinstance(value, Shards):
                setattr(duplicate, name, copy.deepcopy(value, memo))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        # An unfitted estimator keeps its session, because joblib pickles it to fit it in a task.
        return _pickling.pack(vars(self), keep_session=not self.__sklearn_is_fitted__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Parameters that are newer than the pickle take their defaults.
        parameters = inspect.signature(type(self)).parameters.values()
        self.__dict__.update({p.name: p.default for p in parameters if p.default is not p.empty})
        self.__dict__.update(_pickling.unpack(state, type(self).__name__))

    def _read(self, X: Any, *, reset: bool) -> MatrixInput:
        name = type(self).__name__
        checked = read_input(X, name, sparse=self._takes_sparse, non_negative=self._non_negative)
        validate_data(self, checked.meta, reset=reset, skip_check_array=True)
        return checked

    def _fitting(self, X: Any) -> contextlib.AbstractContextManager[DistributedMatrix]:
        return self._fitting_as(DistributedMatrix, X)

    @contextlib.contextmanager
    def _fitting_as(
        self, kind: Callable[[Comms, MatrixInput, str], _Matrix], X: Any
    ) -> Iterator[_Matrix]:
        """Distribute X for a fit. If the fit fails, restore the estimator's attributes."""
        name, before = type(self).__name__, dict(vars(self))
        comms = session_for(f"{name}.fit", self.comms, X)
        try:
            matrix = kind(comms, self._read(X, reset=True), f"{name}.fit")
            matrix.require_rows(1, name)
            yield matrix
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _fitted_input(self, X: Any) -> MatrixInput:
        check_is_fitted(self)
        return self._read(X, reset=False)

    def _apply(self, checked: MatrixInput, fn: RowFunction, columns: Columns = None) -> Any:
        return apply(self.comms, checked, type(self).__name__, fn, columns)
