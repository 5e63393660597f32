"""Lasso, the elastic net, and logistic regression with an L1 penalty."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import scale

from ccl_session import ml
from ccl_session.ml import _elastic_net_solver
from tests.ml.support import dataset, host


def assert_same_fit(ours, theirs, tolerance):
    assert_allclose(ours.coef_, theirs.coef_, rtol=tolerance, atol=tolerance, strict=True)
    assert_allclose(ours.intercept_, theirs.intercept_, rtol=tolerance, atol=tolerance)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("name", ["Lasso", "ElasticNet"])
def test_matches_scikit_learn(layout, name):
    X, y = dataset("diabetes")
    data, weights = layout.spread(X), np.arange(len(X)) % 3
    ours = getattr(ml, name)(0.3, tol=1e-10, comms=layout.comms).fit(data, y, weights)
    theirs = getattr(linear_model, name)(0.3, tol=1e-10).fit(X, y, weights)
    assert_same_fit(ours, theirs, 1e-6)
    assert_allclose(host(ours.predict(data)), theirs.predict(X))


@pytest.mark.parametrize("gram_columns", [0, 100], ids=["wide", "gram"])
@pytest.mark.parametrize(
    "options",
    [{}, {"positive": True}, {"fit_intercept": False}, {"l1_ratio": 1, "selection": "random"}],
    ids=str,
)
def test_options_and_several_targets(grid, monkeypatch, gram_columns, options):
    monkeypatch.setattr(_elastic_net_solver, "DENSE_GRAM_COLUMNS", gram_columns)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 50)) + 0.5
    y = X[:, :4] @ rng.standard_normal((4, 2)) + 3
    ours = ml.ElasticNet(0.2, tol=1e-12, **options, comms=grid).fit(X, y)
    theirs = linear_model.ElasticNet(0.2, tol=1e-12, max_iter=10**5, **options).fit(X, y)
    assert_same_fit(ours, theirs, 1e-5)
    assert_array_equal(ours.sparse_coef_.toarray(), ours.coef_)


@pytest.mark.parametrize("gram_columns", [0, 100], ids=["wide", "gram"])
def test_the_gap_bounds_the_loss_and_a_warm_start_goes_on(comms, monkeypatch, gram_columns):
    monkeypatch.setattr(_elastic_net_solver, "DENSE_GRAM_COLUMNS", gram_columns)
    X, y = dataset("diabetes")

    def loss(model):
        return np.mean((model.predict(X) - y) ** 2) / 2 + 0.1 * np.abs(model.coef_).sum()

    model = ml.Lasso(0.1, max_iter=2, warm_start=True, comms=comms)
    with pytest.warns(ConvergenceWarning, match="Lasso has not converged at step 2"):
        early, gap = loss(model.fit(X, y)), model.dual_gap_
    assert 0 < early - loss(model.set_params(max_iter=1000).fit(X, y)) <= gap
    assert model.dual_gap_ <= 1e-4 * y.var()
    assert model.fit(X, y).n_iter_ <= 1
    with pytest.raises(ValueError, match="warm_start has coefficients of the shape"):
        model.fit(X[:, :3], y)


@pytest.mark.filterwarnings("ignore:.penalty. was deprecated")
@pytest.mark.parametrize(("name", "ratio"), [("breast_cancer", 1), ("wine", 0.5)])
def test_logistic_matches_scikit_learn(grid, name, ratio):
    X, y = dataset(name)
    X, options = scale(X), {"penalty": "elasticnet", "l1_ratio": ratio, "C": 0.05}
    ours = ml.LogisticRegression(**options, tol=1e-8, comms=grid).fit(X, y)
    theirs = linear_model.LogisticRegression(**options, solver="saga", tol=1e-8, max_iter=10**4)
    assert_same_fit(ours, theirs.fit(X, y), 1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["breast_cancer", "wine"])
def test_logistic_is_optimal_on_unscaled_columns(session, name):
    X, y = dataset(name)
    model = ml.LogisticRegression("l1", comms=session(1)).fit(X, y)
    errors = (model.predict_proba(X) - np.eye(y.max() + 1)[y]).T[-len(model.coef_) :]
    slopes, slack = errors @ (X - X.mean(axis=0)), 1e-5 * len(X) * X.std(axis=0)
    assert (model.coef_ == 0).any()
    assert (abs(slopes + np.sign(model.coef_)) <= slack + (model.coef_ == 0)).all()


def test_logistic_takes_the_arguments_of_scikit_learn(comms):
    X, y = dataset("iris")

    def fit(**options):
        return ml.LogisticRegression(**options, comms=comms).fit(X[50:], y[50:]).coef_

    theirs = linear_model.LogisticRegression(random_state=0, solver="saga", n_jobs=-1).get_params()
    assert_allclose(fit(**theirs), fit(), rtol=1e-2)
    assert_array_equal(fit(penalty="l1"), fit(l1_ratio=1))
    assert_array_equal(fit(penalty=None), fit(C=np.inf))
    with pytest.warns(UserWarning, match="overrides l1_ratio"):
        assert_array_equal(fit(penalty="l2", l1_ratio=0.5), fit())
    for name, value in [("penalty", "l3"), ("solver", "best"), ("l1_ratio", 2)]:
        with pytest.raises(ValueError, match=name):
            fit(**{name: value})


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_a_logistic_warm_start(comms, penalty):
    X, y = dataset("iris")
    model = ml.LogisticRegression(penalty, warm_start=True, comms=comms).fit(X, y)
    assert model.n_iter_[0] > 5 > model.fit(X, y).n_iter_[0]
    with pytest.raises(ValueError, match=r"warm_start.*2 classes"):
        model.fit(X[50:], y[50:])
