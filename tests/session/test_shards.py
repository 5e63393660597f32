"""distribute, collect and Shards."""

import gc
import pickle
import time
from concurrent.futures import CancelledError

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import futures_of, get_task_stream, wait

from ccl_session import CommsError
from ccl_session.session.client import progress_bars
from ccl_session.session.worker.member import running_member
from tests.conftest import ALL_BACKENDS
from tests.helpers import host, until

X = np.arange(46.0).reshape(23, 2)
FRAME = pd.DataFrame({"n": range(23), "text": [f"row {i}" for i in range(23)]}, index=range(5, 28))


@pytest.fixture
def comms(session):
    return session(1, 3)


def parts(shards):
    return shards.comms.run(lambda _, data, rows: (host(data), rows), shards, shards.positions)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("kind", ["numpy", "dask", "unknown chunks", "fewer rows", "no rows"])
def test_arrays(session, backend, kind):
    comms, lazy = session(1, 3, backend), da.from_array(X, chunks=(4, 1))
    data, expected = {
        "numpy": (X, X),
        "dask": (lazy, X),
        "unknown chunks": (lazy[lazy[:, 0] > 13], X[7:]),
        "fewer rows": (X[:2], X[:2]),
        "no rows": (lazy[:0], X[:0]),
    }[kind]
    shards = comms.distribute(data)
    assert (shards.shape, sum(shards.counts)) == (expected.shape, len(expected))
    assert comms.run(lambda handle, x: type(x) is handle.xp.ndarray, shards) == [True] * 3
    for (rows, positions), count in zip(parts(shards), shards.counts, strict=True):
        assert len(rows) == count
        np.testing.assert_array_equal(rows, expected[positions], strict=True)
    doubled = comms.collect(comms.submit(lambda _, x: 2 * x, shards), like=shards).to_dask()
    np.testing.assert_array_equal(doubled.compute(), 2 * expected, strict=True)
    np.testing.assert_array_equal(shards.to_dask().compute(), expected, strict=True)
    if kind == "dask":
        assert doubled.chunks == (lazy.chunks[0], (2,))


@pytest.mark.parametrize("partitions", [None, 1, 5])
def test_frames(comms, partitions):
    data = FRAME if partitions is None else dd.from_pandas(FRAME, npartitions=partitions)
    expected = FRAME if partitions is None else data.compute()
    shards = comms.distribute(data)
    for rows, positions in parts(shards):
        pd.testing.assert_frame_equal(rows, expected.iloc[positions], check_index_type=False)
    result = comms.collect(comms.submit(lambda _, f: f.n * 2, shards), like=shards).to_dask()
    pd.testing.assert_series_equal(result.compute(), FRAME.n * 2)
    if partitions:
        assert result.divisions == data.divisions
        renumbered = comms.submit(lambda _, f: f.reset_index(drop=True), shards)
        assert not comms.collect(renumbered, like=shards).to_dask().known_divisions


def test_all_ranks_get_one_type(comms):
    results = [np.empty(0), np.ones((2, 3), "int32"), np.ones((1, 3), "float32")]
    shards = comms.collect(comms.submit(lambda handle: results[handle.rank]))
    assert comms.run(lambda _, x: (x.shape[1:], x.dtype), shards) == [((3,), np.float64)] * 3

    def labels(handle):
        return pd.Series(["a", "b"], dtype=pd.CategoricalDtype(["a", "b"][:: (-1) ** handle.rank]))

    shards = comms.collect(comms.submit(labels))
    assert comms.run(lambda _, x: x.cat.codes.tolist(), shards) == [[0, 1]] * 3


def test_sparse_rows(comms):
    shards = comms.distribute(scipy.sparse.coo_matrix(X))
    for rows, positions in parts(shards):
        np.testing.assert_array_equal(rows.toarray(), X[positions])


@pytest.mark.parametrize("y", [X[:, 0], da.from_array(X[:, 0], chunks=10), "shards"], ids=type)
def test_like_puts_the_same_rows_on_the_same_ranks(comms, y):
    xs = comms.distribute(da.from_array(X, chunks=(3, 2)))
    ys = comms.distribute(comms.distribute(X[:, 0]) if isinstance(y, str) else y, like=xs)
    assert comms.run(lambda _, x, y: (x[:, 0] == y).all(), xs, ys) == [True] * 3
    assert comms.distribute(ys, like=xs) is ys


def test_partitions_stay_on_members_and_come_from_others(client, comms):
    first, _, last = comms.worker_addresses
    outsider = max(client.nthreads())
    blocks = [
        da.from_delayed(client.submit(np.full, rows, rows, workers=[worker]), (rows,), int)
        for rows, worker in [(50, last), (40, last), (3, first), (7, outsider)]
    ]
    data = da.concatenate(blocks).persist()
    wait(data)
    holders = client.who_has(futures_of(data))
    shards = comms.distribute(data)
    for key, length in zip(data.__dask_keys__(), data.chunks[0], strict=True):
        members = set(holders[key]) & set(comms.worker_addresses)
        (rank,) = [rank for rank, (rows, _) in enumerate(parts(shards)) if length in rows]
        assert not members or comms.worker_addresses[rank] in members


def test_rows_are_read_only_and_unaffected_by_their_source(comms):
    source = X.copy()
    shards = comms.distribute(source)
    source[:] = 0
    with pytest.raises(ValueError, match="read-only"):
        comms.run(lambda _, x: x.fill(0), shards)
    np.testing.assert_array_equal(shards.to_dask().compute(), X)


def holds(handle, key):
    return key in running_member.get().shards


def test_freeing(comms):
    def held(key):
        return comms.run(holds, key)

    closed, dropped = comms.distribute(X), comms.distribute(X)
    keys = closed._key, dropped._key
    copy = pickle.loads(pickle.dumps(dropped))
    assert comms.run(lambda _, x: len(x), copy) == dropped.counts
    del copy
    assert held(keys[1]) == [True] * 3
    futures = comms.submit(lambda _, a, b: len(a) + len(b), closed, dropped)
    closed.close()
    del dropped
    assert comms.client.gather(futures) == [16, 16, 14]
    with pytest.raises(ValueError, match="closed"):
        comms.run(id, closed)
    until(lambda: gc.collect() >= 0 and held(keys[0]) == held(keys[1]) == [False] * 3)


def test_computed_frames_are_not_kept(client, comms):
    futures = comms.submit(lambda handle: FRAME)
    keys = {future.key for future in futures}
    assert len(comms.collect(futures).to_dask().compute()) == 3 * len(FRAME)
    del futures
    until(lambda: gc.collect() >= 0 and not keys & set(client.futures))


def test_what_was_aligned_stays_so_through_recoveries(bare, start):
    comms = start(workers=[0, 1])
    where = comms.worker_addresses
    blocks = [bare.submit(np.arange, 2 * i, 2 * i + 2, workers=[where[i % 2]]) for i in range(4)]
    wait(blocks)
    xs = comms.distribute(da.concatenate([da.from_delayed(b, (2,), int) for b in blocks]))
    positions, results = xs.positions, comms.submit(lambda _, x: 10 * x, xs)
    copy = pickle.loads(pickle.dumps(xs))
    assert comms.run(lambda _, x: x.tolist(), xs) == [[0, 1, 4, 5], [2, 3, 6, 7]]

    comms.recover([0, 1, 2])
    ys = comms.distribute(da.arange(8, chunks=3), like=xs)
    with pytest.raises(ValueError, match="2 entries for 3 ranks"):
        comms.collect(results, like=xs)
    with pytest.raises(CommsError, match="this copy of Shards"):
        comms.run(id, copy)

    comms.recover([0, 1])
    collected = bare.compute(comms.collect(results, like=xs).to_dask())
    assert collected.result().tolist() == list(range(0, 80, 10))
    for x, y, numbers in comms.run(lambda _, *args: args, xs, ys, positions):
        assert x.tolist() == y.tolist() == numbers.tolist()


def read_rows(path, convert):
    return convert(np.load(path))


@pytest.mark.parametrize(
    "convert",
    [np.asarray, scipy.sparse.csr_matrix, lambda x: x.astype(str), lambda x: pd.DataFrame(x)[1]],
    ids=["array", "sparse", "text", "series"],
)
def test_a_source_that_gives_other_rows_is_not_placed_again(start, tmp_path, convert):
    comms, path = start(workers=[0, 1]), tmp_path / "rows.npy"
    data = np.arange(900.0).reshape(-1, 3)
    np.save(path, data)
    part, meta = dask.delayed(read_rows)(path, convert), convert(data[:0])
    is_series = isinstance(meta, pd.Series)
    shards = comms.distribute(
        dd.from_delayed([part], meta) if is_series else da.from_delayed(part, data.shape, meta=meta)
    )
    comms.recover()
    assert sum(comms.run(lambda _, x: x.shape[0], shards)) == 300
    np.save(path, data[::-1])
    comms.recover()
    with pytest.raises(CommsError, match="its source has changed"):
        comms.run(id, shards)


def test_views_say_when_the_rows_are_gone(start):
    comms = start(workers=[0, 1])
    local, lazy = comms.distribute(X), comms.distribute(da.from_array(X, chunks=12))
    comms.recover()
    assert ("lost" in repr(local), "again" in lazy._repr_html_()) == (True, True)
    comms.destroy()
    assert "closed" in repr(lazy)


def test_a_slow_load_shows_progress(comms, capsys, monkeypatch):
    monkeypatch.setattr(progress_bars, "_DELAY_SECONDS", 0.05)
    slow = da.ones(2, chunks=1).map_blocks(lambda x: time.sleep(0.6 * len(x)) or x, dtype=float)
    with dask.config.set({"ccl-session.progress": True}):
        comms.distribute(slow)
    assert "distribute: computing partitions 0/2" in capsys.readouterr().err


def test_results_outlive_their_session(bare, start):
    comms = start()
    result = comms.collect(comms.submit(lambda handle: np.full(handle.rank, handle.rank))).to_dask()
    comms.destroy()
    assert list(bare.compute(result).result()) == [1, 2, 2, 3, 3, 3]


def test_misuse(session, comms):
    shards = comms.distribute(X)
    misuses = [
        (ValueError, "data has 5 rows, but like has 23", lambda: comms.distribute(X[:5], shards)),
        (ValueError, "has 5 rows", lambda: comms.distribute(da.ones(5), shards)),
        (TypeError, "not dict", lambda: comms.distribute({})),
        (TypeError, "like must be Shards", lambda: comms.distribute(X, like=X)),
        (ValueError, "another session", lambda: session(2, 1).run(id, shards)),
        (ValueError, "1 entries for 3 ranks", lambda: comms.collect(comms.submit(id)[:1])),
        (TypeError, "not int", lambda: comms.collect(comms.submit(id))),
        (ZeroDivisionError, None, lambda: comms.collect(comms.submit(lambda _: 1 / 0))),
        (
            ValueError,
            "differ in",
            lambda: comms.collect(comms.submit(lambda h: np.ones((1, h.rank)))),
        ),
        (ValueError, "but like has", lambda: comms.collect(comms.submit(lambda _: X), like=shards)),
    ]
    for error, message, misuse in misuses:
        with pytest.raises(error, match=message):
            misuse()


@pytest.mark.parametrize("other", ["str", pd.CategoricalDtype(pd.Index([1], "int32"))])
def test_partitions_of_types_that_cannot_be_joined(comms, other):
    parts = [pd.DataFrame({"n": 1, "id": pd.Series([1]).astype(t)}) for t in ("category", other)]
    lazy = dd.from_map(lambda i: parts[i], range(2), meta=parts[0], enforce_metadata=False)
    with pytest.raises(TypeError, match=r"cannot be joined: \{'id': .*categories of int64"):
        comms.distribute(lazy)


def test_small_parquet_files_keep_their_partitions_and_divisions(comms, tmp_path):
    dd.from_pandas(FRAME, npartitions=6).to_parquet(tmp_path)
    read = dd.read_parquet(tmp_path, calculate_divisions=True)[["n"]]
    back = comms.distribute(read).to_dask()
    assert back.divisions == read.divisions
    pd.testing.assert_frame_equal(back.loc[12:20].compute(), FRAME[["n"]].loc[12:20])


def test_a_persisted_frame_takes_no_task_for_each_partition(client, session):
    comms, lazy = session(2), dd.from_pandas(FRAME, npartitions=23).persist()
    wait(lazy)
    with get_task_stream(client) as stream:
        shards = comms.distribute(lazy)
    assert 0 < len(stream.data) < 12
    pd.testing.assert_frame_equal(shards.to_dask().compute(), lazy.compute())
    client.cancel(lazy)
    with pytest.raises(CancelledError):
        comms.distribute(lazy)


def test_a_collection_is_distributed_again_while_dask_forgets_it(session):
    """Each call's keys are those that the last one has just released."""
    comms, x = session(2), da.arange(24, chunks=2) + 1
    for _ in range(25):
        assert sum(comms.distribute(x).counts) == 24
