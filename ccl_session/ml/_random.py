"""Random numbers that depend on a row's global position, not on the rank that holds it."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

from ccl_session._common.arrays import Array
from ccl_session._common.splitmix import STEP, mix
from ccl_session.ml._rows import batches, block_elements


def uniform_at(xp: Any, counters: Array, rng: np.random.Generator) -> Array:
    """Return the numbers at ``counters`` of a new SplitMix64 stream, scaled to (0, 1).

    All ranks have equal copies of ``rng``, so they draw the same key for the stream.
    """
    key = rng.integers(2**64, dtype=np.uint64)
    out = xp.empty(len(counters))
    for batch in batches(len(counters), block_elements(xp)):
        bits = mix(xp.asarray(counters[batch]).astype(np.uint64) * np.uint64(STEP) + key)
        out[batch] = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return out


def half_normal_rows(xp: Any, positions: Array, width: int, rng: np.random.Generator) -> Array:
    """Return ``width`` absolute values of standard normal numbers for each position."""
    out = np.empty((len(positions), width))
    for column in range(width):
        out[:, column] = np.abs(ndtri(uniform_at(np, positions, rng)))
    return xp.asarray(out)
