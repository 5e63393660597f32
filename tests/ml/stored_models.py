"""Pickled models of every format, with what they answered when they were stored.

``python -m tests.ml.stored_models`` writes those of a new format. It never replaces a folder,
because a released format has to open as it was written.
"""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import Client

from ccl_session import Comms
from ccl_session.ml._pickling import FORMAT
from tests.conftest import local_cluster
from tests.ml.support import ESTIMATORS, dataset, make

FOLDER = Path(__file__).parent / "pickles"
KINDS = "array", "frame"
ROW_METHODS = "predict", "predict_proba", "transform", "score_samples", "kneighbors"


def sample(name, kind, start):
    """Every fifth row of iris."""
    X, y = (each[start::5] for each in dataset("iris"))
    if kind == "frame":
        X = pd.DataFrame(X, pd.Index([f"row {n}" for n in range(len(X))], name="id"), list("abcd"))
        y = np.array(["x", "y", "z"], object)[y] if name == "LogisticRegression" else y
    return X, y


def fitted(name, kind, comms):
    return make(name, comms).fit(*sample(name, kind, 0))


def behaviour(model, kind):
    """All that a user can read of a model, as NumPy arrays."""
    X, y = sample(type(model).__name__, kind, 1)
    seen = {key: value for key, value in vars(model).items() if key.endswith("_")}
    seen |= {key: repr(value) for key, value in model.get_params().items() if key != "comms"}
    seen |= {method: getattr(model, method)(X) for method in ROW_METHODS if hasattr(model, method)}
    if hasattr(model, "score"):
        seen["score"] = model.score(X, y)
    if hasattr(model, "transform"):
        seen["get_feature_names_out"] = model.get_feature_names_out()
    if hasattr(model, "inverse_transform"):
        seen["inverse_transform"] = model.inverse_transform(seen["transform"])
    if hasattr(model, "kneighbors"):
        seen["own neighbours"] = model.kneighbors(return_distance=False)
    for key, value in list(seen.items()):
        if isinstance(value, pd.Series | pd.DataFrame):
            seen[f"index of {key}"] = [str(value.index.name), *value.index]
    return {key: np.asarray(value) for key, value in seen.items()}


if __name__ == "__main__":
    folder = FOLDER / f"format-{FORMAT}"
    folder.mkdir()
    with local_cluster(1) as cluster, Client(cluster) as client, Comms(client) as comms:
        for name in ESTIMATORS:
            models = {kind: fitted(name, kind, comms) for kind in KINDS}
            stored = {kind: (model, behaviour(model, kind)) for kind, model in models.items()}
            (folder / f"{name}.pkl").write_bytes(pickle.dumps(stored))
