"""What all estimators share: the session, copying, pickling, and the reading of X."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from ccl_session import Comms, Shards
from ccl_session.ml import _pickling
from ccl_session.ml._input import Columns, Input, read_input
from ccl_session.ml._placed import Placed, session_for
from ccl_session.ml._rowwise import RowFunction, apply


class Estimator(BaseEstimator):  # type: ignore[misc]
    comms: Comms | None
    n_features_in_: int

    _takes_sparse: ClassVar[bool] = False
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
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a copy keeps the session and what lives in it."""
        twin = memo[id(self)] = copy.copy(self)
        for name, value in vars(self).items():
            if not isinstance(value, Shards):
                setattr(twin, name, copy.deepcopy(value, memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # An estimator yet to be fitted keeps its session, for joblib sends it off to be fitted.
        return _pickling.pack(vars(self), keep_session=not self.__sklearn_is_fitted__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Parameters that are newer than the pickle take their defaults.
        parameters = inspect.signature(type(self)).parameters.values()
        self.__dict__.update({p.name: p.default for p in parameters if p.default is not p.empty})
        self.__dict__.update(_pickling.unpack(state, type(self).__name__))

    def _read(self, X: Any, *, reset: bool) -> Input:
        name = type(self).__name__
        given = read_input(X, name, sparse=self._takes_sparse, non_negative=self._non_negative)
        validate_data(self, given.header, reset=reset, skip_check_array=True)
        return given

    @contextlib.contextmanager
    def _fitting(self, X: Any) -> Iterator[Placed]:
        """Places X. If the fit fails, the estimator stays as it was."""
        name, before = type(self).__name__, dict(vars(self))
        comms = session_for(f"{name}.fit", self.comms, X)
        try:
            placed = Placed(comms, self._read(X, reset=True), f"{name}.fit")
            placed.require_rows(1, name)
            yield placed
        except BaseException:
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _fitted_input(self, X: Any) -> Input:
        check_is_fitted(self)
        return self._read(X, reset=False)

    def _apply(self, given: Input, fn: RowFunction, columns: Columns = None) -> Any:
        return apply(self.comms, given, type(self).__name__, fn, columns)
