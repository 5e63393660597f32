"""The contiguous and block layouts of Shards."""

import asyncio
import itertools

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, futures_of
from distributed.comm.utils import from_frames
from numpy.testing import assert_array_equal

from ccl_session import Comms, CommsError, PerRank
from ccl_session.session import rows
from ccl_session.session.client.exchange import exchange, plan_exchange
from ccl_session.session.client.layout import BlockLayout, RowLayout
from ccl_session.session.client.pieces import metas_by_rank
from tests.helpers import host

X = np.arange(77.0).reshape(11, 7)
FRAME = pd.DataFrame(
    {
        "n": range(11),
        "text": [f"row {i}" for i in range(11)],
        "kind": pd.Categorical(list("abcabcabcab")),
    },
    index=[5, 5, *range(6, 15)],
)
GRIDS = ["tcp", pytest.param("gpu", marks=pytest.mark.gpu)]


def parts(shards):
    return shards.comms.run(lambda _, part: host(part), shards)


def by_position(data):
    return data.iloc if isinstance(data, pd.DataFrame) else data


def blocks_of(data, grid):
    down, across = map(np.array_split, map(np.arange, data.shape), grid)
    return [by_position(by_position(data)[i])[:, j] for i in down for j in across]


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert scipy.sparse.issparse(one) == scipy.sparse.issparse(other)
        if isinstance(other, pd.DataFrame):
            pd.testing.assert_frame_equal(one, other, check_index_type=False)
        elif scipy.sparse.issparse(other):
            assert_array_equal(one.toarray(), other.toarray(), strict=True)
        else:
            assert_array_equal(one, other, strict=True)


def parts_in(layout, data):
    """What the ranks should hold, by plain indexing."""
    for spans, across in zip(layout.spans(), layout.column_spans(), strict=True):
        down = [row for span in spans for row in range(*span)]
        index = down if across is None else (down, slice(*across))
        yield by_position(data)[index]


@pytest.mark.fast
@pytest.mark.parametrize(
    "data",
    [X, X > 30, X[:1, :2], X[:0], X[:, 0], X.reshape(11, 1, 7), X.astype(str), FRAME, "sparse"],
    ids=["float", "bool", "small", "empty", "vector", "3D", "text", "frame", "sparse"],
)
def test_every_layout_becomes_every_other(session, data):
    data = scipy.sparse.csr_array(X) if isinstance(data, str) else data
    (length, meta), comms = rows.describe(data), session(2, 3)
    chunks = [len(each) for each in np.array_split(range(length), 5)]
    layouts = [RowLayout.even(6, length), RowLayout(6, tuple(chunks), (4, 0, 4, 5, 0))]
    if data.ndim == 2:
        even = BlockLayout.even((2, 3), data.shape)
        layouts += [even, BlockLayout(even.lengths, (0, data.shape[1] - 1, 1))]
    for old, new in itertools.product(layouts, repeat=2):
        given = PerRank(parts_in(old, data))
        moved = comms.run(exchange, metas_by_rank(meta, new), given, plan_exchange(old, new))
        assert_same(moved, parts_in(new, data))


def test_a_prefix_sum_on_contiguous_rows(session):
    def prefix_sum(handle, x):
        return x.cumsum() + handle.world.allgather(x.sum()[None])[: handle.rank].sum()

    comms, data = session(2, 1), da.arange(12, chunks=2)
    x = comms.distribute(data, layout="contiguous")
    sums = comms.collect(comms.submit(prefix_sum, x), like=x)
    assert (x.layout, sums.layout) == ("contiguous", "contiguous")
    assert_array_equal(sums.to_dask().compute(), np.arange(12).cumsum())


def inputs(comms):
    """The same matrix in each form, and with chunks that fit no grid."""
    lazy = da.from_array(X, chunks=((4, 0, 1, 6), (2, 5)))
    unknown = lazy.map_blocks(np.copy, chunks=((np.nan,) * 4, (np.nan,) * 2))
    return [X, lazy, da.from_array(X), unknown, comms.distribute(lazy)]


@pytest.mark.parametrize("backend", GRIDS)
def test_contiguous_rows(session, backend):
    comms = session(2, 2, backend)
    for data in [*inputs(comms), comms.distribute(X, layout="blocks")]:
        shards = comms.distribute(data, layout="contiguous")
        assert_same(parts(shards), np.array_split(X, 4))
    assert comms.distribute(shards, layout="contiguous") is comms.distribute(shards) is shards
    assert_array_equal(shards.to_dask().compute(), X, strict=True)


@pytest.mark.parametrize("backend", GRIDS)
def test_blocks(session, backend):
    comms = session(2, 2, backend)
    for data in inputs(comms):
        a = comms.distribute(data, layout="blocks")
        assert_same(parts(a), blocks_of(X, (2, 2)))
    assert comms.run(lambda handle, block: type(block) is handle.xp.ndarray, a) == [True] * 4
    assert (a.layout, a.shape, a.counts) == ("blocks", X.shape, [6, 6, 5, 5])
    assert "blocks of [6, 5] rows by [4, 3] columns" in repr(a)
    assert ">5 rows by 3 columns<" in a._repr_html_()
    numbers = comms.run(lambda _, *both: both, a.positions, a.column_positions)
    assert_same([X[np.ix_(*both)] for both in numbers], parts(a))

    doubled = comms.collect(comms.submit(lambda _, block: 2 * block, a), like=a).to_dask()
    assert doubled.chunks == ((6, 5), (4, 3))
    assert_array_equal(doubled.compute(), 2 * X, strict=True)
    assert comms.distribute(a, layout="blocks") is comms.distribute(a, like=a) is a
    assert_same(parts(comms.distribute(a)), np.array_split(X, 4))
    assert_same(parts(comms.distribute(X[:, :3], like=a)), blocks_of(X[:, :3], (2, 2)))


def test_results_in_blocks_may_have_other_widths_and_types(session):
    def result(handle, block):
        return block[:, : 3 * handle.coords[1]].astype(["f8", "i2", "f8", "f4"][handle.rank])

    comms = session(2, 2)
    a = comms.distribute(X, layout="blocks")
    b = comms.collect(comms.submit(result, a), like=a)
    expected = X[:, 4:].astype("f4")
    assert [part.dtype for part in parts(b)] == [np.float32] * 4
    assert b.to_dask().chunks == ((6, 5), (3,))
    assert_array_equal(b.to_dask().compute(), expected, strict=True)
    assert_same(parts(comms.distribute(b, layout="blocks")), blocks_of(expected, (2, 2)))


@pytest.mark.parametrize("kind", ["frame", "sparse", "smaller than the grid"])
def test_other_kinds_of_data(session, kind):
    comms = session(2, 2)
    lazy = {
        "frame": dd.from_pandas(FRAME, npartitions=3),
        "sparse": da.from_array(X, chunks=(4, 3)).map_blocks(scipy.sparse.csr_matrix),
        "smaller than the grid": da.from_array(X[:1, :1]),
    }[kind]
    whole = lazy.compute()
    whole = whole.tocsr() if kind == "sparse" else whole
    for data in (lazy, whole):
        a = comms.distribute(data, layout="blocks")
        assert_same(parts(a), blocks_of(whole, (2, 2)))
    same = comms.collect(comms.submit(lambda _, block: block, a), like=a)
    in_order = comms.distribute(lazy, layout="contiguous")
    assert_same([each.to_dask().compute() for each in (same, in_order)], [whole] * 2)


def pieces(shards):
    return shards.comms.run(lambda _, pieces: list(map(host, pieces)), shards)


@pytest.mark.parametrize("backend", GRIDS)
@pytest.mark.parametrize("layout", [None, "contiguous", "blocks"])
def test_pieces_that_are_not_joined(session, backend, layout):
    comms = session(2, 2, backend)
    for data in X, X[:2], da.from_array(X, chunks=(1, 3)), comms.distribute(X):
        whole = X[: data.shape[0]]
        apart = comms.distribute(data, layout=layout, join=False)
        joined = comms.distribute(apart)
        expected = parts(comms.distribute(whole, like=apart))
        assert_same(map(np.concatenate, pieces(apart)), expected)
        assert_same(parts(joined), parts(comms.distribute(whole, like=joined)))
        assert_array_equal(apart.to_dask().compute(), whole, strict=True)
        assert comms.distribute(apart, layout=layout, join=False) is apart
    kinds = comms.run(lambda handle, own: {type(x) is handle.xp.ndarray for x in own}, apart)
    assert kinds == [{True}] * 4


def test_pieces_are_the_partitions_in_one_type(start):
    def partition(number):
        return FRAME.iloc[[number]].astype({"n": float if number else int, "kind": str})

    def addresses(handle, pieces):
        return [piece.ctypes.data for piece in pieces]

    comms = start()
    lazy = dd.from_map(partition, range(11), enforce_metadata=False).astype({"kind": "category"})
    apart = comms.distribute(lazy, layout="contiguous", join=False)
    for grid, counts in ([0, 1, 2, 3], [3, 3, 3, 2]), ([0, 1], [6, 5]):
        comms.recover(grid)
        assert list(map(len, found := pieces(apart))) == counts
        assert all(rows.is_of_type(piece, apart.meta) for own in found for piece in own)
    assert pd.concat(found[0] + found[1])["kind"].tolist() == FRAME["kind"].tolist()
    assert [len(own[0]) for own in pieces(comms.distribute(FRAME[:1], join=False))] == [1, 0]

    first = comms.worker_addresses[0]
    numbers = comms.client.persist(da.arange(8, chunks=2), workers=first)
    held = comms.client.submit(addresses, None, futures_of(numbers), workers=first)
    found = comms.run(addresses, comms.distribute(numbers, join=False))[0]
    assert sorted(found) == sorted(held.result())
    with pytest.raises(TypeError, match="join must be True or False, not 'no'"):
        comms.distribute(X, join="no")


def test_only_pieces_travel_and_none_through_the_client(session, client, monkeypatch):
    def sent_by_workers():
        return sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )

    def counting(frames, **options):
        received.append(sum(memoryview(frame).nbytes for frame in frames))
        return from_frames(frames, **options)

    comms, data = session(2, 2), da.random.default_rng(0).random((1000, 1000), chunks=-1)
    # The client and the scheduler are both in this process.
    received, before = [], sent_by_workers()
    monkeypatch.setattr("distributed.comm.tcp.from_frames", counting)
    a = comms.distribute(data, layout="blocks")
    assert sent_by_workers() - before < 2.5 * data.nbytes  # Dask may move the chunk itself once.
    in_order = comms.distribute(a, layout="contiguous")
    totals = [each.to_dask().sum().compute() for each in (a, in_order)]
    assert totals == pytest.approx([data.sum().compute()] * 2)
    assert sum(received) < data.nbytes / 8
    a.to_dask().compute()
    assert sum(received) > data.nbytes


def test_layouts_are_made_again_on_any_grid(start):
    comms, lazy = start(), da.from_array(X, chunks=(4, 3))
    frame = dd.from_pandas(pd.DataFrame(X[:8]), npartitions=4)
    a, x = (comms.distribute(lazy, layout=layout) for layout in ("blocks", "contiguous"))
    table = comms.distribute(frame, layout="contiguous")
    y, moved = comms.distribute(lazy[:, 0], like=x), comms.distribute(x, layout="blocks")
    narrow = comms.collect(comms.submit(lambda h, b: b[:, : 3 * h.coords[1]], a), like=a)
    local = comms.distribute(comms.distribute(X), layout="blocks")
    earlier, before = comms.submit(lambda _, block: -block, a), parts(narrow)
    assert table.to_dask().divisions == frame.divisions

    comms.recover([0, 1, 2])
    assert comms.shape == (3, 1)
    for shards, whole in [(a, X), (moved, X), (narrow, X[:, 4:]), (x, X), (y, X[:, 0])]:
        assert_same(parts(shards), np.array_split(whole, 3))
    assert not table.to_dask().known_divisions
    assert_array_equal(table.to_dask().compute(scheduler=comms.client), X[:8])
    with pytest.raises(CommsError, match="lost when the session was recovered"):
        parts(local)

    comms.recover([3, 2, 1, 0])
    assert_same(parts(moved), blocks_of(X, (2, 2)))
    assert_same(parts(narrow), before)
    assert_array_equal(comms.client.compute(comms.collect(earlier, a).to_dask()).result(), -X)


def test_blocks_outlast_a_lost_worker_unless_their_source_changes(start, tmp_path):
    comms, path = start(), tmp_path / "matrix.npy"
    np.save(path, X)
    a = comms.distribute(
        da.from_delayed(dask.delayed(np.load)(path), X.shape, float), layout="blocks"
    )
    comms.client.restart_workers(comms.worker_addresses[:1])
    comms.recover()
    assert_same(parts(a), blocks_of(X, comms.shape))
    np.save(path, X[::-1])
    comms.recover()
    with pytest.raises(CommsError, match="its source has changed"):
        parts(a)


def test_an_asynchronous_client(client):
    async def main():
        async with Client(client.scheduler.address, asynchronous=True, set_as_default=False) as own:
            async with Comms(own, n_workers=4, backend="tcp") as comms:
                x = await comms.distribute(da.from_array(X, chunks=3), layout="contiguous")
                a = await comms.distribute(x, layout="blocks")
                b = await comms.collect(comms.submit(lambda _, block: block + 1, a), like=a)
                return await own.compute(b.to_dask())

    assert_array_equal(asyncio.run(main()), X + 1)


def test_misuse(session):
    comms = session(2, 2)
    a, x = comms.distribute(X, layout="blocks"), comms.distribute(X)

    def collect(result):
        return comms.collect(comms.submit(result, a), like=a)

    def mixed(handle, block):
        return scipy.sparse.csr_array(block) if handle.coords[1] else block

    for message, misuse in [
        ("layout must be 'contiguous', 'blocks' or None", lambda: comms.distribute(X, layout="2d")),
        ("like has the layout 'contiguous'", lambda: comms.distribute(X, x, layout="blocks")),
        ("2D, but data has 1 dim", lambda: comms.distribute(X[:, 0], like=a)),
        ("2D, but data has 3 dim", lambda: comms.distribute(da.ones((2, 2, 2)), layout="blocks")),
        ("data has 5 rows, but like has 11", lambda: comms.distribute(X[:5], like=a)),
        ("2D, but the ranks' results have 1 dim", lambda: collect(lambda _, b: b.sum(axis=1))),
        ("but like has", lambda: collect(lambda _, b: b.T)),
        ("in block column 0 differ", lambda: collect(lambda h, b: b[:, : 1 + h.coords[0]])),
        ("differ in kind", lambda: collect(mixed)),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
    a.close()
    with pytest.raises(ValueError, match="closed"):
        comms.distribute(a, layout="contiguous")


@pytest.mark.parametrize("layout", [None, "contiguous", "blocks"])
def test_masked_arrays_keep_their_masks(session, layout):
    masked = np.ma.masked_greater(np.arange(28.0).reshape(7, 4) % 9, 6)
    shards = session(2, 2).distribute(da.from_array(masked, (1, 1), asarray=False), layout=layout)
    for each in shards, shards.comms.distribute(shards, layout="contiguous"):
        assert each.to_dask().compute().tolist() == masked.tolist()


@pytest.mark.parametrize("data", [np.eye(2), da.eye(2, chunks=1)], ids=["numpy", "dask"])
def test_fewer_rows_than_ranks_leave_dask_no_empty_chunk(session, data):
    back = session(2, 2).distribute(data, layout="contiguous").to_dask()
    assert back.max(axis=1).compute().tolist() == [1, 1]
    assert back.argmax(axis=0).compute().tolist() == [0, 1]


def test_a_frame_s_index_is_an_index_on_every_rank(session):
    index, comms = pd.date_range("2020", periods=12, tz="UTC"), session(2, 2)
    shards = comms.distribute(dd.from_pandas(pd.Series(0, index), npartitions=6).index)
    for part, positions in comms.run(lambda _, *both: both, shards, shards.positions):
        assert type(part) is pd.DatetimeIndex
        assert part.equals(index[positions])
