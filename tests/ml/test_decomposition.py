import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition, preprocessing

from ccl_session import ml
from ccl_session.ml._svd import choose_solver
from tests.ml.support import dataset, host, lopsided

SPECTRUM = "components_", "singular_values_", "explained_variance_", "explained_variance_ratio_"


def assert_same(ours, theirs, names, tolerance=1e-8):
    for name in names:
        expected = getattr(theirs, name)
        assert_allclose(getattr(ours, name), expected, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_same_round_trip(ours, theirs, data, X):
    result, expected = ours.transform(data), theirs.transform(X)
    assert_allclose(host(result), expected, atol=1e-7)
    assert_allclose(
        host(ours.inverse_transform(result)), theirs.inverse_transform(expected), atol=1e-7
    )


def test_scaler_matches_scikit_learn(layout):
    X, y = dataset("digits")  # some of its columns are constant
    data = layout.spread(X)
    ours = ml.StandardScaler(comms=layout.comms).fit(data, sample_weight=y)
    theirs = preprocessing.StandardScaler().fit(X, sample_weight=y)
    assert_same(ours, theirs, ["mean_", "var_", "scale_", "n_samples_seen_"])
    assert_same_round_trip(ours, theirs, data, X)


@pytest.mark.parametrize("options", [{"with_mean": False}, {"with_std": False}])
def test_scaler_can_skip_either_step(comms, options):
    X, _ = dataset("wine")
    ours, theirs = (
        ml.StandardScaler(**options, comms=comms),
        preprocessing.StandardScaler(**options),
    )
    assert_same_round_trip(ours.fit(X), theirs.fit(X), X, X)


def test_pca_matches_scikit_learn(layout):
    X, _ = dataset("digits")
    data = layout.spread(X)
    ours = ml.PCA(12, whiten=True, comms=layout.comms).fit(data)
    theirs = decomposition.PCA(12, whiten=True, svd_solver="full").fit(X)
    assert_same(ours, theirs, [*SPECTRUM, "mean_", "noise_variance_", "n_samples_"])
    assert_same_round_trip(ours, theirs, data, X)


@pytest.mark.parametrize("wanted", [None, 0.999, 3])
def test_pca_counts_and_likelihoods_match_scikit_learn(grid, wanted):
    X, _ = dataset("wine")
    ours = ml.PCA(wanted, comms=grid).fit(X)
    theirs = decomposition.PCA(wanted, svd_solver="full").fit(X)
    assert_same(ours, theirs, [*SPECTRUM, "n_components_", "noise_variance_"])
    assert_allclose(ours.score_samples(X), theirs.score_samples(X))
    assert ours.score(lopsided(grid, X)) == pytest.approx(theirs.score(X))


def test_pca_of_fewer_rows_than_columns(comms):
    X = dataset("digits")[0][:7]
    ours, theirs = ml.PCA(comms=comms).fit(X), decomposition.PCA().fit(X)
    assert_same(ours, theirs, SPECTRUM[1:])
    assert_allclose(ours.components_[:6], theirs.components_[:6], atol=1e-9)
    assert_allclose(ours.components_ @ ours.components_.T, np.eye(7), atol=1e-12)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_truncated_svd_matches_scikit_learn(layout, kind):
    X, _ = dataset("digits")
    data = layout.spread(kind(X))
    ours = ml.TruncatedSVD(6, comms=layout.comms).fit(data)
    theirs = decomposition.TruncatedSVD(6, algorithm="arpack").fit(X)
    assert_same(ours, theirs, SPECTRUM)
    assert_same_round_trip(ours, theirs, data, X)


def test_randomized_solvers_approach_the_exact_ones(grid):
    X, _ = dataset("digits")
    sampled = ml.PCA(4, svd_solver="randomized", iterated_power=12, random_state=0, comms=grid)
    exact = decomposition.PCA(4, svd_solver="full").fit(X)
    assert_same(sampled.fit(lopsided(grid, X)), exact, [*SPECTRUM, "noise_variance_"], 1e-6)


def test_a_wide_sparse_matrix(grid):
    X, _ = dataset("digits")
    columns = np.arange(64) * 300
    wide = scipy.sparse.csr_array(X)
    wide = scipy.sparse.csr_array((wide.data, columns[wide.indices], wide.indptr), (len(X), 20_000))
    ours = ml.TruncatedSVD(2, n_iter=8, random_state=0, comms=grid).fit(wide)
    theirs = decomposition.TruncatedSVD(2, algorithm="arpack").fit(X)
    assert_same(ours, theirs, SPECTRUM[1:], 1e-5)
    assert_allclose(ours.components_[:, columns], theirs.components_, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "sampled"),
    [((10**6, 1000), False), ((400, 5000), False), ((600, 5000), True), ((400, 2**20), True)],
)
def test_auto_samples_where_the_exact_factor_would_be_large(shape, sampled):
    assert (choose_solver("auto", shape, 10, 5, 0) is not None) == sampled


def test_float32_far_from_the_origin(grid):
    X = (dataset("iris")[0] + 1e5).astype(np.float32)
    for ours, theirs in [
        (ml.PCA(comms=grid), decomposition.PCA(svd_solver="full")),
        (ml.StandardScaler(comms=grid), preprocessing.StandardScaler()),
    ]:
        result = ours.fit_transform(X)
        assert result.dtype == np.float32
        assert_allclose(result, theirs.fit_transform(X.astype(float)), atol=1e-5)


def test_a_constant_column_is_scaled_to_exactly_zero(comms):
    X = np.column_stack([np.full(1001, 1e8 / 3), np.arange(1001.0)])
    assert_array_equal(ml.StandardScaler(comms=comms).fit_transform(X)[:, 0], 0)


def test_small_singular_values_survive(grid):
    rng, values = np.random.default_rng(0), np.logspace(0, -11, 6)
    left, right = (np.linalg.qr(rng.standard_normal((n, 6)))[0] for n in (50_000, 6))
    model = ml.TruncatedSVD(6, comms=grid).fit(left * values @ right)
    assert_allclose(model.singular_values_, values, rtol=1e-4)


def test_tied_signs_and_null_components_do_not_depend_on_the_ranks(session, comms):
    pair = preprocessing.scale(dataset("wine")[0][:, :2])  # every loading is 0.707 in size
    for X in (pair, dataset("digits")[0]):
        expected = ml.PCA(comms=session(1)).fit(X).components_
        assert_allclose(ml.PCA(comms=session(3)).fit(X).components_, expected, atol=1e-8)
        assert_allclose(
            ml.PCA(comms=comms).fit(lopsided(comms, X)).components_, expected, atol=1e-8
        )
