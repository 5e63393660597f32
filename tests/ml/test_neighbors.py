import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import neighbors

from ccl_session import ml
from tests.ml.support import dataset, host, lopsided


def test_matches_scikit_learn(layout):
    X, _ = dataset("breast_cancer")
    ours = ml.NearestNeighbors(comms=layout.comms).fit(layout.spread(X[:400]))
    theirs = neighbors.NearestNeighbors(algorithm="ball_tree").fit(X[:400])
    for queries, given in [(X[300:], layout.spread(X[300:])), (None, None)]:
        (distances, numbers), expected = ours.kneighbors(given), theirs.kneighbors(queries)
        assert_allclose(host(distances), expected[0])
        assert_array_equal(host(numbers), expected[1], strict=True)


@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
def test_other_metrics_match_scikit_learn(grid, metric):
    X = dataset("breast_cancer")[0].copy()
    X[5] = X[500] = 0
    ours = ml.NearestNeighbors(metric=metric, comms=grid).fit(X[100:400])
    theirs = neighbors.NearestNeighbors(metric=metric).fit(X[100:400])
    assert_allclose(ours.kneighbors(X)[0], theirs.kneighbors(X)[0], atol=1e-12)


@pytest.mark.parametrize("offset", [0, 1e7])
def test_ties_go_to_the_earlier_row_even_far_from_the_origin(grid, offset):
    points = np.random.default_rng(0).integers(0, 6, (5000, 3))  # many blocks, many duplicates
    X = (points + offset).astype(np.float32)
    table = cdist(points[:300], points)
    model = ml.NearestNeighbors(40, comms=grid).fit(lopsided(grid, X))
    distances, numbers = model.kneighbors(X[:300])
    assert_array_equal(numbers, np.argsort(table, axis=1, kind="stable")[:, :40])
    assert_allclose(distances, np.sort(table, axis=1)[:, :40], rtol=1e-6)


def test_close_neighbours_in_far_apart_groups(comms):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 4)) * 1e-3 + rng.choice([-1e7, 1e7], (300, 1))
    numbers = ml.NearestNeighbors(comms=comms).fit(X).kneighbors(X, return_distance=False)
    assert_array_equal(numbers, np.argsort(cdist(X, X), axis=1)[:, :5])


def test_a_row_among_its_duplicates_is_not_its_own_neighbour(comms):
    numbers = ml.NearestNeighbors(2, comms=comms).fit(np.ones((5, 2))).kneighbors()[1]
    assert numbers.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]


def test_queries_that_need_several_rounds(comms):
    rng = np.random.default_rng(0)
    X, queries = rng.random((12, 4096), np.float32), rng.random((400, 4096), np.float32)
    model = ml.NearestNeighbors(12, comms=comms).fit(X)
    numbers = model.kneighbors(lopsided(comms, queries), return_distance=False)
    assert_array_equal(host(numbers), np.argsort(cdist(queries, X), axis=1))


def test_more_neighbours_than_rows_are_refused(comms):
    model = ml.NearestNeighbors(4, comms=comms).fit(np.eye(4))
    with pytest.raises(ValueError, match="n_neighbors=5 is more than the 4 rows"):
        model.kneighbors(np.eye(4), 5)
    with pytest.raises(ValueError, match="n_neighbors=4 is more than the 3 rows"):
        model.kneighbors()


@pytest.mark.cluster
def test_the_fitted_shards_may_be_closed(grid):
    X, _ = dataset("wine")
    shards = grid.distribute(lopsided(grid, X.astype(int)))
    model = ml.NearestNeighbors(comms=grid).fit(shards)
    shards.close()
    expected = ml.NearestNeighbors(comms=grid).fit(X.astype(int))
    assert_array_equal(model.kneighbors(X), expected.kneighbors(X))
    assert_array_equal(host(model.kneighbors()[1]), expected.kneighbors()[1])
