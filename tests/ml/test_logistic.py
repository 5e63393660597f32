import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model, preprocessing
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_score

from ccl_session import ml
from tests.ml.support import dataset, host, lopsided


def reference(**options):
    """Its default solver stops well short of the optimum on unscaled columns."""
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **options)


def assert_same_fit(ours, theirs):
    assert_array_equal(ours.classes_, theirs.classes_)
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-3, atol=1e-4)
    assert_allclose(ours.intercept_, theirs.intercept_, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["breast_cancer", "wine"])
def test_matches_scikit_learn(layout, name):
    X, y = dataset(name)  # wine is sorted by class, so ranks see different classes
    data = layout.spread(X)
    ours, theirs = ml.LogisticRegression(comms=layout.comms).fit(data, y), reference().fit(X, y)
    assert_same_fit(ours, theirs)
    assert_array_equal(host(ours.predict(data)), theirs.predict(X))
    assert_allclose(host(ours.predict_proba(data)), theirs.predict_proba(X), atol=1e-4)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=2e-3)
    assert_allclose(np.exp(ours.predict_log_proba(X)), ours.predict_proba(X))
    assert ours.score(data, y, X[:, 0]) == pytest.approx(theirs.score(X, y, X[:, 0]))


@pytest.mark.parametrize(
    "options",
    [
        {"C": 0.01},
        {"C": np.inf},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {0: 5}},
    ],
    ids=str,
)
def test_options_and_weights_match_scikit_learn(comms, options):
    X, y = dataset("wine")
    X, weights = X[:, :3], np.arange(len(X)) % 4
    ours = ml.LogisticRegression(**options, comms=comms).fit(X, y, weights)
    assert_same_fit(ours, reference(**options).fit(X, y, weights))


@pytest.mark.parametrize(
    "names",
    [np.array(["b", "long name", "a"]), np.array([7, -2, 2**60]), np.array([True, False, True])],
    ids=["text", "integers", "bool"],
)
def test_any_labels(grid, names):
    X, y = dataset("iris")
    data, labels = lopsided(grid, X), names[y]
    ours, theirs = ml.LogisticRegression(comms=grid).fit(data, labels), reference().fit(X, labels)
    assert_array_equal(ours.classes_, theirs.classes_, strict=True)
    assert_array_equal(host(ours.predict(data)), theirs.predict(X), strict=True)


@pytest.mark.cluster
@pytest.mark.parametrize("dtype", ["string", "category", object])
def test_labels_in_a_dask_frame(comms, dtype):
    X, y = dataset("iris")
    frame = pd.DataFrame(X, columns=list("abcd"))
    frame["kind"] = pd.Series(np.array(["z", "y", "x"])[y]).astype(dtype)
    table = dd.from_pandas(frame, npartitions=5)
    model = ml.LogisticRegression(comms=comms).fit(table[list("abcd")], table["kind"])
    expected = reference().fit(X, frame["kind"].to_numpy(object)).predict(X)
    assert model.predict(table[list("abcd")]).compute().tolist() == expected.tolist()
    assert model.score(table[list("abcd")], table["kind"]) == np.mean(expected == frame["kind"])


def test_probabilities_of_a_frame_suit_scikit_learns_scorers(comms):
    X, y = dataset("iris")
    frame, model = pd.DataFrame(X, columns=list("abcd")), ml.LogisticRegression(comms=comms)
    ours, theirs = (
        cross_val_score(each, frame, y == 2, cv=2, scoring="neg_log_loss", error_score="raise")
        for each in (model, reference())
    )
    assert_allclose(ours, theirs, rtol=1e-4)
    table = model.fit(frame, np.where(y == 2, "yes", "no")).predict_proba(frame)
    assert_array_equal(table[:, 1], table["yes"])
    assert type(pickle.loads(pickle.dumps(table))) is pd.DataFrame


def test_float32_far_from_the_origin(comms):
    X, y = dataset("iris")
    X = (X + 1e5).astype(np.float32)
    near = X.astype(float) - 1e5
    ours = ml.LogisticRegression(comms=comms).fit(X, y)
    assert_allclose(ours.predict_proba(X), reference().fit(near, y).predict_proba(near), atol=1e-4)


def test_many_columns(comms):
    X, y = dataset("breast_cancer")
    noise = np.random.default_rng(0).standard_normal((150, 1100))
    X, y = np.hstack([preprocessing.scale(X[:150]), noise]), y[:150]
    assert_same_fit(ml.LogisticRegression(comms=comms).fit(X, y), reference().fit(X, y))


@pytest.mark.cluster  # With threads, a warning on a rank would pass for one on the client.
def test_running_out_of_steps_warns(comms):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        model = ml.LogisticRegression(max_iter=2, comms=comms).fit(*dataset("iris"))
    assert model.n_iter_.tolist() == [2]
