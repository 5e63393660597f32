"""Gives Shards another layout on the same session, by one all-to-all on its own communicator."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ccl_session.collectives.handle import Handle
from ccl_session.session import rows
from ccl_session.session.client.layout import Layout
from ccl_session.session.client.pieces import Piece, local_shards, pieces_by_rank
from ccl_session.session.payload import PerRank


class ExchangePlan(NamedTuple):
    """One rank's share of an exchange. Each piece's ranges count within its sender's part."""

    #: For each rank, the pieces to send to it.
    sends: list[list[Piece]]
    #: The strips of the new part, with the sender of each piece.
    strips: list[list[tuple[int, Piece]]]
    #: Whether any piece at all goes from one rank to another.
    communicates: bool


def plan_exchange(old: Layout, new: Layout) -> PerRank:
    starts = old.chunk_starts()

    def located(piece: Piece) -> tuple[int, Piece]:
        sender, top = starts[piece.chunk_row][piece.chunk_column]
        return sender, piece._replace(down=(top + piece.down[0], top + piece.down[1]))

    parts = [
        [list(map(located, strip)) for strip in strips]
        for strips in pieces_by_rank(old.lengths, old.widths, new)
    ]
    sends: list[list[list[Piece]]] = [[[] for _ in parts] for _ in parts]
    communicates = False
    for receiver, strips in enumerate(parts):
        for strip in strips:
            for sender, piece in strip:
                sends[sender][receiver].append(piece)
                communicates |= sender != receiver
    return PerRank(ExchangePlan(*own, communicates) for own in zip(sends, parts, strict=True))


def keep_exchanged(
    handle: Handle, key: str, join: bool, meta: rows.Rows, data: rows.Rows, plan: ExchangePlan
) -> None:
    part = exchange(handle, meta, rows.join(rows.pieces_of(data)), plan)
    local_shards()[key] = part if join else [part]


def exchange(handle: Handle, meta: rows.Rows, data: rows.Rows, plan: ExchangePlan) -> rows.Rows:
    """Return this rank's new part, given its old one. All ranks must call this together."""
    is_numeric = rows.is_numeric_array(meta)
    if handle.xp is np or not is_numeric:
        data = rows.take_to_host(data, 0, rows.count(data))
    outgoing = [[piece.of(data) for piece in pieces] for pieces in plan.sends]
    kept, outgoing[handle.rank] = outgoing[handle.rank], []
    incoming: list[Iterator[rows.Rows]] = [iter(())] * handle.size
    if plan.communicates and is_numeric:
        incoming = _send_arrays(handle, meta, outgoing, plan)
    elif plan.communicates:
        incoming = _send_pickled(handle, outgoing)
    incoming[handle.rank] = iter(kept)
    strips = [[next(incoming[sender]) for sender, _ in strip] for strip in plan.strips]
    part = rows.assemble_strips(meta, strips)
    # A view would keep all of the old part in memory.
    is_view = len(kept) == 1 and part is kept[0] and part.shape != data.shape
    return part.copy() if is_view else part


def _send_arrays(
    handle: Handle, meta: rows.Rows, outgoing: Sequence[Sequence[Any]], plan: ExchangePlan
) -> list[Iterator[rows.Rows]]:
    counts = [sum(piece.size for piece in pieces) for pieces in outgoing]
    buffer, start = handle.xp.empty(sum(counts), meta.dtype), 0
    for pieces in outgoing:
        for piece in pieces:
            buffer[start : start + piece.size].reshape(piece.shape)[...] = piece
            start += piece.size
    received, sizes = handle.world.alltoallv(buffer, counts)

    shapes: list[list[tuple[int, ...]]] = [[] for _ in outgoing]
    for strip in plan.strips:
        for sender, (_, _, (top, bottom), columns) in strip:
            row_shape = meta.shape[1:] if columns is None else (columns[1] - columns[0],)
            shapes[sender].append((bottom - top, *row_shape))

    def unpack(start: int, shapes: list[tuple[int, ...]]) -> Iterator[rows.Rows]:
        for shape in shapes:
            yield received[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)

    return list(map(unpack, np.cumsum([0, *sizes]).tolist(), shapes))


def _send_pickled(
    handle: Handle, outgoing: Sequence[Sequence[rows.Rows]]
) -> list[Iterator[rows.Rows]]:
    messages = [pickle.dumps(pieces, protocol=5) for pieces in outgoing]
    buffer = np.frombuffer(b"".join(messages), np.uint8)
    received, sizes = handle.world.alltoallv(buffer, list(map(len, messages)))
    return [iter(pickle.loads(each.data)) for each in np.split(received, np.cumsum(sizes)[:-1])]
