"""Starting factors: this rank's rows of W, and all of H on the host."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, to_host
from ccl_session.ml._moments import moments
from ccl_session.ml._random import half_normal_rows
from ccl_session.ml._rows import squared_norms
from ccl_session.ml._share import Share
from ccl_session.ml._svd import SAMPLING_STEPS, choose_sampling, decompose

# NNDSVD takes smaller entries for zero, as scikit-learn's does.
NEGLIGIBLE = 1e-6


def start(share: Share, init: str, count: int, seed: int) -> tuple[Array, Array]:
    rng, mean = np.random.default_rng(seed), float(moments(share).mean.mean())
    xp = share.rows.xp

    def noise(scale: float) -> tuple[Array, Array]:
        h = np.abs(rng.standard_normal((count, share.rows.width)))
        return scale * half_normal_rows(xp, share.positions, count, rng), scale * h

    if init == "random":
        return noise(float(np.sqrt(mean / count)))
    w, h = _from_singular_vectors(share, count, seed)
    level = mean if init == "nndsvda" else 0.0
    w_fill, h_fill = noise(mean / 100) if init == "nndsvdar" else (level, level)
    return xp.where(w < NEGLIGIBLE, w_fill, w), np.where(h < NEGLIGIBLE, h_fill, h)


def _from_singular_vectors(share: Share, count: int, seed: int) -> tuple[Array, Array]:
    """NNDSVD (Boutsidis and Gallopoulos, 2008): the heavier sign of each pair of vectors."""
    rows, xp = share.rows, share.rows.xp
    sampling = choose_sampling("auto", (share.total, rows.width), count, SAMPLING_STEPS, seed)
    _, right = decompose(share.handle, rows, count, sampling)
    left = rows.times(xp.asarray(right.T))  # scaled by the singular values
    left[:, 0], right[0] = abs(left[:, 0]), abs(right[0])

    signs = (1, -1)
    squares = xp.stack([xp.square(xp.maximum(sign * left, 0)).sum(axis=0) for sign in signs])
    left_norms = np.sqrt(to_host(share.handle.world.allreduce(squares)))
    right_norms = np.sqrt([squared_norms(np, np.maximum(sign * right, 0)) for sign in signs])
    chosen = (left_norms * right_norms).argmax(axis=0), np.arange(count)
    sign, left_norm, right_norm = np.take(signs, chosen[0]), left_norms[chosen], right_norms[chosen]

    def balanced(own: Array, other: Array) -> Array:
        return sign * np.sqrt(np.divide(other, own, out=np.zeros(count), where=own > 0))

    w = xp.maximum(left * xp.asarray(balanced(left_norm, right_norm)), 0)
    return w, np.maximum(right * balanced(right_norm, left_norm)[:, None], 0)
