"""``Shards`` for threaded ranks. The test's process keeps the rows, and the ranks share them."""

import pickle
import uuid
import weakref
from itertools import accumulate, pairwise

import dask
import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
from dask.task_spec import DataNode

from ccl_session import PerRank, Shards
from tests.threads.internals import (
    RowsOnRanks,
    assemble,
    common_meta,
    describe,
    frame_of_tasks,
    join_columns,
    take,
    take_columns,
)


class ThreadShards(RowsOnRanks, Shards):
    """Consecutive chunks of rows, of which ``chunks[i]`` is on rank ``owners[i]``."""

    # These replace the base class's properties.
    comms = counts = layout = meta = positions = shape = None

    def __init__(self, comms, chunks, owners, layout=None):
        self.comms, self.owners, self.layout = comms, list(owners), layout
        described = list(map(describe, chunks))
        self.lengths = [length for length, _ in described]
        self.meta = common_meta(described, "the partitions")
        self.shape = sum(self.lengths), *self.meta.shape[1:]
        self._chunks = [assemble(self.meta, [chunk]) for chunk in chunks]

        numbers = _cut(np.arange(self.shape[0]), self.lengths)
        self.positions = PerRank(self._by_rank(numbers, numbers[0][:0]))
        self.counts = list(map(len, self.positions.values))
        self._key = f"shards-{uuid.uuid4().hex}"
        self._free = weakref.finalize(self, comms.release, self._key)
        comms.keep_rows(self._key, self._parts())

    @property
    def column_positions(self):
        return PerRank([np.arange((*self.shape, 0)[1])] * self.comms.size)

    def __repr__(self):
        return f"<ThreadShards: {self.counts} rows>"

    def key_in(self, session_id):
        assert session_id == self.comms.session_id, "these Shards belong to another session"
        self._refuse_if_closed()
        return self._key

    def to_dask(self):
        self._refuse_if_closed()
        name, meta = f"shards-{uuid.uuid4().hex}", self.meta
        is_frame = isinstance(meta, pd.DataFrame | pd.Series)
        corner = () if is_frame else (0,) * (meta.ndim - 1)
        keys = [(name, number, *corner) for number in range(len(self._chunks))]
        graph = dict(zip(keys, map(DataNode, keys, self._chunks), strict=True))
        if is_frame:
            return frame_of_tasks(graph, keys, meta, [None] * (len(keys) + 1))
        chunks = tuple(self.lengths), *((width,) for width in meta.shape[1:])
        return da.Array(graph, name, chunks, meta=meta)

    def close(self):
        self._free()

    def _refuse_if_closed(self):
        if not self._free.alive:
            raise ValueError("these Shards have been closed")

    def _parts(self):
        return self._by_rank(self._chunks, self.meta)

    def _by_rank(self, chunks, meta):
        pairs = list(zip(self.owners, chunks, strict=True))
        return [
            assemble(meta, [chunk for owner, chunk in pairs if owner == rank])
            for rank in range(self.comms.size)
        ]


class ThreadPieces(ThreadShards):
    """Whole rows that were placed with ``join=False``."""

    def _parts(self):
        pairs = [pair for pair in zip(self.owners, self._chunks, strict=True) if len(pair[1])]
        return [
            [chunk for owner, chunk in pairs if owner == rank] or [self.meta]
            for rank in range(self.comms.size)
        ]


class ThreadBlocks(ThreadShards):
    """``bands[i]`` has the rows of grid row i, and ``widths`` cuts its columns."""

    def __init__(self, comms, bands, widths):
        self.widths = widths
        super().__init__(comms, bands, [], "blocks")

    @property
    def column_positions(self):
        return PerRank(_cut(np.arange(self.shape[1]), self.widths) * len(self.lengths))

    def _by_rank(self, chunks, meta):
        spans = _spans(self.widths) if meta.ndim == 2 else [None] * len(self.widths)
        return [take_columns(chunk, span).copy() for chunk in chunks for span in spans]


def distribute(comms, data, like, layout):
    """Spreads host data evenly, and deals out a Dask collection's partitions unless pinned."""
    layout = layout if like is None else like.layout
    if isinstance(data, Shards):
        fits = layout == data.layout or (layout is None and data.layout != "blocks")
        if data.comms is comms and like is None and fits:
            return data
        layout = "contiguous" if layout is None and data.layout == "blocks" else layout
        data = data.to_dask()
    if dask.is_dask_collection(data):
        chunks = _partitions(data)
        in_turn = [number % comms.size for number in range(len(chunks))]
        owners = comms.pinned.get(data.name, in_turn) if isinstance(data, da.Array) else in_turn
    else:
        data = np.asarray(data) if isinstance(data, list | tuple | range) else data
        data = data.tocsr() if scipy.sparse.issparse(data) else data
        chunks, layout = [data], layout or "contiguous"
    chunks = pickle.loads(pickle.dumps(chunks, protocol=5))
    if like is None and layout is None:
        return ThreadShards(comms, chunks, owners)
    whole = assemble(common_meta(list(map(describe, chunks)), "the partitions"), chunks)
    if like is not None and whole.shape[0] != like.shape[0]:
        raise ValueError(f"data has {whole.shape[0]} rows, but like has {like.shape[0]}")
    if layout == "blocks":
        lengths, widths = map(_even, whole.shape, comms.shape)
        return ThreadBlocks(comms, _cut(whole, lengths), widths)
    if like is not None:
        return ThreadShards(comms, _cut(whole, like.lengths), like.owners, like.layout)
    return ThreadShards(
        comms, _cut(whole, _even(whole.shape[0], comms.size)), range(comms.size), layout
    )


def collect(comms, results, like):
    if like is None:
        return ThreadShards(comms, results, range(comms.size))
    assert [result.shape[0] for result in results] == like.counts
    if like.layout == "blocks":
        pcols = comms.shape[1]
        bands = [join_columns(results[i : i + pcols]) for i in range(0, comms.size, pcols)]
        return ThreadBlocks(comms, bands, [result.shape[1] for result in results[:pcols]])
    chunks, starts = [], [0] * comms.size
    for rank, length in zip(like.owners, like.lengths, strict=True):
        chunks.append(take(results[rank], starts[rank], starts[rank] + length))
        starts[rank] += length
    return ThreadShards(comms, chunks, like.owners, like.layout)


def _partitions(collection):
    if isinstance(collection, da.Array):
        parts = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1)).to_delayed().flat
    else:
        parts = collection.to_delayed()
    return dask.compute(*parts, scheduler="sync")


def _even(total, count):
    return [total // count + (number < total % count) for number in range(count)]


def _spans(lengths):
    return list(pairwise(accumulate(lengths, initial=0)))


def _cut(rows, lengths):
    return [take(rows, *span) for span in _spans(lengths)]
