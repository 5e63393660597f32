"""Random numbers that belong to a row, whichever rank holds it."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtri

from ccl_session._common.arrays import Array
from ccl_session.ml._rows import block_elements, spans


def uniform_at(xp: Any, counters: Array, rng: np.random.Generator) -> Array:
    """Numbers in (0, 1): the entries at ``counters`` of a new SplitMix64 stream.

    Every rank draws the stream's key from its own copy of one generator.
    """
    key = rng.integers(2**64, dtype=np.uint64)
    out = xp.empty(len(counters))
    for span in spans(len(counters), block_elements(xp)):
        bits = xp.asarray(counters[span]).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        bits ^= bits >> np.uint64(31)
        out[span] = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return out


def half_normal_rows(xp: Any, positions: Array, width: int, rng: np.random.Generator) -> Array:
    """The absolute values of standard normal numbers, ``width`` for each position."""
    out = np.empty((len(positions), width))
    for column in range(width):
        out[:, column] = np.abs(ndtri(uniform_at(np, positions, rng)))
    return xp.asarray(out)
