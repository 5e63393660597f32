import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors

from ccl_session import ml
from ccl_session.ml import _neighbors_search
from tests.ml.support import dataset, host

X, y = dataset("wine")
LABELS = np.array(["c", "a", "b"])[y]


def test_the_classifier_matches_scikit_learn(layout):
    ours = ml.KNeighborsClassifier(4, comms=layout.comms).fit(layout.spread(X), LABELS)
    theirs, queries = neighbors.KNeighborsClassifier(4).fit(X, LABELS), X * 1.01
    data = layout.spread(queries)
    assert_array_equal(host(ours.predict(data)), theirs.predict(queries))
    assert_allclose(host(ours.predict_proba(data)), theirs.predict_proba(queries))
    assert ours.score(data, LABELS, y + 1) == pytest.approx(theirs.score(queries, LABELS, y + 1))


@pytest.mark.parametrize(
    "options",
    [{}, {"weights": "distance", "p": 1}, {"weights": np.exp, "metric": "cosine"}],
    ids=str,
)
@pytest.mark.parametrize("targets", [X[:, 0], X[:, :2]], ids=["one", "two"])
def test_the_regressor_matches_scikit_learn(grid, options, targets):
    ours = ml.KNeighborsRegressor(**options, comms=grid).fit(X, targets)
    theirs = neighbors.KNeighborsRegressor(**options).fit(X, targets)
    queries = np.concatenate([X[:9], X * 1.0123])
    assert_allclose(ours.predict(queries), theirs.predict(queries), strict=True)
    assert ours.score(X * 1.0123, targets) == pytest.approx(theirs.score(X * 1.0123, targets))


def test_frames_with_and_without_a_session(comms):
    frame = pd.DataFrame(X).add_prefix("x")
    table = dd.from_pandas(frame, npartitions=3)
    model = ml.KNeighborsClassifier(comms=comms).fit(table, dd.from_array(LABELS))
    expected = neighbors.KNeighborsClassifier().fit(X, LABELS).predict_proba(X)
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert list(each.predict_proba(table).columns) == ["a", "b", "c"]
        assert_allclose(each.predict_proba(table).compute(), expected)
        assert_allclose(each.predict_proba(frame)[:, 1], expected[:, 1])


def test_sparse_and_dense_rows_can_be_mixed(grid):
    sparse = scipy.sparse.csr_array(X)
    expected = ml.NearestNeighbors(comms=grid).fit(X).kneighbors(X)
    for index, queries in [(sparse, X), (X, sparse)]:
        model = ml.NearestNeighbors(comms=grid).fit(index)
        assert_allclose(model.kneighbors(queries), expected)
        assert_allclose(pickle.loads(pickle.dumps(model)).kneighbors(queries), expected)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_the_tree_breaks_ties_as_brute_force_does(comms, monkeypatch, metric):
    points = np.random.default_rng(0).integers(9, size=(500, 3))
    model = ml.NearestNeighbors(metric=metric, comms=comms).fit(points)
    by_tree = model.kneighbors()
    monkeypatch.setattr(_neighbors_search, "TREE_COLUMNS", 0)
    assert_array_equal(by_tree, model.kneighbors())


def test_bad_arguments_are_named(comms):
    for options, target, message in [
        ({"p": 3}, y, "p must be 1 or 2"),
        ({"weights": "near"}, y, "weights"),
        ({"weights": np.zeros_like}, y, "no row sums to zero"),
        ({}, y[1:], "178 and 177"),
        ({}, y + 0.5, "continuous"),
    ]:
        with pytest.raises(ValueError, match=message):
            ml.KNeighborsClassifier(**options, comms=comms).fit(X, target).predict(X)
