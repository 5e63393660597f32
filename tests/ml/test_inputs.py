"""Kinds of input and output, and bad data."""

import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from ccl_session import Shards, ml
from tests.ml.support import (
    ESTIMATORS,
    answer,
    communicators_created,
    dataset,
    host,
    make,
    pinned,
)

X, y = dataset("iris")
FRAME = pd.DataFrame(X, columns=list("abcd"), index=np.arange(len(X)) * 2 + 5)


@pytest.mark.cluster
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_dask_frame_gives_a_frame_with_its_index_and_partitions(grid, name):
    table = dd.from_pandas(FRAME, npartitions=6)
    result = answer(make(name, grid).fit(table, da.from_array(y, chunks=37)), table)
    expected = answer(make(name, grid).fit(FRAME, y), FRAME)
    assert result.map_partitions(len).compute().tolist() == [25] * 6
    assert expected.index.equals(FRAME.index)
    pd.testing.assert_frame_equal(pd.DataFrame(result.compute()), pd.DataFrame(expected), atol=1e-5)


@pytest.mark.cluster
def test_outputs_are_of_the_kind_of_the_input(grid):
    model = ml.KMeans(3, init=X[::50], comms=grid)
    expected = model.fit(X).labels_
    assert isinstance(expected, np.ndarray)

    chunked = da.from_array(X, chunks=((7, 0, 100, 43), (3, 1)))
    assert model.fit(chunked).labels_.chunks == ((7, 0, 100, 43),)
    assert model.transform(chunked).chunks == ((7, 0, 100, 43), (3,))
    assert_array_equal(model.labels_.compute(), expected)

    shards = grid.distribute(chunked)
    for result in (model.fit(shards).labels_, model.predict(shards)):
        assert isinstance(result, Shards)
        assert result.counts == shards.counts
        assert_array_equal(host(result), expected)


@pytest.mark.cluster
@pytest.mark.parametrize("name", ["KMeans", "LogisticRegression", "Ridge", "NearestNeighbors"])
def test_dask_input_works_without_a_session(comms, name):
    model = pickle.loads(pickle.dumps(make(name, comms).fit(X, y)))
    for data in (da.from_array(X, chunks=(40, 3)), dd.from_array(X, chunksize=40)):
        assert_allclose(host(answer(model, data)), answer(model, X))
        if hasattr(model, "score"):
            assert model.score(data, comms.distribute(y)) == pytest.approx(model.score(X, y))


@pytest.mark.cluster
def test_set_output_never_collects_a_distributed_result(comms):
    model = ml.PCA(2, comms=comms).set_output(transform="pandas")
    assert list(model.fit_transform(X).columns) == ["pca0", "pca1"]
    assert isinstance(model.transform(da.from_array(X)), da.Array)
    assert isinstance(model.fit_transform(comms.distribute(X)), Shards)


@pytest.mark.cluster
def test_unknown_and_different_chunks(comms):
    keep = X[:, 0] > 5.5  # which leaves some partitions nearly empty
    data = da.from_array(X, chunks=(20, 4))[da.from_array(keep, chunks=20)]
    target = da.from_array(y, chunks=45)[da.from_array(keep, chunks=45)]
    ours = ml.Ridge(comms=comms).fit(data, target, sample_weight=target + 1)
    expected = ml.Ridge(comms=comms).fit(X[keep], y[keep], sample_weight=y[keep] + 1)
    assert_allclose(ours.predict(data).compute(), expected.predict(X[keep]))


@pytest.mark.parametrize("name", ["Ridge", "LogisticRegression"])
def test_a_score_of_unknown_chunks_without_a_session(comms, name):
    model, keep = make(name, comms).fit(X, y).set_params(comms=None), X[:, 0] > 5.5
    data, target = (da.from_array(each, chunks=40)[da.from_array(keep, 40)] for each in (X, y))
    expected = model.score(X[keep], y[keep], y[keep] + 1)
    assert model.score(data, target, target + 1) == pytest.approx(expected)


@pytest.mark.cluster
def test_sparse_chunks_that_dask_takes_for_dense_are_not_misread(comms):
    parts = (dask.delayed(scipy.sparse.csr_array)(part) for part in np.split(X, 3))
    data = da.concatenate([da.from_delayed(part, (50, 4), float) for part in parts])
    with pytest.raises(ValueError, match="X has sparse partitions"):
        make("StandardScaler", comms).fit(data)
    ours, expected = (make("TruncatedSVD", comms).fit(each).components_ for each in (data, X))
    assert_allclose(ours, expected)


@pytest.mark.cluster
def test_other_dask_objects(comms):
    index = dd.from_pandas(FRAME.set_axis(y), npartitions=2).index
    assert make("LogisticRegression", comms).fit(X, index).classes_.tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="an array or a frame, not a Delayed"):
        make("PCA", comms).fit(dask.delayed(X))


@pytest.mark.parametrize("name", ["StandardScaler", "PCA"])
def test_inverse_transform_refuses_reordered_columns(comms, name):
    model = make(name, comms).fit(FRAME)
    with pytest.raises(ValueError, match="columns in the order"):
        model.inverse_transform(model.transform(FRAME).iloc[:, ::-1])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_integers_are_read_as_float64(grid, name):
    whole = (X * 10).astype(np.uint8)
    ours, expected = (answer(make(name, grid).fit(x, y), x) for x in (whole, whole.astype(float)))
    assert_allclose(ours, expected, atol=1e-8, strict=True)


@pytest.mark.cluster
def test_frames_of_mixed_and_nullable_columns(comms):
    frame = FRAME.assign(a=FRAME["a"] > 5, b=FRAME["b"].round().astype("Int64"))
    model = ml.StandardScaler(comms=comms).fit(dd.from_pandas(frame, npartitions=3))
    assert_allclose(model.mean_, frame.astype(float).mean())
    with pytest.raises(ValueError, match="feature names should match"):
        model.transform(dd.from_pandas(frame[list("dcba")], npartitions=3))
    frame.iloc[140, 1] = pd.NA
    with pytest.raises(ValueError, match="X contains NaN"):
        model.fit(dd.from_pandas(frame, npartitions=3))
    with pytest.raises(ValueError, match=r"must hold numbers.*'e'"):
        model.fit(dd.from_pandas(FRAME.assign(e="text"), npartitions=3))


def spoiled(comms, data, part):
    """``data`` in three partitions, with ``part`` in place of the one on rank 2."""
    parts = np.split(data, 3)
    return pinned(comms, [parts[0], part, parts[2]], [0, 2, 3], [each.shape for each in parts])


@pytest.mark.cluster
@pytest.mark.parametrize("name", ESTIMATORS)
def test_bad_data_on_one_rank_is_one_error_and_no_rebuild(grid, name):
    before = communicators_created(grid)
    nan = f"X contains NaN.*rank {1 if name == 'NMF' else 2}"  # NMF has it in block (0, 1).
    for value, message in [(np.nan, nan), (np.inf, "X contains infinity")]:
        part = X[50:100].copy()
        part[17, 3] = value
        with pytest.raises(ValueError, match=message):
            make(name, grid).fit(spoiled(grid, X, part), y)
    assert communicators_created(grid) == before


@pytest.mark.cluster
def test_other_faults_need_no_rebuild_either(grid):
    before, good, real = communicators_created(grid), spoiled(grid, X, X[50:100]), y.astype(float)
    ridge, logistic = ml.Ridge(comms=grid), ml.LogisticRegression(comms=grid)

    def bad(value):
        return spoiled(grid, real, np.full(50, value))

    for fit, arguments, message in [
        (ridge.fit, (spoiled(grid, X, X[50:100, :3]), y), "columns|shape"),
        (ridge.fit, (good, y[:-1]), "150 and 149"),
        (ridge.fit, (good, da.from_array(y[:-1], chunks=30)), "y does not line up with X"),
        (ridge.fit, (good, bad(np.nan)), "y contains NaN"),
        (ridge.fit, (good, y, bad(-1.0)), "Negative values.*sample_weight"),
        (ridge.fit, (good, y, np.zeros(150)), "sample_weight is zero for all rows"),
        (ridge.fit, (good[:0], y[:0]), "n_samples=0"),
        (logistic.fit, (good, bad(np.nan)), "y contains NaN"),
        (logistic.fit, (good, bad(0.5)), "continuous"),
        (logistic.fit, (good, np.array([1] * 100 + ["a"] * 50, object)), "can't be sorted"),
        (logistic.fit, (good, np.ones(150)), "at least 2 classes"),
        (
            ml.LogisticRegression(fit_intercept=False, comms=grid).fit,
            (X * 0 + 2.0**600, y),
            "large",
        ),
        (ml.KMeans(151, comms=grid).fit, (good,), "n_samples=150, but n_clusters=151"),
        (ml.KMeans(2, comms=grid).fit, ((good * 1e30).astype("f4"),), "overflow float32"),
        (ml.NMF(2, comms=grid).fit, (spoiled(grid, X, -X[:50]),), "Negative values"),
        (make("Ridge", grid).fit(X, y).predict, (good + bad(np.inf)[:, None],), "infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(*arguments)
    assert communicators_created(grid) == before


def test_a_failed_fit_leaves_the_model_as_it_was(comms):
    model = ml.PCA(3, comms=comms).fit(X)
    expected = model.transform(X)
    with pytest.raises(ValueError, match="n_components=3"):
        model.fit(X[:, :2])
    assert_array_equal(model.transform(X), expected)


@pytest.mark.parametrize(
    ("name", "parameter", "value"),
    [
        ("KMeans", "n_clusters", 0),
        ("KMeans", "init", "best"),
        ("KMeans", "init", np.ones((3, 5))),
        ("KMeans", "tol", np.nan),
        ("PCA", "n_components", 1.5),
        ("TruncatedSVD", "n_components", 5),
        ("StandardScaler", "with_mean", "no"),
        ("Ridge", "alpha", -1),
        ("Ridge", "alpha", [1, 2]),
        ("LogisticRegression", "C", 0),
        ("LogisticRegression", "class_weight", {"0": 2}),
        ("NearestNeighbors", "metric", "hamming"),
        ("NMF", "l1_ratio", 2),
        ("NMF", "init", "custom"),
    ],
)
def test_bad_parameters_are_named(comms, name, parameter, value):
    with pytest.raises(ValueError, match=parameter):
        make(name, comms).set_params(**{parameter: value}).fit(X, y)
