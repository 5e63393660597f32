"""Initial factors: this rank's rows of W, and all of H on the host."""

from __future__ import annotations

import math

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._blocks import LocalBlock
from ccl_session.ml._nmf.shares import SharedRows
from ccl_session.ml._random import half_normal_rows
from ccl_session.ml._rows import squared_norms
from ccl_session.ml._svd import POWER_ITERATIONS, choose_solver, decompose

# NNDSVD treats smaller entries as zero, as scikit-learn's does.
NEGLIGIBLE = 1e-6


def initialize(local: LocalBlock, init: str, count: int, seed: int) -> tuple[Array, Array]:
    rng, mean, rows = np.random.default_rng(seed), _mean(local), SharedRows(local)
    xp, own = rows.xp, rows.share.in_whole

    def noise(scale: float) -> tuple[Array, Array]:
        h = np.abs(rng.standard_normal((count, rows.width)))
        return scale * half_normal_rows(xp, np.arange(own.start, own.stop), count, rng), scale * h

    if init == "random":
        return noise(float(np.sqrt(mean / count)))
    w, h = _nndsvd(local, rows, count, seed)
    level = mean if init == "nndsvda" else 0.0
    w_fill, h_fill = noise(mean / 100) if init == "nndsvdar" else (level, level)
    return xp.where(w < NEGLIGIBLE, w_fill, w), np.where(h < NEGLIGIBLE, h_fill, h)


def _mean(local: LocalBlock) -> float:
    block = local.block
    values = [block.data.data] if block.is_sparse else block.dense_blocks(1)
    sums = np.zeros(2)
    for each in values:
        each = each.astype(np.float64, copy=False)
        with np.errstate(over="ignore"):
            sums += float(each.sum()), float((each * each).sum())
    total, squares = local.handle.world.allreduce(sums)
    if not np.isfinite(squares):
        raise ValueError("the data's values are too large: their squares overflow float64")
    return float(total / math.prod(local.shape))


def _nndsvd(local: LocalBlock, rows: SharedRows, count: int, seed: int) -> tuple[Array, Array]:
    """Run NNDSVD (Boutsidis and Gallopoulos, 2008).

    Of each pair of singular vectors it keeps the positive or the negative part, whichever is
    larger.
    """
    xp = rows.xp
    randomized = choose_solver("auto", local.shape, count, POWER_ITERATIONS, seed)
    _, right = decompose(local.handle, rows, local.shape[0], count, randomized)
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
