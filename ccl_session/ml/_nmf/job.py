"""The job that fits an NMF on a 2D-blocked matrix (after Kannan, Ballard and Park, 2016).

A rank updates the rows of W that go with its own rows of X, and a piece of its grid column's band
of H. The matrix never moves during the iteration: factors are gathered along one grid axis, and
products are summed along the other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session.ml import _grid
from ccl_session.ml._local import LocalMatrix, MatrixSpec, checked_rows, errors_on_all_ranks
from ccl_session.ml._nmf import initialization, updates
from ccl_session.ml._rows import Rows

# The multiplicative solver measures its error this often, as scikit-learn's does.
ERROR_INTERVAL = 10


class NMFParams(NamedTuple):
    components: int
    init: str
    solver: str
    tol: float
    max_iter: int
    w_penalty: updates.Penalty
    h_penalty: updates.Penalty
    seed: int
    block_key: str | None
    """Where in ``handle.state`` the block is kept for later fits."""


class NMFResult(NamedTuple):
    components: Array
    error: float
    steps: int
    converged: bool


def _block(local: LocalMatrix, columns: list[slice], params: NMFParams) -> Rows:
    handle, rows, key = local.handle, local.rows, params.block_key
    if key is not None and handle.world.allreduce(int(key in handle.state), "min"):
        return Rows(handle.state[key], rows.xp, rows.dtype)
    if rows.is_sparse:
        data = _grid.sparse_block(handle, rows.data, columns)
    else:
        data = _grid.dense_block(handle, rows.data, columns, rows.dtype)
    return Rows(data, rows.xp, rows.dtype)


class _Factors:
    """A rank's 2D block of X, and the parts of W and ``H.T`` that it updates."""

    def __init__(self, local: LocalMatrix, w: Array, h: Array, params: NMFParams) -> None:
        self.handle, self.xp, self.params = local.handle, local.rows.xp, params
        columns = _grid.split_evenly(local.rows.width, self.handle.row.size)
        self.block = _block(local, columns, params)
        pieces = _grid.split_evenly(self.block.width, self.handle.col.size)
        self.w_counts, self.h_counts = (
            _grid.row_counts(self.handle.row, len(w)),
            _grid.lengths(pieces),
        )
        own = h.T[columns[self.handle.row.rank]][pieces[self.handle.col.rank]]
        self.w, self.h = (self.xp.array(each, local.rows.dtype, order="C") for each in (w, own))

    def _w_band(self) -> Array:
        return self.handle.row.allgatherv(self.w, self.w_counts)

    def _h_band(self) -> Array:
        return self.handle.col.allgatherv(self.h, self.h_counts)

    def step(self, update: Any) -> tuple[Any, Any]:
        """Update W and then H, and return the two results of ``update``."""
        handle, params = self.handle, self.params
        gram = handle.world.allreduce(self.h.T @ self.h)
        cross = handle.row.reduce_scatterv(self.block.matmul(self._h_band()), self.w_counts)
        of_w = update(self.xp, self.w, cross, gram, params.w_penalty)
        gram = handle.world.allreduce(self.w.T @ self.w)
        cross = handle.col.reduce_scatterv(
            self.block.transposed_matmul(self._w_band()), self.h_counts
        )
        return of_w, update(self.xp, self.h, cross, gram, params.h_penalty)

    def error(self) -> float:
        """Return the Frobenius norm of ``X - W H``."""
        block = self.block
        w, h = self._w_band().astype(np.float64), self._h_band().astype(np.float64)
        if block.is_sparse:
            total = np.square(block.data.data, dtype=np.float64).sum()
            total += float(((w.T @ w) * (h.T @ h)).sum() - 2 * (block.matmul(h) * w).sum())
        else:
            total = sum(self.xp.square(block.block(s) - w[s] @ h.T).sum() for s in block.batches())
        return float(np.sqrt(max(self.handle.world.allreduce(float(total)), 0)))

    def components(self) -> Array:
        return np.ascontiguousarray(to_host(self.handle.row.allgatherv(self._h_band())).T)


def _fit_coordinate_descent(factors: _Factors, params: NMFParams) -> tuple[int, bool]:
    first = None
    for step in range(1, params.max_iter + 1):
        of_w, of_h = factors.step(updates.coordinate_descent)
        violation = factors.handle.world.allreduce(float(of_w.sum() + of_h.sum()))
        first = violation if first is None else first
        progress(factors.handle, step, params.max_iter)
        if violation <= params.tol * first:
            return step, True
    return params.max_iter, False


def _fit_multiplicative(factors: _Factors, params: NMFParams) -> tuple[int, bool]:
    first = latest = factors.error()
    for step in range(1, params.max_iter + 1):
        factors.step(updates.multiplicative_update)
        progress(factors.handle, step, params.max_iter)
        if params.tol and step % ERROR_INTERVAL == 0:
            previous, latest = latest, factors.error()
            if previous - latest <= params.tol * first:
                return step, True
    return params.max_iter, False


def _given_w(local: LocalMatrix, part: Any, params: NMFParams) -> Array:
    spec = MatrixSpec(params.components, local.rows.dtype, "W", non_negative=True)
    with errors_on_all_ranks(local.handle):
        w = checked_rows(local.rows.xp, part, spec).data
    if not local.handle.world.allreduce(int(w.any()), "max"):
        raise ValueError("W is all zeros, which no update can leave")
    return w


def fit(local: LocalMatrix, w: Any, h: Array | None, params: NMFParams) -> tuple[NMFResult, Array]:
    if h is None:
        w, h = initialization.initialize(local, params.init, params.components, params.seed)
    else:
        w = _given_w(local, w, params)
    factors = _Factors(local, w, h, params)
    steps, converged = (_fit_coordinate_descent if params.solver == "cd" else _fit_multiplicative)(
        factors, params
    )
    result = NMFResult(factors.components(), factors.error(), steps, converged)
    # Cache the block only now. After an earlier abort, a GPU might have received only part of it.
    if params.block_key is not None and local.handle.row.size > 1:
        local.handle.state[params.block_key] = factors.block.data
    return result, factors.w


def fit_components(local: LocalMatrix, w: Any, h: Array | None, params: NMFParams) -> NMFResult:
    return fit(local, w, h, params)[0]
