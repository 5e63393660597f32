"""Common neighbours: of the ends of every edge, of given pairs, and of all pairs that have any.

The ranks take turns to broadcast their edges, so none holds more than two ranks' edges at a time.
All ranks must call these functions together.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ccl_session import Communicator
from ccl_session._common.arrays import Array
from ccl_session.graph._kernels.arrays import repeat
from ccl_session.graph._kernels.block import CsrBlock
from ccl_session.graph._partition.adjacency import Adjacency
from ccl_session.graph._partition.grid import Axis
from ccl_session.graph._partition.shuffle import shuffle_keys


def blocks_in_turn(comm: Communicator, own: CsrBlock) -> Iterator[tuple[int, CsrBlock]]:
    """Yield each member's rank and block. The blocks have one shape, and all or none weights."""
    if comm.size == 1:
        yield 0, own
        return

    def broadcast(array: Array, rank: int, length: int) -> Array:
        out = array if rank == comm.rank else own.xp.empty(length, array.dtype)
        return comm.broadcast(out, rank, out=out)

    for rank, edges in enumerate(comm.allgather(np.array([len(own.indices)])).tolist()):
        indptr, indices = comm.broadcast(own.indptr, rank), broadcast(own.indices, rank, edges)
        weights = None if own.weights is None else broadcast(own.weights, rank, edges)
        yield rank, CsrBlock(indptr, indices, weights, own.width)


def edge_support(lists: Adjacency, gains: list[list[int]]) -> Array:
    """Count the triangles of each edge of acyclic ``NeighbourLists``.

    ``gains`` is as for the kernel.
    """
    xp, comm, own = lists.xp, lists.minor.comm, lists.block
    table, support = xp.asarray(gains, "uint32"), xp.zeros(len(own.indices), "uint32")
    for rank, others in blocks_in_turn(comm, own):
        ours, theirs = lists.kernels.edge_support(own, others, rank * own.height, table)
        support += ours
        theirs = theirs if comm.size == 1 else comm.reduce(theirs, root=rank)
        if rank == comm.rank:
            support += theirs
    return support


def sum_common(edges: Adjacency, slots: Array, numbers: Array, values: Array | None) -> Array:
    """Intersect the list of each of this rank's ``slots`` with that of the matching vertex number.

    Return the sum of ``values``, which are int64 by slot, over the vertices in both lists, or
    without values their count. This is fastest if the slot's list is the longer one.

    A grid row has a part of every list, so each grid row intersects its parts of each pair.
    """
    xp, column, row = edges.xp, edges.major, edges.minor
    rows = (slots + column.own.start).astype("int32")
    numbers = numbers.astype("int32")
    if column.comm.size > 1:
        counts = column.comm.allgather(np.array([len(rows)])).tolist()
        rows, numbers = (column.comm.allgatherv(part, counts) for part in (rows, numbers))
    holders, other_rows = column.locate(numbers)
    values = None if values is None else row.allgather(values)
    sums = xp.empty(len(rows), "int64")
    for rank, others in blocks_in_turn(row.comm, edges.block):
        held = slice(None) if row.comm.size == 1 else xp.flatnonzero(holders == rank)
        sums[held] = edges.kernels.sum_common(
            edges.block, rows[held], others, other_rows[held], values
        )
    return sums if column.comm.size == 1 else column.comm.reduce_scatterv(sums, counts)


def whole_lists(edges: Adjacency, everyone: Axis, chosen: Array) -> CsrBlock:
    """Move the lists of the slots in the mask ``chosen`` to their owners.

    The result has a row for each slot, and a column for each index of ``everyone``.
    """
    indices = edges.xp.arange(everyone.own.start, everyone.own.stop)
    shape = everyone.slots, everyone.span
    return _regroup(edges, everyone.comm, chosen, indices * everyone.span, indices, *shape)


def lists_by_neighbour(edges: Adjacency, everyone: Axis, chosen: Array) -> CsrBlock:
    """Move each edge in the lists of the slots in the mask ``chosen`` to its neighbour's owner.

    The result has a row for each index of ``everyone``, and a column for each slot.
    """
    slots, shape = edges.xp.arange(everyone.slots), (everyone.span, everyone.slots)
    as_major = (slots + everyone.own.start) * everyone.slots
    as_minor = slots + everyone.own.start * everyone.span
    return _regroup(edges, everyone.comm, chosen, as_major, as_minor, *shape)


def _regroup(
    edges: Adjacency,
    world: Communicator,
    chosen: Array,
    as_major: Array,
    as_minor: Array,
    height: int,
    width: int,
) -> CsrBlock:
    """Shuffle the chosen lists' edges by keys that are sums of a term for each end's slot."""
    block, cells = edges.block, height * width
    is_kept, lengths = edges.major.allgather(chosen), block.row_lengths()
    if world.size == 1 and bool((is_kept | (lengths == 0)).all()):
        return CsrBlock(block.indptr, block.indices, None, width)
    keys = edges.minor.allgather(as_minor)[block.indices[repeat(is_kept, lengths)]]
    keys += repeat(edges.major.allgather(as_major), lengths * is_kept)
    keys, _ = shuffle_keys(world, keys, None, "keep", cells)
    regrouped: CsrBlock = edges.kernels.compress(keys, None, height, width, world.rank * cells)
    return regrouped
