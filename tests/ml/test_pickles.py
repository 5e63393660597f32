import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV

from ccl_session import ml
from ccl_session.ml import _base
from tests.ml.support import ESTIMATORS, answer, dataset, host, lopsided, make

X, y = dataset("iris")
# Each file holds a model fitted on every fifth row of iris, its public attributes and its answers.
# Files of a released format are never made again: a new format gets a folder of its own.
STORED = Path(__file__).parent / "pickles"


@pytest.mark.parametrize("name", ESTIMATORS)
def test_format_1_opens_whole(name):
    model, attributes, answers = pickle.loads((STORED / "format-1" / f"{name}.pkl").read_bytes())
    assert type(model) is getattr(ml, name)
    assert model.get_params().items() >= ESTIMATORS[name].items()
    for attribute, value in attributes.items():
        assert np.array_equal(getattr(model, attribute), value)
    assert_allclose(answer(model, X[1::30]), answers, atol=1e-9)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_pickle_holds_no_session_and_names_only_the_public_class(comms, name):
    data = lopsided(comms, X)
    model = make(name, comms).fit(data, y)
    payload = pickle.dumps(model)
    texts = {text for _, text, _ in pickletools.genops(payload) if isinstance(text, str)}
    ours = {text for text in texts if text.startswith(("ccl_session", "dask", "distributed"))}
    assert ours == {"ccl_session.ml"}
    opened = pickle.loads(payload)
    assert opened.comms is None
    assert model.comms is comms
    assert not hasattr(opened, "labels_")
    assert_allclose(answer(opened, X), host(answer(model, data)), atol=1e-9)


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
        patch.setattr(_base, "PICKLE_FORMAT", 99)
        payload = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"Ridge was pickled in format 99.*upgrade"):
        pickle.loads(payload)


def test_a_parameter_newer_than_the_pickle_takes_its_default():
    model = ml.Ridge(3)
    del model.positive
    assert pickle.loads(pickle.dumps(model)).get_params() == ml.Ridge(3).get_params()
