import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn import cluster
from sklearn.datasets import make_blobs

from ccl_session import ml
from ccl_session.ml import _dbscan_job, _radius_search
from tests.ml.support import dataset, host


def assert_same_clusters(comms, X, data=None, weights=None, **options):
    ours = ml.DBSCAN(**options, comms=comms).fit(X if data is None else data, sample_weight=weights)
    theirs = cluster.DBSCAN(**options).fit(X, sample_weight=weights)
    assert theirs.labels_.max() > 0
    assert theirs.labels_.min() == -1
    assert_array_equal(host(ours.labels_), theirs.labels_)
    assert_array_equal(ours.core_sample_indices_, theirs.core_sample_indices_)
    return ours


def blobs(width):
    return make_blobs(600, width, centers=5, random_state=0)[0]


@pytest.mark.parametrize(("width", "eps"), [(2, 0.3), (12, 3.2)])
def test_matches_scikit_learn(layout, width, eps):
    X = blobs(width)
    model = assert_same_clusters(layout.comms, X, layout.spread(X), eps=eps)
    assert_array_equal(model.components_, X[model.core_sample_indices_])


@pytest.mark.parametrize(
    ("width", "metric", "eps"),
    [(3, "manhattan", 1), (3, "cosine", 0.002), (12, "manhattan", 9), (12, "cosine", 0.01)],
)
def test_metrics_weights_and_sparse_rows(grid, width, metric, eps):
    X, weights = blobs(width), np.arange(600) % 4 - 0.5
    assert_same_clusters(grid, X, weights=weights, eps=eps, metric=metric)
    model = assert_same_clusters(grid, X, scipy.sparse.csr_array(X), eps=eps, metric=metric)
    opened = pickle.loads(pickle.dumps(model))
    assert_array_equal(opened.components_.toarray(), X[model.core_sample_indices_])


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_crowded_cells_and_halved_batches(comms, monkeypatch, metric):
    monkeypatch.setattr(_dbscan_job, "CROWDED", 3)
    monkeypatch.setattr(_radius_search, "MAX_PAIRS", 100)
    assert_same_clusters(comms, blobs(2), eps=0.4, min_samples=8, metric=metric)


def test_many_tiles(comms, monkeypatch):
    monkeypatch.setattr(_radius_search, "HOST_TILE", (50, 70))
    assert_same_clusters(comms, blobs(12), weights=np.arange(600) % 3, eps=3.2)


def test_rows_exactly_eps_apart_are_neighbours(comms):
    lattice = np.argwhere(np.random.default_rng(0).random((30, 30)) < 0.5) + 1e9
    assert_same_clusters(comms, lattice, eps=1, min_samples=3)
    assert_same_clusters(comms, dataset("digits")[0][:400], eps=20)


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_zero_rows_are_no_neighbours_by_cosine(comms, form):
    X = np.array([[0, 0], [1, 0], [0, 0], [1, 0.01], [0, 0], [0, 1], [0.01, 1]])
    assert_same_clusters(comms, X, form(X), eps=0.1, min_samples=2, metric="cosine")
    alone = ml.DBSCAN(0.1, min_samples=1, metric="cosine", comms=comms).fit(form(X))
    assert alone.labels_.tolist() == [0, 1, 2, 1, 3, 4, 4]


def test_a_long_chain_is_one_cluster(comms):
    X = np.arange(20_000.0)[:, None]
    assert not ml.DBSCAN(1, min_samples=3, comms=comms).fit_predict(X).any()


@pytest.mark.parametrize(("eps", "search"), [(0.6, "TreeSearch"), (1.6, "BruteSearch")])
def test_a_tree_is_used_only_where_it_prunes(comms, monkeypatch, eps, search):
    chosen = set()

    def noting(*args):
        chosen.add(type(found := _radius_search.radius_search(*args)).__name__)
        return found

    monkeypatch.setattr(_dbscan_job, "radius_search", noting)
    X = np.random.default_rng(0).standard_normal((5000, 8))
    X[:10], X[10:20] = 20, -20
    assert_same_clusters(comms, X, eps=eps)
    assert chosen == {search}


def test_equal_rows_do_not_crowd_a_leaf(comms, monkeypatch):
    sizes = []

    class Tree(_radius_search.KDTree):
        def query(self, *args, **kwargs):
            sizes.append(self.n)
            return super().query(*args, **kwargs)

    monkeypatch.setattr(_radius_search, "KDTree", Tree)
    X = np.repeat([[0.0, 0], [0.4, 0], [3, 3], [6, 6], [9, 9]], [500, 500, 500, 5, 4], axis=0)
    assert_same_clusters(comms, X)
    assert max(sizes) == 24


def test_dense_clusters_need_no_list_of_their_pairs(comms, monkeypatch):
    listed, union = [], _dbscan_job._union

    def counting_union(parents, first, second):
        listed.append(len(first))
        union(parents, first, second)

    monkeypatch.setattr(_dbscan_job, "_union", counting_union)
    X = np.random.default_rng(0).random((20_000, 2))
    X[10_000:] += 5
    assert_array_equal(ml.DBSCAN(comms=comms).fit_predict(X), np.arange(20_000) // 10_000)
    assert 0 < sum(listed) < 20 * len(X)  # There are 50 million pairs.


def test_fewer_rows_than_ranks(session):
    model = ml.DBSCAN(min_samples=2, comms=session(2, 2))
    assert model.fit_predict(np.zeros((2, 2))).tolist() == [0, 0]
