"""What all estimators share: the session, copying, pickling, and the reading of X."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from ccl_session import Comms, Shards
from ccl_session.ml._input import Columns, Input, is_distributed, read_input
from ccl_session.ml._placed import Placed, placing_once
from ccl_session.ml._rowwise import RowFunction, apply

# Raise it when a stored attribute changes its name or meaning, and convert older states in
# __setstate__. A state holds only builtins, NumPy and pandas data, never a private class.
PICKLE_FORMAT = 1
_FORMAT_KEY = "_ccl_session_format"


def session_for(owner: str, comms: Any, *data: Any) -> Comms:
    """The given session, or else that of the first Shards among ``data``."""
    if comms is None:
        comms = next((each.comms for each in data if isinstance(each, Shards)), None)
    if comms is None:
        raise ValueError(f"{owner} needs a session: pass comms=Comms(client).init()")
    if not isinstance(comms, Comms):
        raise TypeError(f"comms must be a ccl_session.Comms, got {comms!r}")
    return comms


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
        state = dict(vars(self))
        if is_distributed(state.get("labels_")):
            del state["labels_"]
        # An estimator yet to be fitted keeps its reference, for joblib sends it off to be fitted.
        if self.__sklearn_is_fitted__():
            state["comms"] = None
        return state | {_FORMAT_KEY: PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        found = state.pop(_FORMAT_KEY, None)
        if found not in range(1, PICKLE_FORMAT + 1):
            raise ValueError(
                f"this {type(self).__name__} was pickled in format {found}, but this release of "
                f"ccl_session reads formats up to {PICKLE_FORMAT}: upgrade ccl-session to open it"
            )
        # Parameters that are newer than the pickle take their defaults.
        parameters = inspect.signature(type(self)).parameters.values()
        self.__dict__.update({p.name: p.default for p in parameters if p.default is not p.empty})
        self.__dict__.update(state)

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


def _by_kind(distributed: Callable[..., Any], host: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(host)
    def choose(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        return (distributed if is_distributed(X) else host)(self, X, *args, **kwargs)

    return choose


class Transformer(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[misc, call-arg]
    def __init_subclass__(cls, **kwargs: Any) -> None:
        """scikit-learn wraps these methods for ``set_output``, which would collect Dask results."""
        plain = {name: vars(cls).get(name) for name in ("transform", "fit_transform")}
        super().__init_subclass__(**kwargs)
        for name, method in plain.items():
            if method is not None:
                setattr(cls, name, _by_kind(method, getattr(cls, name)))

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """``fit`` and then ``transform``, for which X is placed once."""
        with placing_once():
            return self.fit(X, y, **fit_params).transform(X)

    def _transformed_input(self, X: Any, width: int) -> Input:
        """The argument of ``inverse_transform``."""
        name = type(self).__name__
        given = read_input(X, name, sparse=False, non_negative=False)
        if given.expected.width != width:
            raise ValueError(
                f"X has {given.expected.width} columns, but {name} transforms to {width}"
            )
        return given

    def _input_columns(self) -> Columns:
        return getattr(self, "feature_names_in_", None)
