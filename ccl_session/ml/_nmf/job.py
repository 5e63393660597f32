"""The job that fits an NMF on a 2D-blocked matrix (after Kannan, Ballard and Park, 2016).

A rank updates a share of its grid row's band of W, and of its grid column's band of H. The matrix
never moves during the iteration: factors are gathered along one grid axis, and products are summed
along the other.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np

from ccl_session import progress
from ccl_session._common.arrays import Array, to_host
from ccl_session._common.checkpoints import CheckpointTimer
from ccl_session.ml._blocks import LocalBlock, Output, load_block
from ccl_session.ml._local import MatrixSpec
from ccl_session.ml._nmf import initialization, updates
from ccl_session.ml._nmf.shares import Share

# The multiplicative solver measures its error this often, as scikit-learn's does.
ERROR_INTERVAL = 10
COLUMN_PREFIX = "nmf"


class NMFParams(NamedTuple):
    components: int
    init: str
    solver: str
    tol: float
    max_iter: int
    w_penalty: updates.Penalty
    h_penalty: updates.Penalty
    seed: int


class NMFResult(NamedTuple):
    components: Array
    error: float
    steps: int
    converged: bool


class _SolverState(NamedTuple):
    """What a solver knows besides the factors: its first and its latest measure of the error."""

    step: int = 0
    first: Any = None
    latest: Any = None


class _Factors:
    """A rank's 2D block of X, and the parts of W and ``H.T`` that it updates."""

    def __init__(self, local: LocalBlock, w: Array, h: Array, params: NMFParams) -> None:
        self.handle, self.block, self.xp = local.handle, local.block, local.block.xp
        self.params = params
        self.w_share = Share(self.handle.row, local.rows)
        self.h_share = Share(self.handle.col, local.columns)
        own = h.T[self.h_share.in_whole]
        self._checkpoints = CheckpointTimer(self.handle)
        self.w, self.h = (self.xp.array(each, self.block.dtype, order="C") for each in (w, own))

    def _w_band(self) -> Array:
        return self.w_share.allgather(self.w)

    def _h_band(self) -> Array:
        return self.h_share.allgather(self.h)

    def step(self, update: Any) -> tuple[Any, Any]:
        """Update W and then H, and return the two results of ``update``."""
        handle, params = self.handle, self.params
        gram = handle.world.allreduce(self.h.T @ self.h)
        cross = self.w_share.reduce_scatter(self.block.matmul(self._h_band()))
        of_w = update(self.xp, self.w, cross, gram, params.w_penalty)
        gram = handle.world.allreduce(self.w.T @ self.w)
        cross = self.h_share.reduce_scatter(self.block.transposed_matmul(self._w_band()))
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

    def save_if_due(self, state: _SolverState) -> None:
        if self._checkpoints.is_due():
            part = self.w_share.in_whole.start, to_host(self.w)
            self._checkpoints.save((state, self.components()), part)

    def components(self) -> Array:
        return np.ascontiguousarray(to_host(self.handle.row.allgatherv(self._h_band())).T)


def _fit_coordinate_descent(
    factors: _Factors, params: NMFParams, start: _SolverState
) -> tuple[int, bool]:
    first = start.first
    for step in range(start.step + 1, params.max_iter + 1):
        of_w, of_h = factors.step(updates.coordinate_descent)
        violation = factors.handle.world.allreduce(float(of_w.sum() + of_h.sum()))
        first = violation if first is None else first
        progress(factors.handle, step, params.max_iter)
        if violation <= params.tol * first:
            return step, True
        factors.save_if_due(_SolverState(step, first))
    return params.max_iter, False


def _fit_multiplicative(
    factors: _Factors, params: NMFParams, start: _SolverState
) -> tuple[int, bool]:
    first = start.first if start.step else factors.error()
    latest = start.latest if start.step else first
    for step in range(start.step + 1, params.max_iter + 1):
        factors.step(updates.multiplicative_update)
        progress(factors.handle, step, params.max_iter)
        if params.tol and step % ERROR_INTERVAL == 0:
            previous, latest = latest, factors.error()
            if previous - latest <= params.tol * first:
                return step, True
        factors.save_if_due(_SolverState(step, first, latest))
    return params.max_iter, False


def _given_w(local: LocalBlock, part: Any, params: NMFParams) -> Array:
    """Return this rank's share of W, given its block."""
    handle, dtype = local.handle, local.block.dtype
    w = load_block(handle, part, MatrixSpec(params.components, dtype, "W", non_negative=True)).block
    if not handle.world.allreduce(int(w.data.any()), "max"):
        raise ValueError("W is all zeros, which no update can leave")
    band = handle.row.allgatherv(handle.xp.ascontiguousarray(w.data.T, dtype)).T
    return band[Share(handle.row, local.rows).in_band]


def _saved_w(local: LocalBlock) -> Array:
    """Return this rank's share of the checkpoint's W, which other ranks may have saved."""
    handle = local.handle
    parts = handle.checkpoint.load_parts().values()
    shares = handle.world.allgather_object(Share(handle.row, local.rows).in_whole)

    def pieces_for(share: slice) -> list[tuple[int, Array]]:
        return [(top, w[max(share.start - top, 0) : max(share.stop - top, 0)]) for top, w in parts]

    received = handle.world.alltoall_object(map(pieces_for, shares))
    pieces = sorted(itertools.chain.from_iterable(received), key=lambda piece: piece[0])
    return np.concatenate([rows for _, rows in pieces])


def fit(local: LocalBlock, w: Any, h: Array | None, params: NMFParams) -> tuple[NMFResult, Output]:
    start, saved_h = local.handle.checkpoint.load() or (_SolverState(), None)
    if saved_h is not None:
        w, h = _saved_w(local), saved_h
    elif h is None:
        w, h = initialization.initialize(local, params.init, params.components, params.seed)
    else:
        w = _given_w(local, w, params)
    factors = _Factors(local, w, h, params)
    steps, converged = (_fit_coordinate_descent if params.solver == "cd" else _fit_multiplicative)(
        factors, params, start
    )
    result = NMFResult(factors.components(), factors.error(), steps, converged)
    return result, Output(factors.w, factors.w_share.in_band.start, COLUMN_PREFIX)
