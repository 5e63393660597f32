"""Estimators among scikit-learn's tools, all on one session."""

import copy
import uuid

import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition, linear_model, preprocessing
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from ccl_session import Comms, SessionClosedError, Shards, graph, ml
from tests.ml.support import (
    ESTIMATORS,
    answer,
    communicators_created,
    dataset,
    host,
    lopsided,
    make,
)

pytestmark = pytest.mark.cluster
X, y = dataset("iris")


@pytest.fixture
def own(client):
    """A session that the test may end."""
    with Comms(client, backend="tcp").init(sorted(client.nthreads())[:2]) as comms:
        yield comms


def test_a_grid_search_and_pagerank_build_nothing(own):
    X, y = dataset("diabetes")
    alphas = {"ridge__alpha": [0.1, 10, 100, 1000]}
    ours = make_pipeline(ml.StandardScaler(comms=own), ml.Ridge(comms=own))
    theirs = make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge())
    ours, theirs = (GridSearchCV(each, alphas, cv=5).fit(X, y) for each in (ours, theirs))
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])

    ring = graph.Graph.from_edges(own, pd.DataFrame({"src": [0, 1, 2], "dst": [1, 2, 0]}))
    assert_allclose(graph.pagerank(ring).compute()["pagerank"], 1 / 3, rtol=1e-6)
    assert communicators_created(own) == [3, 3]


def test_a_grid_search_on_dask_arrays_and_from_dask_tasks(comms):
    search = GridSearchCV(ml.Ridge(comms=comms), {"alpha": [1, 100]}, cv=2, error_score="raise")
    expected = search.fit(X, y).cv_results_["mean_test_score"]
    search.fit(da.from_array(X, chunks=40), da.from_array(y, chunks=70))
    assert_allclose(search.cv_results_["mean_test_score"], expected)
    with joblib.parallel_config(backend="dask", client=comms.client):
        assert_allclose(
            search.set_params(n_jobs=2).fit(X, y).cv_results_["mean_test_score"], expected
        )


def test_a_pipeline_passes_shards_along(grid):
    X, y = dataset("diabetes")
    shards = grid.distribute(lopsided(grid, X))
    ours = make_pipeline(ml.StandardScaler(), ml.PCA(4), ml.Ridge())  # the Shards name the session
    theirs = make_pipeline(
        preprocessing.StandardScaler(), decomposition.PCA(4), linear_model.Ridge()
    )
    assert_allclose(host(ours.fit(shards, y).predict(shards)), theirs.fit(X, y).predict(X))


def test_fit_transform_computes_a_lazy_array_once(comms, tmp_path):
    def read(block):
        (tmp_path / uuid.uuid4().hex).touch()
        return block

    data = da.from_array(X, chunks=(50, 4)).map_blocks(read, meta=X[:0])
    result = ml.StandardScaler(comms=comms).fit_transform(data)
    assert_allclose(result.compute(), preprocessing.scale(X), atol=1e-12)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("kind", ["frame", "array"])
def test_columns_behind_a_random_step_stay_paired(comms, kind):
    table = pd.DataFrame({"x": X[:, 0], "y": 3 * X[:, 0]})
    if kind == "frame":
        shuffled = dd.from_pandas(table, 3).map_partitions(lambda part: part.sample(frac=1))
        x, y = shuffled[["x"]], shuffled["y"]
    else:
        array = da.from_array(table.to_numpy(), chunks=(len(X) // 3, 2))
        shuffled = array.map_blocks(lambda part: np.random.default_rng().permutation(part))
        x, y = shuffled[:, :1], shuffled[:, 1]
    for _ in range(5):  # Each call meets the keys of the one before, while they are being freed.
        model = ml.LinearRegression(comms=comms).fit(x, y)
        assert_allclose(model.coef_, [3])
        for session in (comms, None):
            assert_allclose(model.set_params(comms=session).score(x, y), 1)


def test_clones_and_copies_share_the_session(comms):
    model = ml.KMeans(2, comms=comms).fit(comms.distribute(X))
    assert clone(model).comms is comms
    assert not hasattr(clone(model), "labels_")
    for twin in (copy.copy(model), copy.deepcopy(model)):
        assert twin.comms is comms
        assert_array_equal(host(twin.labels_), host(model.labels_))


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_fit_is_one_job(comms, name):
    shards = comms.distribute(X)
    target = comms.distribute(y, like=shards)
    before = comms.stats()[0]["jobs"]
    make(name, comms).fit(shards, target)
    assert comms.stats()[0]["jobs"] == before + 1


@pytest.mark.parametrize("name", ESTIMATORS)
def test_fitting_needs_a_session(name):
    with pytest.raises(ValueError, match=rf"{name}.fit needs a session: pass comms="):
        make(name, None).fit(X, y)


def test_models_and_results_outlive_the_session(own):
    data = da.from_array(X, chunks=40)
    kmeans = make("KMeans", own).fit(data)
    models = [kmeans, make("NearestNeighbors", own).fit(own.distribute(X))]
    results = [answer(model, data) for model in models]
    own.destroy()
    assert_array_equal(kmeans.labels_.compute(), kmeans.predict(X))
    for model, result in zip(models, results, strict=True):
        assert_allclose(answer(model, X), result.compute())
        assert_allclose(answer(model, data).compute(), result.compute())
    with pytest.raises(SessionClosedError):
        kmeans.fit(X)


def test_neighbours_are_placed_again_after_recover_and_in_another_session(own, comms):
    models = [make("NearestNeighbors", own).fit(data) for data in (X, own.distribute(X))]
    expected = models[0].kneighbors(X)
    own.recover()
    for model in models:
        assert np.array_equal(model.kneighbors(X), expected)
    assert isinstance(models[1].kneighbors()[0], Shards)
    own.destroy()
    for model in models:
        before = comms.stats()[0]["jobs"]
        assert np.array_equal(model.set_params(comms=comms).kneighbors(X), expected)
        assert comms.stats()[0]["jobs"] == before + 1


@pytest.mark.parametrize("route", ["fit", "fit_transform", "pipeline", "search"])
@pytest.mark.parametrize("name", ["KMeans", "NMF", "LogisticRegression"])
def test_a_warning_points_at_the_callers_line(comms, name, route):
    rows, labels = np.tile([[1.0, 2.0], [4.0, 3.0]], (6, 1)), np.tile([0, 1], 6)
    model = make(name, comms).set_params(max_iter=1, tol=1e-12)
    steps = [model, "passthrough"] if hasattr(model, "transform") else [model]
    calls = {
        "fit": model.fit,
        "fit_transform": getattr(model, "fit_transform", model.fit),
        "pipeline": make_pipeline(*steps).fit,
        "search": GridSearchCV(model, {}, cv=2, scoring=lambda *_: 0).fit,
    }
    with pytest.warns(ConvergenceWarning) as caught:
        calls[route](rows, labels)
    assert {warning.filename for warning in caught} == {__file__}


def test_a_warning_about_labels_points_at_the_callers_line(comms):
    rows, labels = dataset("iris")
    pipeline = make_pipeline(make("LogisticRegression", comms))
    with pytest.warns(DataConversionWarning) as caught:
        pipeline.fit(rows, labels[:, None])
    assert [warning.filename for warning in caught] == [__file__]
