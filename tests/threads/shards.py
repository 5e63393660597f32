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
    take,
)


class ThreadShards(RowsOnRanks, Shards):
    """Consecutive chunks of rows, of which ``chunks[i]`` is on rank ``owners[i]``."""

    # These replace the base class's properties.
    comms = counts = meta = positions = shape = None

    def __init__(self, comms, chunks, owners):
        self.comms, self.owners = comms, list(owners)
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
        comms.keep_rows(self._key, self._by_rank(self._chunks, self.meta))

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

    def _by_rank(self, chunks, meta):
        pairs = list(zip(self.owners, chunks, strict=True))
        return [
            assemble(meta, [chunk for owner, chunk in pairs if owner == rank])
            for rank in range(self.comms.size)
        ]


def distribute(comms, data, like):
    """Spreads host data evenly, and deals out a Dask collection's partitions unless pinned."""
    if isinstance(data, Shards):
        if data.comms is comms and like is None:
            return data
        data = data.to_dask()
    if dask.is_dask_collection(data):
        chunks = _partitions(data)
        in_turn = [number % comms.size for number in range(len(chunks))]
        owners = comms.pinned.get(data.name, in_turn) if isinstance(data, da.Array) else in_turn
    else:
        data = np.asarray(data) if isinstance(data, list | tuple | range) else data
        data = data.tocsr() if scipy.sparse.issparse(data) else data
        each, more = divmod(describe(data)[0], comms.size)
        owners = range(comms.size)
        chunks = _cut(data, [each + (rank < more) for rank in owners])
    if like is not None:
        whole = assemble(common_meta(list(map(describe, chunks)), "the partitions"), chunks)
        if whole.shape[0] != like.shape[0]:
            raise ValueError(f"data has {whole.shape[0]} rows, but like has {like.shape[0]}")
        chunks, owners = _cut(whole, like.lengths), like.owners
    return ThreadShards(comms, pickle.loads(pickle.dumps(chunks, protocol=5)), owners)


def collect(comms, results, like):
    if like is None:
        return ThreadShards(comms, results, range(comms.size))
    assert [result.shape[0] for result in results] == like.counts
    chunks, starts = [], [0] * comms.size
    for rank, length in zip(like.owners, like.lengths, strict=True):
        chunks.append(take(results[rank], starts[rank], starts[rank] + length))
        starts[rank] += length
    return ThreadShards(comms, chunks, like.owners)


def _partitions(collection):
    if isinstance(collection, da.Array):
        parts = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1)).to_delayed().flat
    else:
        parts = collection.to_delayed()
    return dask.compute(*parts, scheduler="sync")


def _cut(rows, lengths):
    return [take(rows, *span) for span in pairwise(accumulate(lengths, initial=0))]
