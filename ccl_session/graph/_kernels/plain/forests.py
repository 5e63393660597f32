"""Union-find over a block's edges."""

from __future__ import annotations

from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.arrays import (
    repeat,
)
from ccl_session.graph._kernels.block import CsrBlock


def find_roots(block: CsrBlock, row_nodes: Array, numbers: Array) -> Array:
    """Join the ends of all edges, and return for each node the least-numbered node of its set.

    A column's node is its index, and a row's is in ``row_nodes``. ``numbers`` are distinct.
    """
    xp = block.xp
    order = xp.argsort(numbers).astype("int32")
    place = xp.argsort(order).astype("int32")
    parent = xp.arange(len(numbers), dtype="int32")
    left, right = repeat(place[row_nodes], block.row_lengths()), place[block.indices]
    while len(left):
        xp.minimum.at(parent, xp.maximum(left, right), xp.minimum(left, right))
        while bool(((above := parent[parent]) != parent).any()):
            parent = above
        left, right = parent[left], parent[right]
        crossing = left != right
        left, right = left[crossing], right[crossing]
    return order[parent[place]]
