"""Data sets, ways to spread them over ranks, and one small instance of each estimator."""

import functools
import itertools
import uuid
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
from distributed import wait
from sklearn import datasets
from sklearn.base import is_classifier, is_regressor

from ccl_session import Comms, Shards, ml
from tests.threads import ThreadComms


@functools.cache
def dataset(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X.flags.writeable = y.flags.writeable = False
    return X, y


def pinned(comms, parts, ranks, shapes=None):
    """A Dask array of ``parts``, each on its rank. ``shapes`` is what it claims of them."""
    name, addresses = f"pinned-{uuid.uuid4().hex}", comms.worker_addresses
    if isinstance(comms, ThreadComms):
        comms.pinned[name], values = ranks, parts
    else:
        values = [
            comms.client.submit(lambda part=part: part, workers=[addresses[rank]], pure=False)
            for part, rank in zip(parts, ranks, strict=True)
        ]
        wait(values)
    shapes = shapes or [part.shape for part in parts]
    rest = (0,) * (len(shapes[0]) - 1)
    graph = {(name, number, *rest): value for number, value in enumerate(values)}
    chunks = tuple(shape[0] for shape in shapes), *((length,) for length in shapes[0][1:])
    meta = parts[0][:0, :0] if rest else parts[0][:0]
    return da.Array(graph, name, chunks, meta=meta)


def lopsided(comms, X):
    """Rank 0 gets no rows and rank 1 one. The last rank gets both ends of the data."""
    edges, last = [0, 20, 21, 50, X.shape[0]], comms.size - 1
    parts = [X[start:stop] for start, stop in itertools.pairwise(edges)]
    return pinned(comms, parts, [last, 1, 2, last])


@dataclass
class Layout:
    comms: Comms
    is_lopsided: bool

    @property
    def on_gpu(self):
        return self.comms.backend in ("nccl", "rccl")

    def spread(self, X):
        return lopsided(self.comms, X) if self.is_lopsided else X


def host(result):
    result = result.to_dask() if isinstance(result, Shards) else result
    return np.asarray(result.compute() if dask.is_dask_collection(result) else result)


ESTIMATORS = {
    "KMeans": {"n_clusters": 3, "random_state": 0},
    "PCA": {"n_components": 2},
    "TruncatedSVD": {},
    "StandardScaler": {},
    "LinearRegression": {},
    "Ridge": {},
    "Lasso": {"alpha": 0.01},
    "ElasticNet": {"alpha": 0.01},
    "LogisticRegression": {},
    "NearestNeighbors": {"n_neighbors": 3},
    "KNeighborsClassifier": {},
    "KNeighborsRegressor": {},
    "DBSCAN": {},
    "NMF": {"n_components": 2, "max_iter": 5, "tol": 0},
}


def make(name, comms):
    return getattr(ml, name)(**ESTIMATORS[name], comms=comms)


def answer(model, X):
    """The model's main row-wise output."""
    if isinstance(model, ml.NearestNeighbors):
        return model.kneighbors(X)[0]
    if isinstance(model, ml.DBSCAN):
        return model.labels_  # It has no output for other rows than its own.
    supervised = is_classifier(model) or is_regressor(model)
    return model.predict(X) if supervised else model.transform(X)


def communicators_created(comms):
    return [rank["communicators_created"] for rank in comms.stats()]
