"""Initial factors: this rank's rows of W, and all of H on the host."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._local import LocalMatrix
from ccl_session.ml._moments import moments
from ccl_session.ml._random import half_normal_rows
from ccl_session.ml._rows import squared_norms
from ccl_session.ml._svd import POWER_ITERATIONS, choose_solver, decompose

# NNDSVD treats smaller entries as zero, as scikit-learn's does.
NEGLIGIBLE = 1e-6


def initialize(local: LocalMatrix, init: str, count: int, seed: int) -> tuple[Array, Array]:
    rng, mean = np.random.default_rng(seed), float(moments(local).mean.mean())
    xp = local.rows.xp

    def noise(scale: float) -> tuple[Array, Array]:
        h = np.abs(rng.standard_normal((count, local.rows.width)))
        return scale * half_normal_rows(xp, local.positions, count, rng), scale * h

    if init == "random":
        return noise(float(np.sqrt(mean / count)))
    w, h = _nndsvd(local, count, seed)
    level = mean if init == "nndsvda" else 0.0
    w_fill, h_fill = noise(mean / 100) if init == "nndsvdar" else (level, level)
    return xp.where(w < NEGLIGIBLE, w_fill, w), np.where(h < NEGLIGIBLE, h_fill, h)


def _nndsvd(local: LocalMatrix, count: int, seed: int) -> tuple[Array, Array]:
    """Run NNDSVD (Boutsidis and Gallopoulos, 2008).

    Of each pair of singular vectors it keeps the positive or the negative part, whichever is
    larger.
    """
    rows, xp = local.rows, local.rows.xp
    randomized = choose_solver("auto", (local.total, rows.width), count, POWER_ITERATIONS, seed)
    _, right = decompose(local.handle, rows, count, randomized)
    left = rows.matmul(xp.asarray(right.T))  # scaled by the singular values
    left[:, 0], right[0] = abs(left[:, 0]), abs(right[0])

    signs = (1, -1)
    squares = xp.stack([xp.square(xp.maximum(sign * left, 0)).sum(axis=0) for sign in signs])
    left_norms = np.sqrt(to_host(local.handle.world.allreduce(squares)))
    right_norms = np.sqrt([squared_norms(np, np.maximum(sign * right, 0)) for sign in signs])
    chosen = (left_norms * right_norms).argmax(axis=0), np.arange(count)
    sign, left_norm, right_norm = np.take(signs, chosen[0]), left_norms[chosen], right_norms[chosen]

    def balanced(own: Array, other: Array) -> Array:
        return sign * np.sqrt(np.divide(other, own, out=np.zeros(count), where=own > 0))

    w = xp.maximum(left * xp.asarray(balanced(left_norm, right_norm)), 0)
    return w, np.maximum(right * balanced(right_norm, left_norm)[:, None], 0)
