"""Updates of one factor F of ``X = F G.T``, from ``cross = X G`` and ``gram = G.T G``.

Each row of F is updated on its own, so these serve W and ``H.T`` alike, on any part of them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.ml._rows import Rows, batches, block_elements


class Penalty(NamedTuple):
    l1: float
    l2: float


def coordinate_descent(
    xp: Any, factor: Array, cross: Array, gram: Array, penalty: Penalty
) -> Array:
    """Run one sweep in place. Return the L1 norm of each row's projected gradient."""
    count = len(gram)
    gram = gram + penalty.l2 * xp.eye(count, dtype=gram.dtype)
    curvatures = xp.where(gram.diagonal() > 0, gram.diagonal(), np.inf).astype(gram.dtype)
    violations = xp.empty(len(factor))
    for batch in batches(len(factor), max(block_elements(xp) // count, 1024)):
        values = factor[batch].T.copy()
        gradients = xp.ascontiguousarray(penalty.l1 - cross[batch].T)
        bound = values == 0
        for component in range(count):
            gradients[component] += gram[component] @ values
            moved = values[component] - gradients[component] / curvatures[component]
            values[component] = xp.maximum(moved, 0)
        factor[batch] = values.T
        violations[batch] = (abs(gradients) * ~(bound & (gradients > 0))).sum(axis=0)
    return violations


def multiplicative_update(
    xp: Any, factor: Array, cross: Array, gram: Array, penalty: Penalty
) -> None:
    """Apply one multiplicative update (Lee and Seung, 2001) in place."""
    if len(factor):
        denominators = factor @ gram + penalty.l1 + penalty.l2 * factor
        factor *= cross / xp.where(denominators == 0, np.finfo(np.float32).eps, denominators)


def solve_w(rows: Rows, components: Array, penalty: Penalty, tol: float, max_iter: int) -> Array:
    """Return W for fixed components. Each row converges by itself, so batching has no effect."""
    xp = rows.xp
    basis = xp.asarray(components.T, dtype=np.float64)
    gram, cross = basis.T @ basis, rows.matmul(basis)
    weights = xp.zeros(cross.shape, rows.dtype)
    for batch in batches(len(rows), max(block_elements(xp) // len(gram), 1024)):
        active = xp.arange(batch.start, batch.stop)
        values, rhs, limits = xp.zeros((len(active), len(gram))), cross[batch], None
        for _ in range(max_iter):
            violations = coordinate_descent(xp, values, rhs, gram, penalty)
            limits = tol * violations if limits is None else limits
            unconverged = violations > limits
            if not unconverged.all():
                weights[active] = values
                active, values, rhs, limits = (
                    x[unconverged] for x in (active, values, rhs, limits)
                )
            if not len(active):
                break
        weights[active] = values
    return weights
