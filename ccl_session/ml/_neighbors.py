"""The NearestNeighbors estimator, and the base of all that search for neighbours."""

from __future__ import annotations

import dataclasses
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Self

import numpy as np
from distributed import futures_of
from sklearn.utils.validation import check_is_fitted

from ccl_session import Comms, CommsError, SessionClosedError, Shards
from ccl_session._common.arrays import Array
from ccl_session.ml._base import Estimator
from ccl_session.ml._distances import choose_metric
from ccl_session.ml._distributed import DistributedMatrix
from ccl_session.ml._input import Columns, MatrixInput, materialize, read_input, wrap_output
from ccl_session.ml._local import LocalMatrix, checked_rows
from ccl_session.ml._neighbors_search import QueryParams, Reduction, search, search_on_host
from ccl_session.ml._params import check_integer
from ccl_session.ml._pickling import pack_index, pack_matrix, unpack_index, unpack_matrix
from ccl_session.ml._rows import Rows
from ccl_session.ml._rowwise import apply_without_session


def _index_matrix(comms: Comms, checked: MatrixInput, name: str) -> DistributedMatrix:
    return DistributedMatrix(comms, checked, name, owner="models")


class _Index:
    """The fitted rows. They stay on the ranks during the session, and are readable after it."""

    def __init__(self, checked: MatrixInput, matrix: DistributedMatrix | None = None) -> None:
        self.input = self._portable_input = checked
        self._matrix = matrix
        self._generation = None if matrix is None else matrix.comms.generation
        self._user_matrix: DistributedMatrix | None = None
        if matrix is not None and isinstance(checked.data, Shards):
            self._user_matrix = matrix
            self._copy_shards(matrix)

    def _copy_shards(self, user_matrix: DistributedMatrix) -> None:
        """Make new Shards on the same memory, because the user may close the original ones."""
        own = user_matrix.map_rows(_identity, columns=user_matrix.input.spec.columns)
        self.input = dataclasses.replace(user_matrix.input, data=own)
        self._portable_input = dataclasses.replace(user_matrix.input, data=own.to_dask())
        self._matrix = DistributedMatrix(user_matrix.comms, self.input, "kneighbors")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # The rows never change.

    def on_session(self, comms: Comms | None) -> DistributedMatrix | None:
        """Return the rows on ``comms``, or else on the session that they were last on."""
        known = self._matrix
        comms = known.comms if comms is None and known is not None else comms
        if comms is None:
            return None
        same = known is not None and known.comms.session_id == comms.session_id
        if not same or self._generation != comms.generation:
            user_matrix = self._user_matrix
            is_original = (
                user_matrix is not None and user_matrix.comms.session_id == comms.session_id
            )
            if user_matrix is not None and is_original:
                # The copy is lost with a worker, but the user's Shards may be recomputable.
                with suppress(CommsError, ValueError):
                    self._copy_shards(user_matrix)
            self._matrix = _index_matrix(
                comms, self.input if is_original else self._portable_input, "kneighbors"
            )
            self._generation = comms.generation
        return self._matrix

    def on_host(self) -> Rows:
        # A client is asynchronous on its own event loop, where fetching the rows would deadlock.
        if self.input.is_distributed and self._matrix and self._matrix.comms.client.asynchronous:
            raise TypeError(
                "Dask cannot send a model whose fitted rows are on the cluster: "
                "send pickle.dumps(model), which fetches them"
            )
        data = self._portable_input.data
        held = futures_of(data) if self.input.is_distributed else []
        if any(future.client.status != "running" for future in held):
            raise SessionClosedError(
                "the fitted rows were on the cluster, whose client is closed. To keep the model, "
                "pickle it before closing the client, which fetches them"
            )
        return checked_rows(np, materialize(data), self.input.spec)


class NeighborsBase(Estimator):
    """An estimator that keeps its training rows, and searches them."""

    _takes_sparse = True

    n_neighbors: int

    def _keep_rows(self, matrix: DistributedMatrix, metric: str) -> None:
        if not isinstance(matrix.input.data, Shards):  # Shards are checked when _Index copies them.
            matrix.run(_validate_only)
        self._index = _Index(matrix.input, matrix)
        self.n_samples_fit_ = matrix.total
        self.effective_metric_ = metric

    def _indexing(self, X: Any) -> AbstractContextManager[DistributedMatrix]:
        check_integer("n_neighbors", self.n_neighbors)
        return self._fitting_as(_index_matrix, X)

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find the fitted rows that are nearest to each query.

        The search runs on the ranks while the session lives, and on the client after that.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_queries, n_features), optional
            The queries. By default they are the fitted rows, and no row is its own neighbour.
        n_neighbors : int, optional
            The number of neighbours for each query. By default, the estimator's ``n_neighbors``.
        return_distance : bool, default True
            Whether to return the distances too. If not, the result is ``indices`` alone.

        Returns
        -------
        distances : array, frame or Shards of shape (n_queries, n_neighbors)
            The neighbours' distances, ascending, in the same kind of container as the queries.
        indices : array, frame or Shards of shape (n_queries, n_neighbors)
            The neighbours' positions among the fitted rows. In a tie, the earlier row comes first.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
            Also if there are fewer than ``n_neighbors`` rows to choose from.
        """
        distances, numbers = self._query(X, n_neighbors)
        return (distances, numbers) if return_distance else numbers

    def _query(
        self,
        X: Any,
        n_neighbors: int | None,
        reduce: Reduction | None = None,
        columns: Columns = None,
    ) -> Any:
        """Return the distances and the indices, or the one result that ``reduce`` makes of them."""
        check_is_fitted(self)
        count = self.n_neighbors if n_neighbors is None else n_neighbors
        check_integer("n_neighbors", count)
        query = QueryParams(count, self.effective_metric_, X is None, reduce)
        if count + query.exclude_self > self.n_samples_fit_:
            raise ValueError(
                f"n_neighbors={count} is more than the {self.n_samples_fit_ - query.exclude_self} "
                f"rows to choose from (n_samples_fit={self.n_samples_fit_})"
            )
        checked = None if X is None else self._fitted_input(X)
        from_shards = isinstance(X, Shards)
        try:
            results = self._search_on_ranks(
                X.comms if from_shards else self.comms, checked, query, columns
            )
        except SessionClosedError:
            if from_shards:
                raise
            results = None
        return results or self._search_on_client(checked, query, columns)

    def _search_on_ranks(
        self, comms: Comms | None, checked: MatrixInput | None, query: QueryParams, columns: Columns
    ) -> Any:
        if (index := self._index.on_session(comms)) is None:
            return None
        queries = (
            index if checked is None else DistributedMatrix(index.comms, checked, "kneighbors")
        )
        return queries.run_with_rows(
            search, index.argument, query, outputs=query.outputs, columns=columns
        )[1:]

    def _search_on_client(
        self, checked: MatrixInput | None, query: QueryParams, columns: Columns
    ) -> list[Any]:
        index = self._index.on_host()
        if checked is not None and checked.is_distributed:
            fns = (
                partial(_one_result, index=index, query=query, which=which)
                for which in range(query.outputs)
            )
            return [apply_without_session(checked, fn, columns) for fn in fns]
        rows = index if checked is None else checked_rows(np, checked.data, checked.spec)
        labels = (checked or self._index.input).index
        return [wrap_output(each, labels, columns) for each in search_on_host(rows, index, query)]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_index" in state:
            index = state.pop("_index")
            state["_fit_X"] = pack_matrix(index.on_host().data)
            state["_fit_index"] = pack_index(index.input.index)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (rows := self.__dict__.pop("_fit_X", None)) is not None:
            index = unpack_index(self.__dict__.pop("_fit_index"))
            checked = read_input(unpack_matrix(rows), type(self).__name__, sparse=True)
            self._index = _Index(dataclasses.replace(checked, index=index))


class NearestNeighbors(NeighborsBase):
    """Find exact nearest neighbours.

    The fitted rows stay on the ranks, and queries are sent to them. Those rows are the model, so
    pickling it brings them all to the client.

    Parameters
    ----------
    n_neighbors : int, default 5
        The number of neighbours that ``kneighbors`` finds by default.
    metric : {"euclidean", "manhattan", "cosine"}, default "euclidean"
        The distance between two rows.
    comms : Comms, optional
        The session to fit and search on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    n_samples_fit_ : int
        The number of fitted rows.
    effective_metric_ : str
        The value that ``metric`` had in the fit, which searches use.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> model = ml.NearestNeighbors(2, comms=comms).fit([[0.0], [1.0], [5.0], [7.0]])
    >>> distances, indices = model.kneighbors([[4.0]])
    >>> distances.tolist(), indices.tolist()
    ([[1.0, 3.0]], [[2, 1]])
    """

    def __init__(
        self, n_neighbors: int = 5, *, metric: str = "euclidean", comms: Comms | None = None
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.comms = comms

    def fit(self, X: Any, y: Any = None) -> Self:
        """Distribute and check the rows that later searches choose from.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            The training rows.
        y : object, optional
            Ignored. It is accepted so that the estimator fits in a pipeline.

        Returns
        -------
        self
            This estimator, fitted.

        Raises
        ------
        ValueError
            If there is no session, a parameter is invalid, or the data is empty, has NaN or
            infinity, or has shapes that don't match. The estimator then stays as it was.
        """
        metric = choose_metric(self.metric)
        with self._indexing(X) as matrix:
            self._keep_rows(matrix, metric)
        return self


def _identity(local: LocalMatrix) -> Array:
    return local.rows.data


def _validate_only(local: LocalMatrix) -> None:
    """Do nothing. Every job checks its rows before it calls its function."""


def _one_result(rows: Rows, index: Rows, query: QueryParams, which: int) -> Array:
    return search_on_host(rows, index, query)[which]
