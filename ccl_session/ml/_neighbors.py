"""The NearestNeighbors estimator."""

from __future__ import annotations

import dataclasses
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ccl_session import Comms, CommsError, SessionClosedError, Shards
from ccl_session._common.arrays import Array
from ccl_session.ml._base import Estimator
from ccl_session.ml._distances import METRICS
from ccl_session.ml._input import Input, as_kind, computed, read_input
from ccl_session.ml._params import check_choice, check_integer
from ccl_session.ml._pickling import pack_index, unpack_index
from ccl_session.ml._placed import Placed
from ccl_session.ml._rows import Rows
from ccl_session.ml._rowwise import apply_without_session
from ccl_session.ml._search import Query, search, search_on_host
from ccl_session.ml._share import Share, checked_rows


class _Index:
    """The fitted rows: placed while a session lives, and readable after it."""

    def __init__(self, given: Input, placed: Placed | None = None) -> None:
        self.given = self._lasting = given
        self._placed = placed
        self._generation = None if placed is None else placed.comms.generation
        self._callers: Placed | None = None
        if placed is not None and isinstance(given.data, Shards):
            self._callers = placed
            self._take_own(placed)

    def _take_own(self, callers: Placed) -> None:
        """Shards of its own, on the same memory, since the caller may close theirs."""
        own = callers.map_rows(_same_rows)
        self.given = dataclasses.replace(callers.given, data=own)
        self._lasting = dataclasses.replace(callers.given, data=own.to_dask())
        self._placed = Placed(callers.comms, self.given, "kneighbors")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # its rows never change

    def placed(self, comms: Comms | None) -> Placed | None:
        """The rows on ``comms``, or else on the session that they were fitted on."""
        known = self._placed
        comms = known.comms if comms is None and known is not None else comms
        if comms is None:
            return None
        same = known is not None and known.comms.session_id == comms.session_id
        if not same or self._generation != comms.generation:
            callers = self._callers
            at_home = callers is not None and callers.comms.session_id == comms.session_id
            if callers is not None and at_home:
                # Ours are lost with a worker. The caller's may be made again from their source.
                with suppress(CommsError, ValueError):
                    self._take_own(callers)
            self._placed = Placed(comms, self.given if at_home else self._lasting, "kneighbors")
            self._generation = comms.generation
        return self._placed

    def on_host(self) -> Rows:
        # A client counts as asynchronous on its event loop, which must not wait for itself.
        if self.given.is_distributed and self._placed and self._placed.comms.client.asynchronous:
            raise TypeError(
                "Dask cannot send a NearestNeighbors whose rows are on the cluster: "
                "send pickle.dumps(model), which fetches them"
            )
        return checked_rows(np, computed(self._lasting.data), self.given.expected)


class NearestNeighbors(Estimator):
    """Exact nearest neighbours. The fitted rows stay on the ranks, and queries go to them.

    The rows are the model, so pickling it brings them all to the client.

    Parameters
    ----------
    n_neighbors : int
    metric : "euclidean", "manhattan" or "cosine"
    comms : Comms
        The session to fit and search on.

    Attributes
    ----------
    n_samples_fit_, effective_metric_
        As in scikit-learn.
    """

    def __init__(
        self, n_neighbors: int = 5, *, metric: str = "euclidean", comms: Comms | None = None
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.comms = comms

    def fit(self, X: Any, y: Any = None) -> Self:
        """Places and checks the rows."""
        check_integer("n_neighbors", self.n_neighbors)
        check_choice("metric", self.metric, *METRICS)
        with self._fitting(X) as placed:
            if not isinstance(X, Shards):  # Those are checked as the index takes them.
                placed.summarise(_nothing_more)
            self._index = _Index(placed.given, placed)
            self.n_samples_fit_ = placed.total
            self.effective_metric_ = self.metric
        return self

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """The distances and row numbers of each query's neighbours, nearest first.

        Without X, the queries are the fitted rows, and none is its own neighbour.
        """
        check_is_fitted(self)
        count = self.n_neighbors if n_neighbors is None else n_neighbors
        check_integer("n_neighbors", count)
        query = Query(count, self.effective_metric_, X is None)
        if count + query.of_self > self.n_samples_fit_:
            raise ValueError(
                f"n_neighbors={count} is more than the {self.n_samples_fit_ - query.of_self} "
                f"rows to choose from (n_samples_fit={self.n_samples_fit_})"
            )
        given = None if X is None else self._fitted_input(X)
        from_shards = isinstance(X, Shards)
        try:
            results = self._search_placed(X.comms if from_shards else self.comms, given, query)
        except SessionClosedError:
            if from_shards:
                raise
            results = None
        distances, numbers = results or self._search_here(given, query)
        return (distances, numbers) if return_distance else numbers

    def _search_placed(self, comms: Comms | None, given: Input | None, query: Query) -> Any:
        if (index := self._index.placed(comms)) is None:
            return None
        queries = index if given is None else Placed(index.comms, given, "kneighbors")
        return queries.produce(search, index.operand, query, outputs=2)[1:]

    def _search_here(self, given: Input | None, query: Query) -> list[Any]:
        index = self._index.on_host()
        if given is not None and given.is_distributed:
            fns = (partial(_one_result, index=index, query=query, which=which) for which in (0, 1))
            return [apply_without_session(given, fn, None) for fn in fns]
        rows = index if given is None else checked_rows(np, given.data, given.expected)
        labels = (given or self._index.given).index
        return [as_kind(each, labels, None) for each in search_on_host(rows, index, query)]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_index" in state:
            index = state.pop("_index")
            state["_fit_X"] = index.on_host().data
            state["_fit_index"] = pack_index(index.given.index)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (rows := self.__dict__.pop("_fit_X", None)) is not None:
            index = unpack_index(self.__dict__.pop("_fit_index"))
            given = read_input(rows, "NearestNeighbors")
            self._index = _Index(dataclasses.replace(given, index=index))


def _same_rows(share: Share) -> Array:
    return share.rows.data


def _nothing_more(share: Share) -> None:
    """Every job begins by checking its rows."""


def _one_result(rows: Rows, index: Rows, query: Query, which: int) -> Array:
    return search_on_host(rows, index, query)[which]
