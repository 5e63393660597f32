"""Hashing, sorting and compressing edges as int64 keys."""

from __future__ import annotations

from ccl_session._common.arrays import Array, get_array_module
from ccl_session._common.splitmix import mix
from ccl_session.graph._kernels.arrays import (
    reduce_by_key,
    repeat,
    run_starts,
)
from ccl_session.graph._kernels.block import CsrBlock, Direction
from ccl_session.graph._kernels.plain.pieces import PIECE


def hash_edges(sources: Array, targets: Array, weights: Array | None) -> int:
    """Sum a hash of each edge, modulo 2**64. The ends are uint64."""
    total = 0
    for start in range(0, len(sources), PIECE):
        piece = slice(start, start + PIECE)
        hashes = mix(mix(~sources[piece]) + targets[piece])
        if weights is not None:
            hashes = mix(hashes + weights[piece].view("uint64"))
        total += int(hashes.sum())
    return total % 2**64


def tally(codes: Array, counts: Array) -> None:
    """Add 1 to the float64 ``counts`` at each of the int64 ``codes``."""
    get_array_module(codes).add.at(counts, codes, 1.0)


def pair_keys(majors: Array, minors: Array, as_major: Array, as_minor: Array, out: Array) -> None:
    """Set ``out`` to ``as_major[majors] + as_minor[minors]``. All are int64."""
    for start in range(0, len(out), PIECE):
        piece = slice(start, start + PIECE)
        out[piece] = as_major[majors[piece]] + as_minor[minors[piece]]


def block_keys(
    block: CsrBlock, rows: Array, columns: Array, width: int, direction: Direction, loops: bool
) -> tuple[Array, Array | None]:
    """Rename the ends of a block's edges, and return their keys and weights in any order.

    ``rows`` and ``columns`` hold int64 names. Names are compared whole, and their low 32 bits are
    the new indices. The key of (a, b) is ``a * width + b``. An edge between equal names is kept
    only with ``loops``.
    """
    xp = block.xp
    a, b, weights = repeat(rows, block.row_lengths()), columns[block.indices], block.weights
    if direction == Direction.IF_DESCENDING or not loops:
        keep = a > b if direction == Direction.IF_DESCENDING else a != b
        a, b, weights = a[keep], b[keep], None if weights is None else weights[keep]
    if direction == Direction.REVERSE:
        a, b = b, a
    elif direction == Direction.DESCENDING:
        a, b = xp.maximum(a, b), xp.minimum(a, b)
    return (a & 0xFFFFFFFF) * width + (b & 0xFFFFFFFF), weights


def merge_keys(
    keys: Array, weights: Array | None, combine: str | None
) -> tuple[Array, Array | None]:
    """Sort non-negative keys with their weights, and merge repeats. Both may be overwritten.

    ``combine`` is "sum", "min" or "max", or "keep" to merge nothing. With None, repeats are merged
    unless their weights differ. Without weights, "sum" counts the repeats.
    """
    xp = get_array_module(keys)
    if weights is None:
        keys.sort()
        if combine == "keep":
            return keys, None
        if combine != "sum":
            return keys[run_starts(keys)], None
        starts = xp.flatnonzero(run_starts(keys))
        ends = xp.concatenate([starts, xp.full(1, len(keys), starts.dtype)])[1:]
        return keys[starts], (ends - starts).astype("float64")
    if combine not in (None, "keep"):
        return reduce_by_key(keys, weights, combine)
    order = keys.argsort()
    keys, weights = keys[order], weights[order]
    if combine == "keep":
        return keys, weights
    keep = run_starts(keys) | run_starts(weights)
    return keys[keep], weights[keep]


def compress(keys: Array, weights: Array | None, height: int, width: int, first: int) -> CsrBlock:
    """Build a block from the ascending keys ``first + major * width + minor``."""
    xp = get_array_module(keys)
    indptr = xp.searchsorted(keys, xp.arange(height + 1) * width + first)
    return CsrBlock(indptr, ((keys - first) % width).astype("int32"), weights, width)
