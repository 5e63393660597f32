"""The job that fits linear regressions: one QR of ``[X, y]``, then a small problem on rank 0."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

from ccl_session._common.arrays import Array
from ccl_session.ml._local import (
    LocalMatrix,
    MatrixSpec,
    checked_columns,
    errors_on_all_ranks,
    with_weights,
)
from ccl_session.ml._moments import moments
from ccl_session.ml._rows import Rows
from ccl_session.ml._svd import QR_ASPECT, tsqr


class LeastSquaresResult(NamedTuple):
    coefficients: Array
    """One row for each target."""
    intercepts: Array
    rank: int
    singular_values: Array


def read_targets(local: LocalMatrix, part: Any, count: int) -> Rows:
    with errors_on_all_ranks(local.handle):
        targets = checked_columns(local.rows.xp, part, MatrixSpec(count, np.dtype(np.float64), "y"))
    return targets


def fit(
    local: LocalMatrix, y: Any, weights: Any, penalties: Array, intercept: bool, positive: bool
) -> LeastSquaresResult | None:
    """Fit a ridge regression with a penalty, possibly zero, for each target. Rank 0 returns it."""
    local, width = with_weights(local, weights), local.rows.width
    targets = read_targets(local, y, len(penalties))
    weight, x_mean, x_variance = moments(local)
    magnitudes = np.sqrt(weight) * np.hypot(x_mean, np.sqrt(x_variance))
    y_mean = moments(local, targets).mean
    if not intercept:
        x_mean, y_mean = np.zeros_like(x_mean), np.zeros_like(y_mean)

    blocks = _augmented_blocks(local, local.rows.centred_at(x_mean), targets.centred_at(y_mean))
    factor = tsqr(local.handle, blocks, width + targets.width)
    if local.handle.rank != 0:
        return None

    # With few rows, tsqr returns them unreduced, so the factor may not be triangular yet.
    [factor] = scipy.linalg.qr(factor, mode="r")
    design, rhs = factor[:width, :width], factor[:width, width:]
    # Bound each column's rounding error, from storing X and from the QR.
    noise = np.finfo(local.rows.dtype).eps * magnitudes
    growth = 10 * np.sqrt(max(local.total, width))
    noise += np.finfo(np.float64).eps * growth * np.linalg.norm(design, axis=0)
    coefficients, rank = _min_norm_solution(design, rhs, noise)

    left, values, right = scipy.linalg.svd(design, full_matrices=False)
    for target, penalty in enumerate(penalties):
        target_rhs = rhs[:, target]
        if positive:
            stacked = np.concatenate([design, np.sqrt(penalty) * np.eye(width)])
            coefficients[target] = scipy.optimize.nnls(stacked, np.pad(target_rhs, (0, width)))[0]
        elif penalty > 0:
            coefficients[target] = (values / (values**2 + penalty) * (target_rhs @ left)) @ right
    return LeastSquaresResult(coefficients, y_mean - coefficients @ x_mean, rank, values)


def _augmented_blocks(local: LocalMatrix, rows: Rows, targets: Rows) -> Iterator[Array]:
    xp, width = rows.xp, rows.width + targets.width
    for batch in rows.batches(width, min_rows=QR_ASPECT * width):
        block = xp.concatenate([rows.block(batch), targets.block(batch)], axis=1)
        if local.weights is not None:
            block *= xp.sqrt(local.weights[batch])[:, None]
        yield block


def _min_norm_solution(design: Array, rhs: Array, noise: Array) -> tuple[Array, int]:
    """Return the least-squares solution of minimum norm, and the rank of ``design``.

    A singular direction counts only if it exceeds the columns' rounding error, ``noise``. So the
    rank doesn't depend on the columns' units, and columns that are collinear up to rounding count
    as collinear.
    """
    solution = np.zeros((rhs.shape[1], design.shape[1]))
    # Large columns go first, which keeps the QR below accurate for the small ones.
    significant = np.flatnonzero(np.linalg.norm(design, axis=0) > noise)
    significant = significant[np.argsort(-noise[significant], kind="stable")]
    if not len(significant):
        return solution, 0
    left, values, right = scipy.linalg.svd(
        design[:, significant] / noise[significant], full_matrices=False
    )
    rank = int((values > 1).sum())
    along = left[:, :rank].T @ rhs / values[:rank, None]
    if rank == len(significant):
        solution[:, significant] = along.T @ right / noise[significant]
    elif rank:
        spanning = (right[:rank] * noise[significant]).T
        basis, triangle, order = scipy.linalg.qr(spanning, mode="economic", pivoting=True)
        solution[:, significant] = (
            basis @ scipy.linalg.solve_triangular(triangle, along[order], "T")
        ).T
    return solution, rank
