"""A search over parameters with cross-validation, whose folds are cut on the ranks."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import model_selection
from sklearn.base import clone, is_classifier
from sklearn.metrics import check_scoring
from sklearn.utils.validation import check_is_fitted

from ccl_session import Comms, Handle, Shards
from ccl_session._common.arrays import Array, get_array_module
from ccl_session._common.validation import check_synchronous
from ccl_session.ml import _pickling
from ccl_session.ml._alignment import compute_together, persist_together
from ccl_session.ml._distributed import session_for
from ccl_session.ml._input import is_distributed, materialize

_PREDICTIONS = "predict", "predict_proba", "predict_log_proba", "decision_function"


class GridSearchCV(model_selection.GridSearchCV):  # type: ignore[misc]
    """Find an estimator's best parameters by cross-validation, placing the data only once.

    The fits run one after another, each on all ranks. The attributes, and the methods that call
    the best estimator, are those of scikit-learn's ``GridSearchCV``.

    Parameters
    ----------
    estimator : estimator
        One that takes ``Shards``: an estimator of this module, or a pipeline of them.
    param_grid : dict or list of dict
        The values to try for each parameter, or several such grids.
    scoring : str, callable, list or dict, optional
        One or several of scikit-learn's scorers, by default the estimator's ``score``. A callable
        gets the estimator, ``Shards`` of the rows and their targets. That estimator's predictions
        are brought to the client.
    n_jobs : int, optional
        Ignored, since every fit uses the whole session.
    refit : bool, str or callable, default True
        Whether to fit the best parameters on all rows. With several scorers, the name of the one
        that decides. A callable gets ``cv_results_`` and returns the best index.
    cv : int, splitter or iterable, optional
        The folds, as in scikit-learn. By default there are 5, which are stratified for a
        classifier. Each fold keeps the rows in their original order.
    verbose : int, default 0
        How much to print about each fit.
    pre_dispatch : object, optional
        Ignored, as ``n_jobs`` is.
    error_score : float or "raise", default numpy.nan
        The score of a fit that fails, or "raise" to end the search.
    return_train_score : bool, default False
        Whether ``cv_results_`` also has the scores on the training rows.
    comms : Comms, optional
        The session to place the data on. By default it is the estimator's, or that of ``Shards``.

    Examples
    --------
    >>> import dask.array as da
    >>> from ccl_session import ml
    >>> X = da.arange(20.0, chunks=5)[:, None]
    >>> search = ml.GridSearchCV(ml.Ridge(comms=comms), {"alpha": [0.1, 100.0]}, cv=2)
    >>> search.fit(X, 3 * X[:, 0]).best_params_
    {'alpha': 0.1}
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: Any = "2*n_jobs",
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        comms: Comms | None = None,
    ) -> None:
        super().__init__(
            estimator,
            param_grid,
            scoring=scoring,
            n_jobs=n_jobs,
            refit=refit,
            cv=cv,
            verbose=verbose,
            pre_dispatch=pre_dispatch,
            error_score=error_score,
            return_train_score=return_train_score,
        )
        self.comms = comms

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Score every candidate on every fold, and fit the best one on all rows.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows. They stay on the ranks.
        y : array-like, Dask collection or Shards, optional
            Each row's target, matched by position. It is brought to the client.
        **params : dict
            ``groups`` for the splitter, and further arguments of the estimator's ``fit``. Those
            with a value for each row, such as ``sample_weight``, are cut into the folds too.

        Returns
        -------
        self
            This search, fitted.

        Raises
        ------
        ValueError
            If there is no session, a parameter is invalid, or all fits fail.
        """
        comms = session_for("GridSearchCV.fit", self._session(), X)
        check_synchronous(comms, "ccl_session.ml")
        if isinstance(self.scoring, list | tuple | set | dict):
            self._check_refit(list(self.scoring))
        X, *others = persist_together(comms, X, y, *params.values())
        y, *values = map(materialize, others)
        params = dict(zip(params, values, strict=True))
        has_rows = is_distributed(X) or hasattr(X, "iloc") or hasattr(X, "tocsr")
        shards = comms.distribute(X if has_rows else np.asarray(X), layout="contiguous")

        rows, groups = _IndexableShards(shards), params.pop("groups", None)
        splitter = model_selection.check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        folds = [tuple(map(rows.numbers, fold)) for fold in splitter.split(rows, y, groups)]
        search = model_selection.GridSearchCV(
            self.estimator,
            self.param_grid,
            scoring=_ScoringOnClient(check_scoring(self.estimator, self.scoring)),
            n_jobs=1,
            refit=False,
            cv=folds,
            verbose=self.verbose,
            error_score=self.error_score,
            return_train_score=self.return_train_score,
        ).fit(rows, y, **params)

        fitted = self._choose(search.cv_results_, search.multimetric_)
        if self.refit:
            best = clone(self.estimator).set_params(**clone(fitted["best_params_"], safe=False))
            began = time.perf_counter()
            # A model that keeps its rows or their labels then outlives the cluster.
            is_on_client = not is_distributed(X) and _has_sessions(best)
            fitted["best_estimator_"] = best.fit(X if is_on_client else shards, y, **params)
            fitted["refit_time_"] = time.perf_counter() - began
            if hasattr(best, "feature_names_in_"):
                fitted["feature_names_in_"] = best.feature_names_in_
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.__dict__.update(fitted, n_splits_=len(folds), scorer_=self._scorers())
        return self

    def score(self, X: Any, y: Any = None, **params: Any) -> float:
        """Score the best estimator, with the scorer that chose it.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The rows to apply the model to.
        y : array-like, Dask collection or Shards, optional
            Each row's target, matched by position.
        **params : dict
            Further arguments of the scorer, such as ``sample_weight``.

        Returns
        -------
        float
            The score.
        """
        check_is_fitted(self)
        if not self.refit:
            raise AttributeError("score needs a best estimator, but this search has refit=False")
        if self.scoring is None:
            return float(self.best_estimator_.score(X, y, **params))
        scorer = self.scorer_[self.refit] if isinstance(self.scorer_, dict) else self.scorer_
        X, *others = persist_together(self._session(), X, y, *params.values())
        y, *values = compute_together(*others)
        params = dict(zip(params, values, strict=True))
        score = scorer(_PredictingToClient(self.best_estimator_), X, y, **params)
        return float(score[self.refit] if isinstance(score, dict) else score)

    def _session(self) -> Comms | None:
        candidates = [self.comms, *self.estimator.get_params().values()]
        return self.comms or next((each for each in candidates if isinstance(each, Comms)), None)

    def _scorers(self) -> Any:
        if not isinstance(self.scoring, list | tuple | set | dict):
            return check_scoring(self.estimator, self.scoring)
        named = self.scoring if isinstance(self.scoring, dict) else {x: x for x in self.scoring}
        return {name: check_scoring(self.estimator, each) for name, each in named.items()}

    def _check_refit(self, metrics: list[str]) -> None:
        if self.refit and not callable(self.refit) and self.refit not in metrics:
            raise ValueError(
                f"with several scorers, refit must be False, a callable or one of {metrics}, "
                f"got {self.refit!r}"
            )

    def _choose(self, results: dict[str, Any], multimetric: bool) -> dict[str, Any]:
        """Return the fitted attributes that follow from the scores."""
        fitted = {"cv_results_": results, "multimetric_": multimetric}
        if multimetric:
            prefix = "rank_test_"
            self._check_refit(
                [key.removeprefix(prefix) for key in results if key.startswith(prefix)]
            )
            if not self.refit:
                return fitted
        if callable(self.refit):
            best = self.refit(results)
            if not isinstance(best, int | np.integer) or not 0 <= best < len(results["params"]):
                raise ValueError(f"refit must return the index of a candidate, got {best!r}")
        else:
            metric = self.refit if multimetric else "score"
            best = results[f"rank_test_{metric}"].argmin()
            fitted["best_score_"] = results[f"mean_test_{metric}"][best]
        return fitted | {"best_index_": best, "best_params_": results["params"][best]}

    def __getstate__(self) -> dict[str, Any]:
        return _pickling.pack(vars(self), keep_session=not hasattr(self, "cv_results_"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(_pickling.unpack(state, type(self).__name__))


class _IndexableShards:
    """Contiguous ``Shards`` that scikit-learn can index with ascending row numbers."""

    def __init__(self, shards: Shards) -> None:
        self._shards, self.shape = shards, shards.shape

    def __len__(self) -> int:
        return self.shape[0]

    def numbers(self, which: Any) -> Array:
        """Return the ascending row numbers that a splitter's indices or mask select."""
        return np.sort(np.arange(len(self))[np.asarray(which)])

    def __getitem__(self, key: Any) -> Shards:
        shards, numbers = self._shards, key[0] if isinstance(key, tuple) else key
        jobs = shards.comms.options(name="GridSearchCV.fold")
        fold: Shards = shards.comms.collect(jobs.submit(_take, shards, shards.positions, numbers))
        return fold


def _take(handle: Handle, part: Any, positions: Array, numbers: Array) -> Any:
    first = positions[0] if len(positions) else 0
    own = numbers[slice(*np.searchsorted(numbers, [first, first + len(positions)]))] - first
    if isinstance(part, pd.DataFrame):
        return part.iloc[own]
    return part[own if hasattr(part, "tocsr") else get_array_module(part).asarray(own)]


class _PredictingToClient:
    """An estimator whose predictions are NumPy arrays, as scikit-learn's metrics need them."""

    def __init__(self, estimator: Any) -> None:
        self._estimator = estimator

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._estimator, name)
        if name not in _PREDICTIONS:
            return found
        return functools.wraps(found)(lambda X: np.asarray(materialize(found(X))))


class _ScoringOnClient:
    """A scorer that gets NumPy predictions. It shows scikit-learn whether it takes weights."""

    def __init__(self, scorer: Callable[..., Any]) -> None:
        self.__wrapped__ = scorer

    def __call__(self, estimator: Any, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(_PredictingToClient(estimator), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _has_sessions(estimator: Any) -> bool:
    """Return whether the estimator and all its parts can fit on other data than ``Shards``."""
    params = estimator.get_params()
    return all(params[name] is not None for name in params if name.split("__")[-1] == "comms")
