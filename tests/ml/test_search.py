import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ccl_session import Comms, SessionClosedError, Shards, ml
from tests.ml.support import dataset, lopsided

X, y = dataset("iris")
ALPHAS = {"alpha": [100, 0.1]}


def assert_same_results(ours, theirs):
    assert ours.cv_results_.keys() == theirs.cv_results_.keys()
    for key, value in theirs.cv_results_.items():
        if key.startswith(("split", "mean_test", "rank")):
            assert_allclose(ours.cv_results_[key], value, atol=1e-6, err_msg=key)
    for name in ("best_params_", "best_index_", "n_splits_", "multimetric_"):
        assert getattr(ours, name, None) == getattr(theirs, name, None)


@pytest.mark.parametrize("where", ["threads", pytest.param("cluster", marks=pytest.mark.cluster)])
def test_a_pipeline_on_a_dask_frame(comms, where):
    frame = pd.DataFrame(X, columns=list("abcd"))
    table = dd.from_pandas(frame.assign(y=y), npartitions=5)
    steps = make_pipeline(ml.StandardScaler(comms=comms), ml.LogisticRegression(comms=comms))
    arguments = steps, {"logisticregression__C": [0.01, 1]}
    options = {"cv": 2, "scoring": ["accuracy", "neg_log_loss"], "refit": "neg_log_loss"}
    ours = ml.GridSearchCV(*arguments, **options).fit(table[list("abcd")], table["y"])
    theirs = model_selection.GridSearchCV(*arguments, **options).fit(frame, y)
    assert_same_results(ours, theirs)
    assert ours.score(table[list("abcd")], table["y"]) == pytest.approx(theirs.score(frame, y))
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(frame), theirs.predict(frame))


@pytest.mark.parametrize(
    ("options", "params"),
    [
        ({"cv": model_selection.ShuffleSplit(2, random_state=0), "return_train_score": True}, {}),
        ({"cv": model_selection.GroupKFold(2)}, {"groups": np.arange(150) % 4}),
        ({"cv": 2, "scoring": "neg_mean_absolute_error"}, {"sample_weight": X[:, 0]}),
        ({"cv": 2, "refit": lambda results: 0}, {}),
        ({"cv": 2, "refit": False, "scoring": ["r2", "neg_max_error"]}, {}),
    ],
    ids=["shuffled", "groups", "weights", "callable", "no-refit"],
)
def test_options_match_scikit_learn_on_shards(grid, options, params):
    shards = grid.distribute(lopsided(grid, X))
    ours = ml.GridSearchCV(ml.Ridge(), ALPHAS, **options).fit(shards, grid.distribute(y), **params)
    theirs = model_selection.GridSearchCV(ml.Ridge(comms=grid), ALPHAS, **options)
    assert_same_results(ours, theirs.fit(X, y, **params))


def test_the_data_is_placed_once(comms, monkeypatch):
    placed, distribute = [], comms.distribute

    def recording(data, **options):
        placed.append(not isinstance(data, Shards))
        return distribute(data, **options)

    monkeypatch.setattr(comms, "distribute", recording)
    search = ml.GridSearchCV(ml.KMeans(random_state=0), {"n_clusters": [1, 3]}, cv=2, comms=comms)
    assert search.fit(scipy.sparse.csr_array(X)).best_params_ == {"n_clusters": 3}
    assert sum(placed) == 1


@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_failures(comms):
    search = ml.GridSearchCV(ml.Ridge(comms=comms), {"alpha": [-1, 1]}, cv=2)
    with pytest.warns(FitFailedWarning):
        assert search.fit(X, y).best_params_ == {"alpha": 1}
    with pytest.raises(ValueError, match="alpha"):
        search.set_params(error_score="raise").fit(X, y)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        search.fit(X, y[1:])
    with pytest.raises(ValueError, match="refit must be False, a callable or one of"):
        search.set_params(scoring=["r2"]).fit(X, y)
    with pytest.raises(ValueError, match="needs a session"):
        ml.GridSearchCV(ml.Ridge(), ALPHAS).fit(X, y)


def test_a_step_that_cannot_take_shards_is_named_as_the_cause(comms):
    pipeline = make_pipeline(StandardScaler(), ml.Ridge(comms=comms))
    with pytest.raises(ValueError, match="scikit-learn's own estimators cannot read them"):
        ml.GridSearchCV(pipeline, {"ridge__alpha": [1]}, cv=2).fit(X, y)
    shards = comms.distribute(X)
    with pytest.raises(TypeError, match=r"to_dask\(\).compute\(\)"):
        np.asarray(shards, float)
    assert np.array([shards, shards], object)[1] is shards


def test_a_scorer_without_weights_scores_without_them(comms):
    arguments, options = (ml.Ridge(comms=comms), ALPHAS), {"cv": 2, "scoring": "neg_max_error"}
    searches = [kind.GridSearchCV(*arguments, **options) for kind in (ml, model_selection)]
    for search in searches:
        with pytest.warns(UserWarning, match="max_error.* does not support sample_weight"):
            search.fit(X, X[:, 0], sample_weight=X[:, 1])
    assert_same_results(*searches)
    assert searches[0].best_params_ == {"alpha": 0.1}


@pytest.mark.cluster
def test_neighbours_after_their_client_is_closed(client):
    table = dd.from_pandas(pd.DataFrame(X).assign(y=y), npartitions=2)
    with Client(client.scheduler.address, set_as_default=False) as own, Comms(own) as comms:
        model = ml.KNeighborsRegressor(1, comms=comms)
        search = ml.GridSearchCV(model, {"n_neighbors": [1]}, cv=2).fit(X, y)
        model.fit(table[[0, 1, 2, 3]], table["y"])
    assert_array_equal(search.predict(X), y)
    with pytest.raises(SessionClosedError, match="pickle it before closing the client"):
        model.predict(X)
