"""Least-squares problems that fit in one process's memory.

SciPy's ``svd``, ``cholesky`` and ``nnls`` hold the GIL while they run, so that the worker would
seem dead. All work of cubic cost is therefore NumPy's, or is done in steps of quadratic cost.
"""

from __future__ import annotations

import numpy as np
import scipy.linalg

from ccl_session._common.arrays import Array
from ccl_session.ml._cholesky import scaled_cholesky

EPSILON = float(np.finfo(np.float64).eps)
# Exchanges of whole sets of columns usually end within ten rounds, but they can cycle.
EXCHANGE_ROUNDS = 40


def solve_by_cholesky(gram: Array, rhs: Array, penalties: Array) -> Array | None:
    """Solve ``(gram + penalty * I) x = rhs`` for each target, or return None if that is inexact.

    ``rhs`` has a column for each target, and the result has a row.
    """
    solution = np.empty(rhs.shape[::-1])
    for penalty in np.unique(penalties):
        if (factors := scaled_cholesky(gram, penalty)) is None:
            return None
        upper, scales = factors
        for target in np.flatnonzero(penalties == penalty):
            scaled_rhs = scales * rhs[:, target]
            found = scipy.linalg.cho_solve((upper, False), scaled_rhs, check_finite=False)
            solution[target] = scales * found
    return solution


def solve_ridge(design: Array, rhs: Array, penalties: Array) -> Array:
    """Return a row of coefficients for each column of ``rhs``, whose penalty is above zero."""
    if len(design) >= design.shape[1]:
        if (found := solve_by_cholesky(design.T @ design, design.T @ rhs, penalties)) is not None:
            return found
    elif (found := solve_by_cholesky(design @ design.T, rhs, penalties)) is not None:
        return found @ design
    left, values, right = np.linalg.svd(design, full_matrices=False)
    return (values / (values**2 + penalties[:, None]) * (rhs.T @ left)) @ right


def solve_min_norm(design: Array, rhs: Array, noise: Array) -> tuple[Array, int]:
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
    left, values, right = np.linalg.svd(
        design[:, significant] / noise[significant], full_matrices=False
    )
    rank = int((values > 1).sum())
    along = left[:, :rank].T @ rhs / values[:rank, None]
    if rank == len(significant):
        solution[:, significant] = along.T @ right / noise[significant]
    elif rank:
        spanning = (right[:rank] * noise[significant]).T
        basis, triangle, order = scipy.linalg.qr(spanning, mode="economic", pivoting=True)
        for row, target in zip(solution, along[order].T, strict=True):
            row[significant] = basis @ scipy.linalg.solve_triangular(triangle, target, "T")
    return solution, rank


def solve_non_negative(design: Array, rhs: Array, penalty: float) -> Array:
    """Minimise ``|design @ x - rhs|^2 + penalty * |x|^2`` over ``x >= 0``."""
    width = design.shape[1]
    if penalty > 0:
        if (found := _exchange_sets(design, rhs, penalty)) is not None:
            return found
        design = np.concatenate([design, np.sqrt(penalty) * np.eye(width)])
        rhs = np.pad(rhs, (0, width))
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1
    return _lawson_hanson(design / norms, rhs) / norms


def _exchange_sets(design: Array, rhs: Array, penalty: float) -> Array | None:
    """Run the primal-dual active set method. Return None if it doesn't reach the optimum."""
    free = rhs @ design > 0
    for _ in range(EXCHANGE_ROUNDS):
        x = np.zeros(len(free))
        if free.any():
            x[free] = solve_ridge(design[:, free], rhs[:, None], np.array([penalty]))[0]
        wanted = np.where(free, x >= 0, (rhs - design @ x) @ design > 0)
        if (wanted == free).all():
            return x
        free = wanted
    return None


def _lawson_hanson(design: Array, rhs: Array) -> Array:
    """Run Lawson and Hanson's active set method on unit columns, updating a QR of the free ones."""
    height, width = design.shape
    x, free = np.zeros(width), np.empty(0, np.intp)
    q, r = np.eye(height, order="F"), np.empty((height, 0), order="F")
    least = 10 * EPSILON * np.linalg.norm(rhs)

    def solve() -> Array:
        count = len(free)
        return scipy.linalg.solve_triangular(r[:count], rhs @ q[:, :count], check_finite=False)

    def entering_column() -> int | None:
        rest = q[:, len(free) :]
        residual = rhs @ rest
        slopes = (rest @ residual) @ design
        slopes[free] = 0
        for column in np.argsort(-slopes)[: (slopes > 0).sum()]:
            new_part = design[:, column] @ rest
            length = np.linalg.norm(new_part)
            if length > 100 * EPSILON and new_part @ residual > least * length:
                return int(column)
        return None

    for _ in range(30 * width):
        if (column := entering_column()) is None:
            return x
        q, r = scipy.linalg.qr_insert(
            q, r, design[:, column].copy(), len(free), "col", overwrite_qru=True, check_finite=False
        )
        free = np.append(free, column)
        while ((trial := solve()) < 0).any():
            # Move towards the trial until a coefficient reaches zero, and fix that one there.
            old, negative = x[free], np.flatnonzero(trial < 0)
            fractions = old[negative] / (old[negative] - trial[negative])
            leaving = negative[fractions.argmin()]
            x[free] = np.maximum(old + fractions.min() * (trial - old), 0)
            x[free[leaving]] = 0
            q, r = scipy.linalg.qr_delete(
                q, r, leaving, which="col", overwrite_qr=True, check_finite=False
            )
            free = np.delete(free, leaving)
        x[free] = trial
    raise ValueError("positive=True found no solution: the columns are too nearly collinear")
