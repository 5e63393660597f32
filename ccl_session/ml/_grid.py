"""Redistribution of a matrix between a partition by rows and 2D blocks.

Rank (i, j) gets the rows of all ranks in grid row i, and the j-th band of the columns. So data
moves only within grid rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from ccl_session import Communicator, Handle
from ccl_session._common.arrays import Array


def split_evenly(length: int, count: int) -> list[slice]:
    """Split ``range(length)`` into ``count`` slices whose lengths differ by at most one."""
    edges = [length * number // count for number in range(count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def lengths(ranges: Sequence[slice]) -> list[int]:
    return [each.stop - each.start for each in ranges]


def row_counts(comm: Communicator, own: int) -> list[int]:
    """Return the number of rows on each rank of ``comm``."""
    return [int(height) for height in comm.allgather(np.array([own]))]


def dense_block(handle: Handle, rows: Array, columns: Sequence[Any], dtype: Any) -> Array:
    """Return this rank's 2D block. ``columns[j]`` selects the columns for grid column j."""
    if handle.row.size == 1:
        return rows[:, columns[0]].astype(dtype, copy=False)
    widths = [len(np.arange(rows.shape[1])[each]) for each in columns]
    counts = [len(rows) * width for width in widths]
    outgoing, start = handle.xp.empty(sum(counts), dtype), 0
    for chosen, width, count in zip(columns, widths, counts, strict=True):
        outgoing[start : start + count].reshape(len(rows), width)[...] = rows[:, chosen]
        start += count
    height = sum(row_counts(handle.row, len(rows)))
    return handle.row.alltoallv(outgoing, counts)[0].reshape(height, widths[handle.row.rank])


def sparse_block(handle: Handle, rows: Any, columns: Sequence[slice]) -> Any:
    """Like ``dense_block`` for a CSR matrix on the host."""
    if handle.row.size == 1:
        return rows
    parts = [rows[:, band] for band in columns]

    def exchange(arrays: list[Array], dtype: Any) -> Array:
        outgoing = np.concatenate(arrays, dtype=dtype)
        return handle.row.alltoallv(outgoing, [len(each) for each in arrays])[0]

    sizes = exchange([np.diff(part.indptr) for part in parts], np.int64)
    indices = exchange([part.indices for part in parts], np.int64)
    values = exchange([part.data for part in parts], rows.dtype)
    shape = len(sizes), parts[handle.row.rank].shape[1]
    # csr_matrix, unlike csr_array, narrows the indices when they fit.
    return scipy.sparse.csr_matrix((values, indices, np.append(0, sizes.cumsum())), shape=shape)


def own_rows(handle: Handle, block: Array, height: int, columns: Sequence[slice]) -> Array:
    """Undo ``dense_block``: return this rank's ``height`` rows, with all their columns."""
    if handle.row.size == 1:
        return block
    counts = [each * block.shape[1] for each in row_counts(handle.row, height)]
    incoming, _ = handle.row.alltoallv(block.ravel(), counts)
    rows = handle.xp.empty((height, columns[-1].stop), block.dtype)
    for band, width in zip(columns, lengths(columns), strict=True):
        rows[:, band] = incoming[height * band.start : height * band.stop].reshape(height, width)
    return rows
