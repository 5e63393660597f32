import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls
from sklearn import linear_model

from ccl_session import ml
from tests.ml.support import dataset, host, lopsided
from tests.threads import ThreadComms


def assert_same_fit(ours, theirs, tolerance=1e-8):
    assert_allclose(ours.coef_, theirs.coef_, rtol=tolerance, atol=tolerance, strict=True)
    assert_allclose(ours.intercept_, theirs.intercept_, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_matches_scikit_learn(layout, name):
    X, y = dataset("diabetes")
    data, weights = layout.spread(X), np.arange(len(X)) % 3
    ours = getattr(ml, name)(comms=layout.comms).fit(data, y, weights)
    theirs = getattr(linear_model, name)().fit(X, y, weights)
    assert_same_fit(ours, theirs)
    assert_allclose(host(ours.predict(data)), theirs.predict(X))
    assert ours.score(data, y, weights) == pytest.approx(theirs.score(X, y, weights))


@pytest.mark.parametrize(
    ("name", "options", "targets"),
    [
        ("LinearRegression", {}, 3),
        ("LinearRegression", {}, 1),
        ("LinearRegression", {"fit_intercept": False}, 3),
        ("LinearRegression", {"positive": True}, 3),
        ("Ridge", {}, 1),
        ("Ridge", {"alpha": np.array([0, 10, 1e4])}, 3),
        ("Ridge", {"fit_intercept": False}, 3),
    ],
)
def test_options_and_several_targets_match_scikit_learn(grid, name, options, targets):
    X, y = dataset("linnerud")
    ours = getattr(ml, name)(**options, comms=grid).fit(X, y[:, :targets])
    theirs = getattr(linear_model, name)(**options).fit(X, y[:, :targets])
    assert_same_fit(ours, theirs)
    assert_allclose(ours.predict(X), theirs.predict(X), strict=True)


def test_positive_ridge_matches_scikit_learn(comms):
    X, y = dataset("diabetes")
    theirs = linear_model.Ridge(positive=True, tol=1e-14).fit(X, y)
    assert_same_fit(ml.Ridge(positive=True, comms=comms).fit(X, y), theirs, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-3)])
def test_collinear_columns_get_the_shortest_solution(grid, dtype, tolerance):
    X, y = dataset("diabetes")
    X = np.column_stack([X, X[:, 0] + X[:, 1], 3 * X[:, 2], np.full(len(X), 0.1)]) + 10
    ours = ml.LinearRegression(comms=grid).fit(lopsided(grid, X.astype(dtype)), y)
    expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean(), rcond=1e-9)[0]
    assert ours.rank_ == 10
    assert_allclose(ours.coef_, expected, rtol=tolerance, atol=tolerance)


def test_fewer_rows_than_columns(comms):
    X, y = (each[:9] for each in dataset("digits"))
    ours, theirs = (
        ml.LinearRegression(comms=comms).fit(X, y),
        linear_model.LinearRegression().fit(X, y),
    )
    assert_same_fit(ours, theirs)
    assert ours.rank_ == theirs.rank_
    assert_allclose(ours.singular_, theirs.singular_, atol=1e-9)


def test_ill_conditioned_columns_of_any_scale(grid):
    powers = np.vander(np.linspace(0, 1, 400), 12, increasing=True)[:, 1:]  # condition 1e8
    units = np.logspace(-9, 9, 11)
    model = ml.LinearRegression(comms=grid).fit(powers * units, powers.sum(axis=1) + 4)
    assert_allclose(model.coef_ * units, 1, rtol=1e-6)


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_float32_far_from_the_origin(grid, name):
    X, y = dataset("diabetes")
    X = (X * 100 + 1e6).astype(np.float32)
    ours = getattr(ml, name)(comms=grid).fit(X, y)
    theirs = getattr(linear_model, name)().fit(X.astype(float), y)
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-7)
    assert_allclose(ours.predict(X), theirs.predict(X.astype(float)), rtol=1e-6)


@pytest.mark.parametrize(("length", "width", "targets"), [(2, 1, 1), (5, 4, 1), (20, 3, 30)])
@pytest.mark.parametrize("name", ["LinearRegression", "Ridge"])
def test_no_more_rows_than_columns_and_targets_together(comms, name, length, width, targets):
    rng = np.random.default_rng(0)
    X, y = rng.random((length, width)), rng.random((length, targets))
    ours = getattr(ml, name)(fit_intercept=False, comms=comms).fit(X, y)
    assert_same_fit(ours, getattr(linear_model, name)(fit_intercept=False).fit(X, y))


@pytest.mark.parametrize("shape", [(30, 80), (80, 30), (1, 3), (5, 1)])
@pytest.mark.parametrize("alpha", [0, 1e-9, 1])
def test_positive_fits_reach_the_least_loss(comms, shape, alpha):
    rng = np.random.default_rng(0)
    X, y = rng.random(shape) - 0.2, rng.standard_normal(shape[0])
    X[:, -1] = X[:, 0]
    model = ml.Ridge(alpha, positive=True, fit_intercept=False, comms=comms).fit(X, y)
    design = np.concatenate([X, np.sqrt(alpha) * np.eye(shape[1])])
    rhs = np.pad(y, (0, shape[1]))
    assert model.coef_.min() >= 0
    assert np.linalg.norm(design @ model.coef_ - rhs) == pytest.approx(nnls(design, rhs)[1])


def test_ridge_leaves_the_normal_equations_where_they_are_inexact(grid):
    X = np.vander(np.linspace(0, 1, 400), 12)
    y, alpha = X.sum(axis=1), 1e-13
    design = np.concatenate([X, np.sqrt(alpha) * np.eye(12)])
    expected = np.linalg.lstsq(design, np.pad(y, (0, 12)), rcond=0)[0]
    model = ml.Ridge(alpha, fit_intercept=False, comms=grid).fit(X, y)
    assert_allclose(model.coef_, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (ml.Ridge(positive=True), (200, 3000)),
        (ml.LinearRegression(), (900, 800)),
        (ml.PCA(), (900, 800)),
    ],
    ids=str,
)
def test_other_threads_run_during_a_long_fit(model, shape):
    """Pauses are measured in the processor time that the fit used, which load doesn't change."""
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    with ThreadComms(1) as comms, ThreadPoolExecutor(1) as pool:
        ticks = [time.process_time()]
        fit = pool.submit(model.set_params(comms=comms).fit, X, y)
        while not fit.done():
            time.sleep(0.001)
            ticks.append(time.process_time())
        fit.result()
    assert np.diff(ticks).max() < (ticks[-1] - ticks[0]) / 3
