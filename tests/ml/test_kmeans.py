import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from ccl_session import ml
from tests.ml.support import dataset, host, lopsided
from tests.progress import progress_reports


def assert_same_clustering(ours, theirs):
    assert_allclose(ours.cluster_centers_, theirs.cluster_centers_, rtol=1e-9, atol=1e-9)
    assert_array_equal(host(ours.labels_), host(theirs.labels_))
    assert ours.inertia_ == pytest.approx(theirs.inertia_)
    assert ours.n_iter_ == theirs.n_iter_


@pytest.mark.parametrize(("name", "count"), [("digits", 10), ("wine", 3)])
def test_matches_scikit_learn_from_the_same_centres(layout, name, count):
    X, _ = dataset(name)
    theirs = cluster.KMeans(count, init=X[:count]).fit(X)
    data = layout.spread(X)
    ours = ml.KMeans(count, init=X[:count], comms=layout.comms).fit(data)
    assert_same_clustering(ours, theirs)
    assert_array_equal(host(ours.predict(data)), theirs.labels_)
    assert_allclose(host(ours.transform(data)), theirs.transform(X), atol=1e-6)
    assert ours.score(data) == pytest.approx(theirs.score(X))


@pytest.mark.parametrize("limits", [{"max_iter": 2}, {"tol": 0.05}, {"tol": 0}])
def test_weights_and_stopping_rules_match_scikit_learn(grid, limits):
    X, _ = dataset("breast_cancer")
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    with threadpool_limits(1):  # With many threads, its number of steps varies from run to run.
        theirs = cluster.KMeans(4, init=X[:4], **limits).fit(X, sample_weight=weights)
    ours = ml.KMeans(4, init=X[:4], comms=grid, **limits).fit(X, sample_weight=weights)
    assert_same_clustering(ours, theirs)
    assert ours.score(X, sample_weight=weights) == pytest.approx(-theirs.inertia_)


def test_an_empty_cluster_takes_the_farthest_row(grid):
    X, _ = dataset("wine")
    start = np.vstack([X[:3], np.full(X.shape[1], 1e5)])
    ours = ml.KMeans(4, init=start, comms=grid).fit(lopsided(grid, X))
    assert_same_clustering(ours, cluster.KMeans(4, init=start).fit(X))


@pytest.mark.cluster  # With threads, a warning on a rank would pass for one on the client.
@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_too_few_distinct_rows_warn(comms, init):
    X = np.repeat([[0.1, 0.7], [5.3, 1.9]], 30, axis=0)
    with pytest.warns(ConvergenceWarning, match="Only 2 of n_clusters=4"):
        model = ml.KMeans(4, init=init, n_init=1, random_state=0, comms=comms).fit(X)
    assert_allclose(model.cluster_centers_[model.labels_], X)
    assert model.n_iter_ < 10


@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_one_seed_gives_one_result_on_any_ranks(grid, session, init):
    X, _ = dataset("wine")

    def fit(comms, data, seed):
        return ml.KMeans(5, init=init, n_init=2, random_state=seed, comms=comms).fit(data)

    alone = fit(session(1), X, 7)
    assert_same_clustering(fit(grid, lopsided(grid, X), 7), alone)
    assert not np.allclose(fit(session(1), X, 8).cluster_centers_, alone.cluster_centers_)


def test_the_default_start_finds_small_far_clusters(comms):
    sizes = [2000] + [10] * 19
    X, truth = make_blobs(sizes, n_features=8, center_box=(-100, 100), random_state=0)
    for seed in range(3):
        labels = ml.KMeans(20, random_state=seed, comms=comms).fit_predict(X)
        assert adjusted_rand_score(truth, labels) == 1


@pytest.mark.parametrize(("scale", "weight"), [(1e-160, 1), (1e150, 1), (1, 1e-300), (1, 1e300)])
def test_the_default_start_works_at_any_scale(grid, scale, weight):
    X, truth = make_blobs(100, centers=9 * np.eye(4), cluster_std=0.1, random_state=0)
    model = ml.KMeans(4, random_state=0, comms=grid).fit(X * scale, sample_weight=weight)
    assert adjusted_rand_score(truth, model.labels_) == 1


def test_more_runs_find_less_inertia(comms):
    X, _ = dataset("wine")
    models = [ml.KMeans(8, init="random", n_init=n, random_state=0, comms=comms) for n in (1, 10)]
    assert models[1].fit(X).inertia_ < models[0].fit(X).inertia_


@pytest.mark.parametrize("init", ["k-means||", "random"])
def test_rows_of_zero_weight_never_become_centres(comms, init):
    X = np.vstack([dataset("iris")[0], np.full((150, 4), 1e3)])
    model = ml.KMeans(5, init=init, n_init=1, max_iter=1, random_state=0, comms=comms)
    assert model.fit(X, sample_weight=X[:, 0] < 100).cluster_centers_.max() < 10


def test_float32_far_from_the_origin(grid):
    X, truth = make_blobs(3000, n_features=5, centers=4, cluster_std=0.5, random_state=1)
    X = (X + 1e6).astype(np.float32)
    model = ml.KMeans(4, random_state=0, comms=grid).fit(X)
    means = [X[model.labels_ == label].mean(axis=0, dtype=float) for label in range(4)]
    assert adjusted_rand_score(truth, model.labels_) == 1
    assert model.cluster_centers_.dtype == np.float32
    assert_array_equal(model.cluster_centers_, np.float32(means))
    assert_array_equal(model.predict(X), model.labels_)


@pytest.mark.cluster  # tracemalloc sees the whole process.
def test_memory_stays_far_below_rows_times_clusters(session):
    comms, X = session(1), np.random.default_rng(0).random((100_000, 16), np.float32)
    shards = comms.distribute(X)
    ml.KMeans(2, max_iter=1, comms=comms).fit(X[:50])  # imports aren't the fit's memory
    comms.run(lambda handle: tracemalloc.start())
    try:
        ml.KMeans(400, init=X[:400], max_iter=2, comms=comms).fit(shards)
        [(_, peak)] = comms.run(lambda handle: tracemalloc.get_traced_memory())
    finally:
        comms.run(lambda handle: tracemalloc.stop())
    assert peak < X.nbytes


def test_progress_goes_on_from_run_to_run(comms):
    X, _ = dataset("digits")
    model = ml.KMeans(10, n_init=3, max_iter=2, random_state=0, comms=comms)
    reports = progress_reports(comms, "ccl_session.ml._kmeans.lloyd", lambda: model.fit(X))
    assert reports == [(done, 6) for done in range(1, 7)]
