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
