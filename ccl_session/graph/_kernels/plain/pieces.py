"""Bounds the memory of work that needs several temporaries for each edge or wedge."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from ccl_session._common.arrays import Array, get_array_module

PIECE = 2**24


def pieces(lengths: Array) -> Iterator[slice]:
    """Split ``lengths`` into consecutive parts whose sums are near ``PIECE``."""
    xp = get_array_module(lengths)
    cuts = xp.searchsorted(xp.cumsum(lengths), xp.arange(0, int(lengths.sum()), PIECE))
    return (slice(*ends) for ends in pairwise([*cuts.tolist(), len(lengths)]))
