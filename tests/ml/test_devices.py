"""Every estimator gives on a device what it gives with NumPy.

The device is a real GPU, or ``strict_cupy`` with either the array operations that ROCm runs or
emulated CUDA kernels.
"""

from contextlib import contextmanager, nullcontext

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from ccl_session import ml
from tests import cuda_on_cpu, strict_cupy
from tests.ml.support import ESTIMATORS, answer, host
from tests.threads import ThreadComms

_random = np.random.default_rng(0)
X = (_random.random((90, 12)) + np.repeat(np.eye(12)[:3] * 3, 30, axis=0)) * (
    _random.random((90, 12)) < 0.8
)
y = np.repeat([0, 1, 2], 30)
WEIGHTS = _random.random(90)
#: The options that take an estimator down another path.
VARIANTS = [
    *((name, {}) for name in ESTIMATORS),
    ("KMeans", {"init": "random"}),
    ("PCA", {"svd_solver": "randomized", "whiten": True, "random_state": 0}),
    ("LinearRegression", {"positive": True}),
    ("LogisticRegression", {"l1_ratio": 1, "class_weight": "balanced"}),
    ("NearestNeighbors", {"metric": "manhattan"}),
    ("KNeighborsClassifier", {"metric": "cosine", "weights": "distance"}),
    ("DBSCAN", {"eps": 1.2}),
    ("DBSCAN", {"eps": 0.1, "metric": "cosine"}),
    ("NMF", {"solver": "mu", "init": "random", "random_state": 0}),
]
FORMS = {
    "array": np.asarray,
    "float32 frame": lambda X: pd.DataFrame(X, dtype="float32"),
    "sparse": scipy.sparse.csr_array,
}


@contextmanager
def device(name, request):
    if name == "gpu":
        yield request.getfixturevalue("session")(2, 2, "gpu")
    else:
        with (
            strict_cupy.installed(is_hip=name == "rocm"),
            cuda_on_cpu.emulated(strict_cupy.ndarray) if name == "cuda" else nullcontext(),
            strict_cupy.device_session(2, 2) as comms,
        ):
            yield comms


def outputs(comms, name, options, form):
    if (name, form) == ("StandardScaler", "sparse"):
        options = {"with_mean": False}
    model = getattr(ml, name)(**ESTIMATORS[name] | options, comms=comms)
    takes_weights = form == "array" and "sample_weight" in model.fit.__code__.co_varnames
    data = FORMS[form](X)
    model.fit(data, y, **{"sample_weight": WEIGHTS} if takes_weights else {})
    results = [answer(model, data)]
    if hasattr(model, "predict_proba"):
        results.append(model.predict_proba(data))
    if hasattr(model, "score"):
        results.append(model.score(data, y))
    return [each.toarray() if scipy.sparse.issparse(each) else host(each) for each in results]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "form"),
    [
        *(("rocm", form) for form in FORMS),
        # The stand-in has no sparse matrices.
        *(("cuda", form) for form in FORMS if form != "sparse"),
        *(pytest.param("gpu", form, marks=pytest.mark.gpu) for form in FORMS),
    ],
)
def test_a_device_agrees_with_numpy(kind, form, request):
    with ThreadComms(2, 2) as comms:
        expected = [outputs(comms, name, options, form) for name, options in VARIANTS]
    tolerance = 1e-4 if "float32" in form else 1e-6
    with device(kind, request) as comms:
        for (name, options), theirs in zip(VARIANTS, expected, strict=True):
            for pair in zip(outputs(comms, name, options, form), theirs, strict=True):
                assert_allclose(*pair, tolerance, tolerance, err_msg=f"{name} with {options}")
