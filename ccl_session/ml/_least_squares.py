"""The job that fits linear regressions: one QR of ``[X, y]``, then a small problem on rank 0."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

from ccl_session._common.arrays import Array
from ccl_session.ml._moments import moments
from ccl_session.ml._rows import Rows
from ccl_session.ml._share import Expected, Share, agreed, checked_columns, with_weights
from ccl_session.ml._svd import QR_ASPECT, short_factor


class Solution(NamedTuple):
    coefficients: Array
    """One row for each target."""
    intercepts: Array
    rank: int
    singular_values: Array


def read_targets(share: Share, part: Any, count: int) -> Rows:
    with agreed(share.handle):
        targets = checked_columns(share.rows.xp, part, Expected(count, np.dtype(np.float64), "y"))
    return targets


def fit(
    share: Share, y: Any, weights: Any, penalties: Array, intercept: bool, positive: bool
) -> Solution | None:
    """Ridge regression with one penalty, which may be zero, for each target."""
    share, width = with_weights(share, weights), share.rows.width
    targets = read_targets(share, y, len(penalties))
    weight, x_mean, x_variance = moments(share)
    magnitudes = np.sqrt(weight) * np.hypot(x_mean, np.sqrt(x_variance))
    y_mean = moments(share, targets).mean
    if not intercept:
        x_mean, y_mean = np.zeros_like(x_mean), np.zeros_like(y_mean)

    blocks = _augmented_blocks(share, share.rows.about(x_mean), targets.about(y_mean))
    factor = short_factor(share.handle, blocks, width + targets.width)
    if share.handle.rank != 0:
        return None

    [factor] = scipy.linalg.qr(factor, mode="r")  # few rows come as they are, not as a triangle
    design, goals = factor[:width, :width], factor[:width, width:]
    # What rounding may have put into each column: when X was stored, and then in the QR.
    noise = np.finfo(share.rows.dtype).eps * magnitudes
    growth = 10 * np.sqrt(max(share.total, width))
    noise += np.finfo(np.float64).eps * growth * np.linalg.norm(design, axis=0)
    coefficients, rank = _shortest_solution(design, goals, noise)

    left, values, right = scipy.linalg.svd(design, full_matrices=False)
    for target, penalty in enumerate(penalties):
        goal = goals[:, target]
        if positive:
            stacked = np.concatenate([design, np.sqrt(penalty) * np.eye(width)])
            coefficients[target] = scipy.optimize.nnls(stacked, np.pad(goal, (0, width)))[0]
        elif penalty > 0:
            coefficients[target] = (values / (values**2 + penalty) * (goal @ left)) @ right
    return Solution(coefficients, y_mean - coefficients @ x_mean, rank, values)


def _augmented_blocks(share: Share, rows: Rows, targets: Rows) -> Iterator[Array]:
    xp, width = rows.xp, rows.width + targets.width
    for span in rows.spans(width, least=QR_ASPECT * width):
        block = xp.concatenate([rows.block(span), targets.block(span)], axis=1)
        if share.weights is not None:
            block *= xp.sqrt(share.weights[span])[:, None]
        yield block


def _shortest_solution(design: Array, goals: Array, noise: Array) -> tuple[Array, int]:
    """The least-squares solution of least norm, and the rank.

    A direction counts if it stands above the columns' noise. So the rank doesn't depend on the
    columns' units, and columns that are collinear but for rounding are seen to be so.
    """
    solution = np.zeros((goals.shape[1], design.shape[1]))
    # Large columns go first, which keeps the QR below accurate for the small ones.
    live = np.flatnonzero(np.linalg.norm(design, axis=0) > noise)
    live = live[np.argsort(-noise[live], kind="stable")]
    if not len(live):
        return solution, 0
    left, values, right = scipy.linalg.svd(design[:, live] / noise[live], full_matrices=False)
    rank = int((values > 1).sum())
    along = left[:, :rank].T @ goals / values[:rank, None]
    if rank == len(live):
        solution[:, live] = along.T @ right / noise[live]
    elif rank:
        spanning = (right[:rank] * noise[live]).T
        basis, triangle, order = scipy.linalg.qr(spanning, mode="economic", pivoting=True)
        solution[:, live] = (basis @ scipy.linalg.solve_triangular(triangle, along[order], "T")).T
    return solution, rank
