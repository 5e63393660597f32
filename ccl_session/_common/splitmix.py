"""SplitMix64, whose n-th number is ``mix(key + n * STEP)``, so any rank can draw any of them."""

from __future__ import annotations

import numpy as np

from ccl_session._common.arrays import Array

STEP = 0x9E3779B97F4A7C15


def mix(values: Array) -> Array:
    """Hash uint64 values with SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
