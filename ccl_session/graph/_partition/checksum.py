"""A checksum of an edge list that depends neither on its row order nor on its partitioning."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ccl_session import Communicator
from ccl_session._common.arrays import Array, get_array_module, to_host
from ccl_session.graph._kernels import get_kernels
from ccl_session.graph._partition.ids import Ids, as_uint64
from ccl_session.graph._partition.renumber import Codes


def checksum(
    world: Communicator, columns: Sequence[Ids], codes: Codes, weights: Array | None
) -> int:
    """Sum a hash of every edge and listed vertex, modulo 2**64."""
    if isinstance(columns[0], pd.Series):
        hashes = as_uint64(codes.ids)
        sources, targets, vertices = (hashes[column] for column in codes[:3])
        weights = None if weights is None else to_host(weights)
    else:
        sources, targets, vertices = map(as_uint64, columns)
    hash_edges = get_kernels(get_array_module(sources)).hash_edges
    total = hash_edges(sources, targets, weights) + 3 * hash_edges(vertices, vertices, None)
    return int(world.allreduce(np.array([total % 2**64], "uint64"))[0])
