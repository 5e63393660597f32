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
from ccl_session.ml._nmf import starts, updates
from ccl_session.ml._rows import Rows
from ccl_session.ml._share import Expected, Share, agreed, checked_rows

# The multiplicative solver measures its error this often, as scikit-learn's does.
ERROR_INTERVAL = 10


class Settings(NamedTuple):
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


class Factorisation(NamedTuple):
    components: Array
    error: float
    steps: int
    converged: bool


def _block(share: Share, columns: list[slice], settings: Settings) -> Rows:
    handle, rows, key = share.handle, share.rows, settings.block_key
    if key is not None and handle.world.allreduce(int(key in handle.state), "min"):
        return Rows(handle.state[key], rows.xp, rows.dtype)
    if rows.is_sparse:
        data = _grid.sparse_block(handle, rows.data, columns)
    else:
        data = _grid.dense_block(handle, rows.data, columns, rows.dtype)
    return Rows(data, rows.xp, rows.dtype)


class _Factors:
    def __init__(self, share: Share, w: Array, h: Array, settings: Settings) -> None:
        self.handle, self.xp, self.settings = share.handle, share.rows.xp, settings
        columns = _grid.bands(share.rows.width, self.handle.row.size)
        self.block = _block(share, columns, settings)
        pieces = _grid.bands(self.block.width, self.handle.col.size)
        self.w_counts, self.h_counts = _grid.heights(self.handle.row, len(w)), _grid.lengths(pieces)
        own = h.T[columns[self.handle.row.rank]][pieces[self.handle.col.rank]]
        self.w, self.h = (self.xp.array(each, share.rows.dtype, order="C") for each in (w, own))

    def _w_band(self) -> Array:
        return self.handle.row.allgatherv(self.w, self.w_counts)

    def _h_band(self) -> Array:
        return self.handle.col.allgatherv(self.h, self.h_counts)

    def step(self, update: Any) -> tuple[Any, Any]:
        """Updates W and then H, and gives the two results of ``update``."""
        handle, settings = self.handle, self.settings
        gram = handle.world.allreduce(self.h.T @ self.h)
        cross = handle.row.reduce_scatterv(self.block.times(self._h_band()), self.w_counts)
        of_w = update(self.xp, self.w, cross, gram, settings.w_penalty)
        gram = handle.world.allreduce(self.w.T @ self.w)
        cross = handle.col.reduce_scatterv(
            self.block.transposed_times(self._w_band()), self.h_counts
        )
        return of_w, update(self.xp, self.h, cross, gram, settings.h_penalty)

    def error(self) -> float:
        """The Frobenius norm of ``X - W H``."""
        block = self.block
        w, h = self._w_band().astype(np.float64), self._h_band().astype(np.float64)
        if block.is_sparse:
            total = np.square(block.data.data, dtype=np.float64).sum()
            total += float(((w.T @ w) * (h.T @ h)).sum() - 2 * (block.times(h) * w).sum())
        else:
            total = sum(self.xp.square(block.block(s) - w[s] @ h.T).sum() for s in block.spans())
        return float(np.sqrt(max(self.handle.world.allreduce(float(total)), 0)))

    def components(self) -> Array:
        return np.ascontiguousarray(to_host(self.handle.row.allgatherv(self._h_band())).T)


def _descend(factors: _Factors, settings: Settings) -> tuple[int, bool]:
    first = None
    for step in range(1, settings.max_iter + 1):
        of_w, of_h = factors.step(updates.descend)
        violation = factors.handle.world.allreduce(float(of_w.sum() + of_h.sum()))
        first = violation if first is None else first
        progress(factors.handle, step, settings.max_iter)
        if violation <= settings.tol * first:
            return step, True
    return settings.max_iter, False


def _multiply(factors: _Factors, settings: Settings) -> tuple[int, bool]:
    first = latest = factors.error()
    for step in range(1, settings.max_iter + 1):
        factors.step(updates.multiply)
        progress(factors.handle, step, settings.max_iter)
        if settings.tol and step % ERROR_INTERVAL == 0:
            previous, latest = latest, factors.error()
            if previous - latest <= settings.tol * first:
                return step, True
    return settings.max_iter, False


def _given_w(share: Share, part: Any, settings: Settings) -> Array:
    expected = Expected(settings.components, share.rows.dtype, "W", non_negative=True)
    with agreed(share.handle):
        w = checked_rows(share.rows.xp, part, expected).data
    if not share.handle.world.allreduce(int(w.any()), "max"):
        raise ValueError("W is all zeros, which no update can leave")
    return w


def fit(share: Share, w: Any, h: Array | None, settings: Settings) -> tuple[Factorisation, Array]:
    if h is None:
        w, h = starts.start(share, settings.init, settings.components, settings.seed)
    else:
        w = _given_w(share, w, settings)
    factors = _Factors(share, w, h, settings)
    steps, converged = (_descend if settings.solver == "cd" else _multiply)(factors, settings)
    result = Factorisation(factors.components(), factors.error(), steps, converged)
    # Only now is the block known to be whole: a GPU may still have been receiving it at an abort.
    if settings.block_key is not None and share.handle.row.size > 1:
        share.handle.state[settings.block_key] = factors.block.data
    return result, factors.w


def fit_components(share: Share, w: Any, h: Array | None, settings: Settings) -> Factorisation:
    return fit(share, w, h, settings)[0]
