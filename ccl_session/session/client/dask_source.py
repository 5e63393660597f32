"""The sources of Shards. A Dask collection's data goes to the ranks from worker to worker."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask.task_spec import List, Task, TaskRef
from distributed import Client, Future, futures_of

from ccl_session._tuning import persist_untuned
from ccl_session.collectives.handle import Handle
from ccl_session.errors import CommsError
from ccl_session.session import dask_internals, rows
from ccl_session.session.client.layout import BlockLayout, Layout
from ccl_session.session.client.pieces import Piece, local_shards, metas_by_rank, pieces_by_rank
from ccl_session.session.client.room import LEAST_CHECKED_BYTES, Need, is_copied, require_room
from ccl_session.session.payload import PerRank


class Expected(NamedTuple):
    """A partition's length and checksum when it was first placed."""

    length: int
    fingerprint: int | None

    def check(self, part: rows.Rows) -> None:
        has_changed = self.fingerprint is not None and rows.fingerprint(part) != self.fingerprint
        if has_changed or rows.count(part) != self.length:
            raise CommsError(
                "a partition now has other rows than when it was distributed: its source has "
                "changed, or has a random step. Distribute it again"
            )


class DaskSource(NamedTuple):
    """A Dask collection from which Shards can be placed, and what its partitions were."""

    collection: Any
    lengths: Sequence[int]
    #: None if the partitions are whole rows.
    widths: Sequence[int] | None = None
    fingerprints: Sequence[int] = ()

    @classmethod
    def of_ranks(
        cls, futures: Sequence[Future[Any]], layout: Layout, meta: rows.Rows, divisions: Any
    ) -> DaskSource:
        """Make a collection in host memory of the ranks' parts, given a future of each."""
        name, starts = f"shards-{uuid.uuid4().hex}", layout.chunk_starts()
        refs = [TaskRef(future.key) for future in futures]
        metas = [rows.take_columns(meta, span) for span in layout.column_spans()]
        down, across = list(range(len(starts))), [0]
        # Several of Dask's reductions fail on the empty chunks that an even split leaves.
        if isinstance(layout, BlockLayout):
            down, across = _not_empty(layout.lengths), _not_empty(layout.widths)
        elif layout.name == "contiguous" and not rows.is_frame(meta):
            down = _not_empty(layout.lengths)
        lengths = tuple(layout.lengths[i] for i in down)

        def chunk(key: Any, i: int, j: int) -> Task:
            rank, start = starts[i][j]
            return Task(key, _chunk, refs[rank], start, start + layout.lengths[i], metas[rank])

        # Inside a task, a copy of a future would be kept by a scheduler in this process.
        graph: dict[Any, Any] = {future.key: future for future in futures}
        if rows.is_frame(meta):
            keys = [(name, number) for number in range(len(down))]
            for key, i in zip(keys, down, strict=True):
                strip = List(*(chunk(None, i, j) for j in across))
                graph[key] = Task(key, rows.join_columns, strip)
            divisions = divisions or [None] * (len(keys) + 1)
            return cls(dask_internals.frame_of_tasks(graph, keys, meta, divisions), lengths)
        import dask.array

        widths = layout.widths and tuple(layout.widths[j] for j in across)
        for row, i in enumerate(down):
            for column, j in enumerate(across):
                index = name, row, *[column] * (meta.ndim - 1)
                graph[index] = chunk(index, i, j)
        chunks = lengths, *([widths] if widths else [(width,) for width in meta.shape[1:]])
        return cls(dask.array.Array(graph, name, chunks, meta=meta), lengths, widths)

    def deliver(
        self, client: Client, parts: Sequence[Future[Any]], layout: Layout, meta: rows.Rows
    ) -> tuple[Any, PerRank]:
        """Return the last arguments of `place`, given the collection's partitions.

        A task cuts a partition of which a rank needs only a piece, so that only the piece travels.
        """

        def delivery(piece: Piece) -> tuple[Future[Any], Expected | None]:
            number = piece.chunk_row * len(self.widths or [0]) + piece.chunk_column
            fingerprint = self.fingerprints[number] if self.fingerprints else None
            expected = Expected(self.lengths[piece.chunk_row], fingerprint)
            width = self.widths[piece.chunk_column] if self.widths else (*meta.shape, 0)[1]
            if piece.down == (0, expected.length) and piece.across in (None, (0, width)):
                return parts[number], expected
            return client.submit(cut_partition, parts[number], piece, expected, pure=False), None

        return metas_by_rank(meta, layout), PerRank(
            [list(map(delivery, strip)) for strip in strips]
            for strips in pieces_by_rank(self.lengths, self.widths, layout)
        )


class ClientSource(NamedTuple):
    """An array or a frame in the client's memory, from which Shards can be placed."""

    data: rows.Rows

    def deliver(self, layout: Layout, meta: rows.Rows) -> tuple[Any, PerRank]:
        """Return the last arguments of `place`."""
        return metas_by_rank(meta, layout), PerRank(
            [[(piece.of(self.data), None) for piece in strip] for strip in strips]
            for strips in pieces_by_rank([rows.count(self.data)], None, layout)
        )


def partitions_of(client: Client, collection: Any) -> list[Future[Any]]:
    """Start computing a collection, and return its partitions row by row."""
    # Persisting a frame again would take a task for each partition.
    if parts := dask_internals.persisted_partitions(client, collection):
        return parts
    futures = futures_of(persist_untuned(client, collection))
    return sorted(futures, key=lambda future: future.key[1:])


def cut_partition(part: rows.Rows, piece: Piece, expected: Expected) -> rows.Rows:
    expected.check(part)
    # A view would keep the whole partition in memory.
    return piece.of(part).copy()


def place(
    handle: Handle,
    key: str,
    join: bool,
    meta: rows.Rows,
    strips: Sequence[Sequence[tuple[rows.Rows, Expected | None]]],
    after: object = None,
) -> None:
    """Keep a rank's part. This is the job behind ``distribute``.

    If ``after`` is a future, no data is sent to the rank until that has succeeded.
    """
    for strip in strips:
        for part, expected in strip:
            if expected is not None:
                expected.check(part)
    parts = [[part for part, _ in strip] for strip in strips]
    # The check before a recovery's placement could not know whether the parts must be joined.
    on_host, on_gpu = is_copied(parts, join), rows.is_numeric_array(meta)
    nbytes = sum(rows.nbytes(part) for strip in parts for part in strip if on_host or on_gpu)
    if nbytes >= LEAST_CHECKED_BYTES:
        require_room(handle, Need(nbytes * on_host, nbytes * on_gpu))
    if join:
        local_shards()[key] = rows.assemble_strips(meta, parts)
    else:
        local_shards()[key] = [rows.assemble_strips(meta, [strip]) for strip in parts] or [meta]


def _not_empty(sizes: Sequence[int]) -> list[int]:
    return [number for number, size in enumerate(sizes) if size] or [0]


def _chunk(data: rows.Rows, start: int, stop: int, meta: rows.Rows) -> rows.Rows:
    return rows.assemble(meta, [rows.take_to_host(data, start, stop)])
