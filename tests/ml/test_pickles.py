import io
import pickle
import subprocess
import sys

import dask.array as da
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV

from ccl_session import ml
from ccl_session.ml import _pickling
from tests.ml.stored_models import FOLDER, KINDS, behaviour, fitted
from tests.ml.support import ESTIMATORS, answer, dataset, host, lopsided, make

X, y = dataset("iris")


def modules_named(payload):
    """Those that opening a pickle imports, except NumPy's, which keeps its pickles readable."""
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(payload)).load()
    return {module for module in modules if module.partition(".")[0] != "numpy"}


FIRST_FORMAT = dict.fromkeys(
    ["Lasso", "ElasticNet", "KNeighborsClassifier", "KNeighborsRegressor", "DBSCAN"], 2
)


@pytest.mark.parametrize(
    ("name", "number"),
    [
        (name, number)
        for name in ESTIMATORS
        for number in range(FIRST_FORMAT.get(name, 1), _pickling.FORMAT + 1)
    ],
)
def test_stored_models_open_whole(comms, name, number):
    payload = (FOLDER / f"format-{number}" / f"{name}.pkl").read_bytes()
    assert modules_named(payload) == {"ccl_session.ml"}
    for kind, (model, then) in pickle.loads(payload).items():
        assert type(model) is getattr(ml, name)
        assert vars(model).keys() == vars(fitted(name, kind, comms)).keys()
        now = behaviour(model, kind)
        for key, value in then.items():
            if value.dtype.kind == "f":
                assert_allclose(now[key], value, atol=1e-9, err_msg=key, strict=True)
            else:
                assert_array_equal(now[key], value, err_msg=key)


@pytest.mark.cluster
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pickle_holds_no_session_and_names_only_the_public_class(comms, name):
    for kind in KINDS:
        assert modules_named(pickle.dumps(fitted(name, kind, comms))) == {"ccl_session.ml"}
    data = lopsided(comms, X)
    model = make(name, comms).fit(data, y)
    payload = pickle.dumps(model)
    assert modules_named(payload) == {"ccl_session.ml"}
    opened = pickle.loads(payload)
    assert opened.comms is None
    assert model.comms is comms
    assert not hasattr(opened, "labels_")
    if name == "DBSCAN":
        assert_array_equal(opened.components_, X[model.core_sample_indices_])
    else:
        assert_allclose(answer(opened, X), host(answer(model, data)), atol=1e-9)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(6),
        pd.date_range("2020", periods=6, tz="UTC", name="day"),
        pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]], names=["letter", None]),
    ],
    ids=["range", "dates", "levels"],
)
def test_labels_keep_their_index(comms, index):
    model = make("KMeans", comms).fit(pd.DataFrame(X[:6], index))
    opened = pickle.loads(pickle.dumps(model))
    pd.testing.assert_series_equal(opened.labels_, model.labels_, check_freq=False)


@pytest.mark.cluster
def test_centres_given_as_a_dask_array_are_stored_as_numbers(comms):
    data = da.from_array(X, chunks=40).persist()
    payload = pickle.dumps(ml.KMeans(3, init=data[::50], comms=comms).fit(data))
    assert modules_named(payload) == {"ccl_session.ml"}
    assert_array_equal(pickle.loads(payload).init, X[::50])


@pytest.mark.cluster
def test_a_search_opens_in_a_release_whose_private_modules_have_moved(comms, monkeypatch):
    search = GridSearchCV(ml.Ridge(comms=comms), {"alpha": [1, 10]}, cv=2).fit(X, y)
    payload = pickle.dumps(search)
    assert pickle.loads(payload).estimator.comms.session_id == comms.session_id
    with monkeypatch.context() as patch:
        patch.setattr(_pickling, "__version__", "99.0")
        patch.delattr(sys.modules[type(comms).__module__], "Comms")
        opened = pickle.loads(payload)
    assert opened.estimator.comms is None
    assert_array_equal(opened.predict(X), search.predict(X))


@pytest.mark.parametrize("version", ["0.1.0", "99.0"])
def test_the_unfitted_estimator_of_a_stored_search_opens(monkeypatch, version):
    """Version 0.1.0 wrote it, with a reference to its session and with fewer settings."""
    monkeypatch.setattr(_pickling, "__version__", version)
    model = pickle.loads((FOLDER / "unfitted-with-session-1.pkl").read_bytes())
    assert model.get_params() | {"comms": None} == ml.Ridge().get_params()
    if version == "0.1.0":
        again = pickle.loads(pickle.dumps(model.comms))
        assert (again.shape, again.backend) == ((2, 1), "tcp")
    else:
        assert model.comms is None


@pytest.mark.cluster
def test_neighbours_on_the_cluster_leave_a_task_only_as_bytes(comms):
    def fit(model, pack):
        return pack(model.fit(da.from_array(X, chunks=40)))

    model = make("NearestNeighbors", comms)
    with pytest.raises(TypeError, match=r"send pickle.dumps\(model\)"):
        comms.client.submit(fit, model, lambda model: model, pure=False).result()
    opened = pickle.loads(comms.client.submit(fit, model, pickle.dumps, pure=False).result())
    assert_allclose(answer(opened, X), answer(model.fit(X), X))


@pytest.mark.cluster
def test_a_whole_search_predicts_in_a_process_without_a_cluster(comms):
    search = GridSearchCV(ml.Ridge(comms=comms), {"alpha": [1, 10]}, cv=2).fit(X, y)
    script = "import pickle, sys; m, X = pickle.load(sys.stdin.buffer); print(m.predict(X)[0])"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps((search, X))
    )
    assert float(printed) == pytest.approx(search.predict(X)[0])


def test_a_newer_format_is_refused(comms, monkeypatch):
    model = make("Ridge", comms).fit(X, y)
    with monkeypatch.context() as patch:
        patch.setattr(_pickling, "FORMAT", 99)
        payload = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"Ridge was pickled in format 99.*upgrade"):
        pickle.loads(payload)


def test_a_parameter_newer_than_the_pickle_takes_its_default():
    model = ml.Ridge(3)
    del model.positive
    assert pickle.loads(pickle.dumps(model)).get_params() == ml.Ridge(3).get_params()
