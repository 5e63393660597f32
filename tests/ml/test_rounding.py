"""Data whose variation is near the rounding error of its values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import LinAlgWarning

from ccl_session import ml
from ccl_session.ml import _svd


@pytest.mark.parametrize("count", [11, 1001])
def test_a_column_that_is_constant_but_for_rounding_is_not_scaled(comms, count):
    steps = np.diff(np.linspace(0, 1, count))
    model = ml.StandardScaler(comms=comms).fit(np.column_stack([steps, steps.cumsum() * 1e-30]))
    assert_allclose(model.scale_, [1, steps.cumsum().std() * 1e-30])


@pytest.mark.parametrize("far", [1e9, 1e100, -1e12])
def test_moments_do_not_depend_on_where_the_rows_without_weight_are(comms, far):
    """Most rows are far away, so a sample's median is no centre for the others."""
    near = 1e6 + np.random.default_rng(0).standard_normal((40, 2)) * [1, 0]
    X = np.full((400, 2), far)
    X[5::10] = near
    model = ml.StandardScaler(comms=comms).fit(X, sample_weight=X[:, 0] != far)
    assert_allclose(model.mean_, near.mean(axis=0), rtol=1e-15)
    assert_allclose(model.var_, (near - 1e6).var(axis=0), rtol=1e-13)


@pytest.mark.parametrize(
    "steps", [[[0], [1], [2], [3]], [[0], [0], [0], [1]], [[0, 0], [0, 1], [1, 0], [1, 1]]]
)
@pytest.mark.parametrize("scale", [1, 2.0**-40])
def test_float32_columns_that_vary_in_their_last_digit(comms, steps, scale):
    X = ((1e7 + np.array(steps)) * scale).astype(np.float32)
    model = ml.LinearRegression(comms=comms).fit(X, np.sum(steps, axis=1))
    assert_allclose(model.coef_ * scale, 1)


def test_a_column_that_float64_cannot_resolve_is_named(comms):
    X = np.column_stack([np.arange(4.0), 1e16 + np.array([0, 2, 2, 0])])
    with pytest.warns(LinAlgWarning, match=r"columns \[1\] of X vary only by rounding"):
        assert_allclose(ml.LinearRegression(comms=comms).fit(X, X[:, 0]).coef_, [1, 0])


@pytest.mark.parametrize("scale", [1e-9, 1e-30, [1, 1e-9]])
def test_whitening_at_any_scale(comms, scale):
    X = (np.array([[1, 0], [-1, 0], [0, 2], [0, -2]]) * scale).astype(np.float32)
    model = ml.PCA(whiten=True, comms=comms).fit(X)
    assert_allclose(model.transform(X).std(axis=0, ddof=1), 1, rtol=1e-5)
    assert_allclose(model.inverse_transform(model.transform(X)), X, rtol=1e-5)


@pytest.mark.parametrize(
    ("spread", "unit", "is_by_qr"),
    [(1e-3, 1, False), (1e-5, 1, True), (1e-3, 1e-160, True), (1e-3, 1e100, False)],
)
def test_small_singular_values_keep_nine_digits(comms, monkeypatch, spread, unit, is_by_qr):
    calls, tsqr = [], _svd.tsqr
    monkeypatch.setattr(_svd, "tsqr", lambda *args: calls.append(1) or tsqr(*args))
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(n, 4)))[0] for n in (500, 4))
    values = np.geomspace(1, spread, 4) * unit
    X = np.column_stack([left * values @ right, np.zeros(500)])
    found = ml.TruncatedSVD(4, comms=comms).fit(X).singular_values_
    np.testing.assert_allclose(found, values, rtol=1e-9)
    assert bool(calls) == is_by_qr


def test_a_target_whose_squares_underflow(comms):
    X = np.random.default_rng(0).normal(size=(300, 3))
    model = ml.LinearRegression(comms=comms).fit(X, X @ [1e-170, 2e-170, 3e-170])
    np.testing.assert_allclose(model.coef_, [1e-170, 2e-170, 3e-170], rtol=1e-9)


def test_a_float32_cluster_far_from_the_others_keeps_its_digits(comms):
    centres = np.array([[0.001, 0.002], [1e5, 1e5], [2e5, 2e5]])
    noise = np.random.default_rng(0).normal(size=(600, 2)) * 1e-3
    X = (np.repeat(centres, 200, axis=0) + noise).astype("float32")
    model = ml.KMeans(3, init=centres.astype("float32"), n_init=1, comms=comms).fit(X)
    np.testing.assert_allclose(model.cluster_centers_[0], X[:200].mean(axis=0), rtol=1e-4)
