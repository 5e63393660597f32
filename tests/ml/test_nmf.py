import gc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn import decomposition
from sklearn.exceptions import ConvergenceWarning

from ccl_session import ml
from ccl_session.session.worker.member import running_member
from tests.helpers import until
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


def test_blocks_are_used_where_they_are(grid):
    blocks = grid.distribute(X, layout="blocks")
    options = {"n_components": 3, "init": "custom", "max_iter": 3, "tol": 0}
    ours, _ = assert_same_factors(grid, blocks, options)
    assert_allclose(host(ours.transform(blocks)), ours.transform(X))


@KINDS
@pytest.mark.parametrize("shape", [(9000, 30), (520, 1010)], ids=["exact", "randomized"])
def test_singular_vector_starts_are_the_same_on_any_grid(session, kind, shape):
    rng = np.random.default_rng(0)
    data = kind(rng.random((shape[0], 4)) ** 4 @ rng.random((4, shape[1])) ** 4)
    one, six = (
        ml.NMF(3, max_iter=1, tol=0, random_state=0, comms=session(*grid)).fit_transform(data)
        for grid in [(1, 1), (2, 3)]
    )
    assert_allclose(six, one, atol=1e-8)


def test_values_whose_squares_overflow_are_refused(comms):
    with pytest.raises(ValueError, match="too large"):
        ml.NMF(2, comms=comms).fit(X * 1e200)


def held(handle):
    return len(running_member.get().shards) + len(handle.state)


@pytest.mark.cluster
def test_w_is_of_the_kind_of_x_and_no_block_is_left(session, comms):
    model = ml.NMF(2, max_iter=2, tol=0, comms=comms)
    expected, frame = model.fit_transform(X), dd.from_array(X, chunksize=90)
    gc.collect()
    before = comms.run(held)

    W = model.fit_transform(frame)
    assert (W.divisions, list(W.columns)) == (frame.divisions, ["nmf0", "nmf1"])
    assert_allclose(W.compute(), expected, atol=1e-8)
    W = model.fit_transform(da.from_array(X, chunks=((7, 0, 493), 20)))
    assert W.chunks == ((7, 0, 493), (2,))
    assert_allclose(W.compute(), expected, atol=1e-8)
    shards = comms.distribute(lopsided(comms, X))
    W = model.fit_transform(shards)
    assert W.counts == shards.counts
    assert_allclose(host(W), expected, atol=1e-8)
    assert_allclose(host(model.fit_transform(session(1).distribute(X))), expected, atol=1e-8)

    del W, shards
    until(lambda: gc.collect() >= 0 and all(np.less_equal(comms.run(held), before)))


@pytest.mark.cluster  # With threads, a warning on a rank would pass for one on the client.
def test_running_out_of_steps_warns(comms):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        ml.NMF(3, max_iter=2, comms=comms).fit(X)
