"""scikit-learn's own checks. None is expected to fail but those listed."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from ccl_session import ml
from tests.ml.support import ESTIMATORS

OPTIONS = {
    "KMeans": {"n_clusters": 2},
    # transform agrees with fit_transform only once the fit has converged.
    "NMF": {"n_components": 2, "max_iter": 500},
}
EXPECTED_FAILURES = {
    "KMeans": {
        f"check_sample_weight_equivalence_on_{kind}_data": (
            "Repeating and shuffling rows changes the random start, as in scikit-learn's KMeans."
        )
        for kind in ("dense", "sparse")
    }
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ESTIMATORS)
def test_check_estimator(session, name):
    comms = session(1 if name == "NMF" else 2)  # NMF takes tens of thousands of steps here
    estimator = getattr(ml, name)(**OPTIONS.get(name, {}), comms=comms)
    expected = EXPECTED_FAILURES.get(name, {})
    results = check_estimator(estimator, expected_failed_checks=expected, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failed
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == set(expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "grid"), [("Ridge", "alpha"), ("LogisticRegression", "C")])
def test_check_estimator_on_a_search(session, name, grid):
    inner = getattr(ml, name)(comms=session(1))
    search = ml.GridSearchCV(inner, {grid: [0.1, 1.0]}, cv=2, error_score="raise")
    expected = {
        "check_supervised_y_2d": "scikit-learn's own search fails it too.",
        "check_dtype_object": "It wants a TypeError, but bad values on the ranks raise ValueError.",
    }
    results = check_estimator(search, expected_failed_checks=expected, on_fail=None)
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
