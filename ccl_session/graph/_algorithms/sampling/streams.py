"""Counter-based random numbers, which don't depend on the rank that draws them.

A *stream* is 64 random bits, as uint64. It gives one number, or splits into further streams.
"""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array, get_array_module
from ccl_session._common.splitmix import STEP, mix
from ccl_session.graph._kernels.arrays import concatenate_ranges, repeat


def from_seed(seed: int, counters: Array) -> Array:
    """Return a stream for each of the int64 ``counters``."""
    root = np.random.SeedSequence(seed).generate_state(1, "uint64")
    return split(get_array_module(counters).asarray(root), counters)


def split(streams: Array, counters: Array | int) -> Array:
    """Return each stream's child of the given number. The arguments are broadcast."""
    if isinstance(counters, int):
        return mix(streams + np.uint64((counters + 1) * STEP % 2**64))
    return mix(streams + (counters + 1).astype("uint64") * np.uint64(STEP))


def fractions(streams: Array) -> Array:
    """Return numbers that are uniform in [0, 1)."""
    return (streams >> np.uint64(11)).astype("float64") * 2.0**-53


def integers(streams: Array, bounds: Array) -> Array:
    """Return int64 numbers that are uniform in [0, bound), for bounds up to 2**53."""
    return (fractions(streams) * bounds).astype("int64")


def expand(streams: Array, counts: Array) -> tuple[Array, Array]:
    """Split each stream into ``counts`` children. Return their parents' positions, and them."""
    xp = get_array_module(streams)
    parents = repeat(xp.arange(len(counts)), counts)
    return parents, split(streams[parents], concatenate_ranges(xp.zeros_like(counts), counts))
