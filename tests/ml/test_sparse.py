"""Sparse input gives the results of the same data when it is dense, and is never made dense."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from ccl_session import Shards, ml
from tests.ml.support import answer, lopsided

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def random_rows(length, width, per_row, dtype=np.float64):
    rng = np.random.default_rng(0)
    columns = (rng.random(length * per_row) ** 2 * width).astype(np.int32)
    rows = np.repeat(np.arange(length, dtype=np.int32), per_row)
    X = scipy.sparse.csr_array((rng.random(len(rows)), (rows, columns)), (length, width), dtype)
    X = X.multiply(np.arange(length)[:, None] != 30).tocsr()  # One row is all zeros.
    return X, rng.integers(3, size=length)


def dense(result):
    result = result.to_dask() if isinstance(result, Shards) else result
    result = result.compute() if isinstance(result, da.Array) else result
    return result.toarray() if scipy.sparse.issparse(result) else result


MODELS = [
    ml.LinearRegression(),
    ml.Ridge(),
    ml.Ridge(positive=True),
    ml.Lasso(0.003, tol=1e-12, max_iter=10_000),
    ml.ElasticNet(0.01, tol=1e-12),
    ml.LogisticRegression(tol=1e-8),
    ml.LogisticRegression(l1_ratio=0.5, C=5, tol=1e-8),
    ml.KMeans(3, random_state=0),
    ml.KMeans(3, init="random", n_init=1, random_state=0),
    ml.PCA(2, svd_solver="randomized", random_state=0),
    ml.PCA(2, svd_solver="full"),
    ml.StandardScaler(with_mean=False),
    ml.NearestNeighbors(metric="cosine"),
    ml.NearestNeighbors(metric="manhattan"),
    ml.KNeighborsRegressor(weights="distance"),
]


@pytest.mark.parametrize("width", [12, pytest.param(1100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: "".join(str(model).split()))
def test_sparse_data_gives_the_results_of_dense_data(grid, model, width):
    X, y = random_rows(60, width, 40 if width > 40 else 5)
    data, model = lopsided(grid, X), clone(model).set_params(comms=grid)
    weights = (
        {"sample_weight": 1 + np.arange(60) % 3}
        if has_fit_parameter(model, "sample_weight")
        else {}
    )
    output = getattr(type(model), "predict_proba", answer)
    expected = output(clone(model).fit(X.toarray(), y, **weights), X.toarray())
    model.fit(data, y, **weights)
    assert_allclose(dense(output(model, data)), expected, atol=2e-4)
    assert_allclose(dense(output(model, X)), expected, atol=2e-4)
    if hasattr(model, "score"):
        assert model.score(data, y) == pytest.approx(model.score(X.toarray(), y))
    if isinstance(model, ml.KMeans):
        assert_allclose(model.transform(X), model.transform(X.toarray()), atol=1e-6)
    assert_allclose(dense(output(model.set_params(comms=None), data)), expected, atol=2e-4)


WIDE_MODELS = [
    ml.LinearRegression(),
    ml.Lasso(0.001),
    ml.LogisticRegression(tol=1e-2),
    ml.KMeans(2, random_state=0),
    ml.PCA(1, iterated_power=0),
    ml.NearestNeighbors(),
    ml.DBSCAN(),
    ml.StandardScaler(with_mean=False),
]


@pytest.mark.slow
@pytest.mark.parametrize("model", WIDE_MODELS, ids=lambda model: type(model).__name__)
def test_200_000_columns_take_a_fraction_of_their_dense_size(session, model):
    X, y = random_rows(1000, 200_000, 10, np.float32)
    model = clone(model).set_params(comms=session(1))
    tracemalloc.start()
    try:
        assert answer(model.fit(X, y > 0), X).shape[0] == 1000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1000 * 200_000 * 4 / 4


def test_the_scaler_keeps_sparse_data_sparse(comms):
    X, _ = random_rows(60, 12, 5)
    model = ml.StandardScaler(with_mean=False, comms=comms)
    scaled = model.fit_transform(comms.distribute(X))
    assert scipy.sparse.issparse(scaled.meta)
    assert_allclose(dense(model.inverse_transform(scaled)), X.toarray())
    with pytest.raises(TypeError, match="pass with_mean=False"):
        ml.StandardScaler(comms=comms).fit(X)


def test_pca_refuses_to_find_all_components_of_wide_sparse_data(comms):
    with pytest.raises(ValueError, match="n_components=None needs all components"):
        ml.PCA(comms=comms).fit(random_rows(60, 1100, 5)[0])
