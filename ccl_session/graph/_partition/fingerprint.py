"""A checksum of an edge list, whatever the order of its rows and the ranks that hold them."""

from __future__ import annotations

import numpy as np
from pandas.util import hash_array

from ccl_session import Communicator
from ccl_session._common.arrays import Array
from ccl_session.graph._partition.renumber import Numbering

_BATCH = 2**15  # Small enough for the cache.
_ODD = np.uint64(0x9E3779B97F4A7C15)


def fingerprint(world: Communicator, numbering: Numbering, weights: Array | None) -> int:
    """The wrapping sum of a hash of every edge and listed vertex. ``weights`` is on the host."""
    hashes = numbering.hashes
    sums = [hashes[numbering.vertices].sum()]
    for start in range(0, len(numbering.sources), _BATCH):
        batch = slice(start, start + _BATCH)
        sources, targets = hashes[numbering.sources[batch]], hashes[numbering.targets[batch]]
        edges = hash_array((sources + _ODD) * _ODD + targets)
        if weights is not None:
            edges = hash_array(edges + weights[batch].view("uint64"))
        sums.append(edges.sum())
    return int(world.allreduce(np.sum(sums, keepdims=True))[0])
