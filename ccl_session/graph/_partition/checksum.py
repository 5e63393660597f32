"""A checksum of an edge list that depends neither on its row order nor on its partitioning."""

from __future__ import annotations

import numpy as np
from pandas.util import hash_array

from ccl_session import Communicator
from ccl_session._common.arrays import Array
from ccl_session.graph._partition.renumber import RenumberMap

_BATCH = 2**15  # Small enough for the cache.
_ODD = np.uint64(0x9E3779B97F4A7C15)


def checksum(world: Communicator, renumber_map: RenumberMap, weights: Array | None) -> int:
    """Sum a hash of every edge and listed vertex, modulo 2**64. ``weights`` is a host array."""
    hashes = renumber_map.hashes
    sums = [hashes[renumber_map.vertices].sum()]
    for start in range(0, len(renumber_map.sources), _BATCH):
        batch = slice(start, start + _BATCH)
        sources, targets = hashes[renumber_map.sources[batch]], hashes[renumber_map.targets[batch]]
        edges = hash_array((sources + _ODD) * _ODD + targets)
        if weights is not None:
            edges = hash_array(edges + weights[batch].view("uint64"))
        sums.append(edges.sum())
    return int(world.allreduce(np.sum(sums, keepdims=True))[0])
