"""Updates of one factor F of ``X = F G.T``, from ``cross = X G`` and ``gram = G.T G``.

Each row of F is updated on its own, so these serve W and ``H.T`` alike, on any part of them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ccl_session._common.arrays import Array
from ccl_session.ml._rows import Rows, block_elements, spans


class Penalty(NamedTuple):
    l1: float
    l2: float


def descend(xp: Any, factor: Array, cross: Array, gram: Array, penalty: Penalty) -> Array:
    """One sweep of coordinate descent, in place. Gives each row's projected gradient, summed."""
    count = len(gram)
    gram = gram + penalty.l2 * xp.eye(count, dtype=gram.dtype)
    curvatures = xp.where(gram.diagonal() > 0, gram.diagonal(), np.inf).astype(gram.dtype)
    violations = xp.empty(len(factor))
    for span in spans(len(factor), max(block_elements(xp) // count, 1024)):
        values = factor[span].T.copy()
        gradients = xp.ascontiguousarray(penalty.l1 - cross[span].T)
        bound = values == 0
        for component in range(count):
            gradients[component] += gram[component] @ values
            moved = values[component] - gradients[component] / curvatures[component]
            values[component] = xp.maximum(moved, 0)
        factor[span] = values.T
        violations[span] = (abs(gradients) * ~(bound & (gradients > 0))).sum(axis=0)
    return violations


def multiply(xp: Any, factor: Array, cross: Array, gram: Array, penalty: Penalty) -> None:
    """One multiplicative update (Lee and Seung, 2001), in place."""
    if len(factor):
        denominators = factor @ gram + penalty.l1 + penalty.l2 * factor
        factor *= cross / xp.where(denominators == 0, np.finfo(np.float32).eps, denominators)


def encode(rows: Rows, components: Array, penalty: Penalty, tol: float, max_iter: int) -> Array:
    """W for fixed components. A row stops by its own gradient, whatever rows it comes with."""
    xp = rows.xp
    basis = xp.asarray(components.T, dtype=np.float64)
    gram, cross = basis.T @ basis, rows.times(basis)
    weights = xp.zeros(cross.shape, rows.dtype)
    for span in spans(len(rows), max(block_elements(xp) // len(gram), 1024)):
        active = xp.arange(span.start, span.stop)
        values, goals, limits = xp.zeros((len(active), len(gram))), cross[span], None
        for _ in range(max_iter):
            violations = descend(xp, values, goals, gram, penalty)
            limits = tol * violations if limits is None else limits
            going = violations > limits
            if not going.all():
                weights[active] = values
                active, values, goals, limits = (x[going] for x in (active, values, goals, limits))
            if not len(active):
                break
        weights[active] = values
    return weights
