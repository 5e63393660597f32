import gc

import dask.array as da
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.exceptions import ConvergenceWarning

from ccl_session import ml
from tests.ml.support import dataset, host, lopsided

X = dataset("digits")[0][:500]
KINDS = pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array], ids=["dense", "csr"])


def start(count):
    rng = np.random.default_rng(0)
    return {"W": rng.random((len(X), count)), "H": rng.random((count, X.shape[1]))}


def assert_same_factors(comms, data, options, tolerance=1e-8):
    given = start(options["n_components"]) if options.get("init") == "custom" else {}
    ours, theirs = ml.NMF(**options, comms=comms), decomposition.NMF(**options, random_state=0)
    W = host(ours.fit_transform(data, **given))
    assert_allclose(W, theirs.fit_transform(X, **given), atol=tolerance)
    assert_allclose(ours.components_, theirs.components_, atol=tolerance)
    assert ours.reconstruction_err_ == pytest.approx(theirs.reconstruction_err_)
    assert ours.n_iter_ == theirs.n_iter_
    return ours, theirs


@KINDS
def test_matches_scikit_learn_from_the_same_factors(layout, kind):
    options = {"n_components": 6, "init": "custom", "max_iter": 8, "tol": 0}
    assert_same_factors(layout.comms, layout.spread(kind(X)), options)


@pytest.mark.parametrize("solver", ["cd", "mu"])
def test_penalties_and_stopping_match_scikit_learn(grid, solver):
    options = {"n_components": 3, "init": "custom", "solver": solver, "tol": 0.03}
    penalties = {"alpha_W": 0.02, "alpha_H": 0.01, "l1_ratio": 0.3}
    assert_same_factors(grid, lopsided(grid, X), options | penalties)


@pytest.mark.parametrize("init", [None, "nndsvd"])
def test_singular_vector_starts_match_scikit_learn(grid, init):
    # scikit-learn's start comes from an approximate SVD.
    options = {"n_components": 3, "init": init, "max_iter": 5, "tol": 0}
    assert_same_factors(grid, X, options, tolerance=2e-3)


@KINDS
def test_transform_solves_for_the_fitted_components(grid, kind):
    ours = ml.NMF(4, max_iter=5, tol=0, comms=grid).fit(X).set_params(tol=1e-9, max_iter=1000)
    expected = [scipy.optimize.nnls(ours.components_.T, row)[0] for row in X[:80]]
    W = ours.transform(lopsided(grid, kind(X[:80])))
    assert_allclose(host(W), expected, atol=1e-6)
    assert_allclose(host(ours.inverse_transform(W)), expected @ ours.components_, atol=1e-5)


@pytest.mark.parametrize("init", ["random", "nndsvdar"])
def test_one_seed_gives_one_result_on_any_grid(grid, session, init):
    def fit(comms, data):
        return ml.NMF(4, init=init, max_iter=4, tol=0, random_state=3, comms=comms).fit(data)

    expected = fit(session(1), X).components_
    assert_allclose(fit(grid, lopsided(grid, X)).components_, expected, atol=1e-8)
    assert_allclose(fit(session(2, 3), scipy.sparse.coo_array(X)).components_, expected, atol=1e-8)


@KINDS
def test_a_matrix_smaller_than_the_grid(grid, kind):
    model = ml.NMF(1, comms=grid, tol=0, max_iter=2)
    W = model.fit_transform(kind(np.float32([[3]])))
    assert_allclose(W @ model.components_, np.float32([[3]]), rtol=1e-6, strict=True)


@pytest.mark.cluster
def test_sparse_dask_chunks_in_both_directions(comms):
    data = da.from_array(X, chunks=(150, 40)).map_blocks(scipy.sparse.csr_matrix)
    assert_same_factors(comms, data, {"n_components": 2, "init": "custom", "max_iter": 3, "tol": 0})


def blocks(handle):
    return [(id(block), block.shape) for key, block in handle.state.items() if "nmf" in str(key)]


@pytest.mark.cluster
def test_shards_of_another_session_leave_no_block(session, comms):
    ml.NMF(2, max_iter=2, tol=0, comms=comms).fit(session(1).distribute(X))
    gc.collect()
    assert comms.run(blocks) == [[]] * 4


@pytest.mark.cluster
def test_shards_are_cut_into_blocks_once_and_these_go_with_them(comms):
    shards, model = comms.distribute(X), ml.NMF(2, max_iter=2, tol=0, comms=comms)
    first = model.fit(shards).components_
    kept = comms.run(blocks)
    assert [shape for [(_, shape)] in kept] == [(250, 32)] * 4
    assert_allclose(model.fit(shards).components_, first)
    assert comms.run(blocks) == kept
    del shards
    gc.collect()
    assert comms.run(blocks) == [[]] * 4


@pytest.mark.cluster  # With threads, a warning on a rank would pass for one on the client.
def test_running_out_of_steps_warns(comms):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        ml.NMF(3, max_iter=2, comms=comms).fit(X)
