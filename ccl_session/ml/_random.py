"""Random numbers that depend on a row's global position, not on the rank that holds it."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

from ccl_session._common.arrays import Array
from ccl_session._common.splitmix import STEP, mix
from ccl_session.ml._rows import batches, block_elements


def stream_key(rng: np.random.Generator) -> np.uint64:
    """Start a SplitMix64 stream. All ranks have equal copies of ``rng``, so they get one key."""
    return rng.integers(2**64, dtype=np.uint64)


def uniform_at(xp: Any, counters: Array, key: np.uint64) -> Array:
    """Return the numbers at ``counters`` of a stream, scaled to (0, 1)."""
    out = xp.empty(len(counters))
    for batch in batches(len(counters), block_elements(xp)):
        bits = mix(counters[batch].astype(np.uint64) * np.uint64(STEP) + key)
        out[batch] = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return out


def half_normal_rows(xp: Any, positions: Array, width: int, rng: np.random.Generator) -> Array:
    """Return ``width`` absolute values of standard normal numbers for each position."""
    out = np.empty((len(positions), width))
    for column in range(width):
        out[:, column] = np.abs(ndtri(uniform_at(np, positions, stream_key(rng))))
    return xp.asarray(out)
